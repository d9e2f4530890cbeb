/* Jobs that come and go on one card. Each helper takes a number from its starter, tells it that it is
 * ready, and works until it is killed. */
#include "client.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

typedef struct {
    size_t bytes;
    int ready;
} Order;

static pid_t start_helper(const char *name, size_t bytes) {
    int ends[2];
    char byte;
    REQUIRE(!pipe(ends));
    pid_t helper = start_case(name, &(Order){bytes, ends[1]}, sizeof(Order));
    REQUIRE(!close(ends[1]) && read(ends[0], &byte, 1) == 1 && !close(ends[0]));
    return helper;
}

static Order take_order(void) {
    Order order;
    REQUIRE(!prctl(PR_SET_PDEATHSIG, SIGKILL) && read(STDIN_FILENO, &order, sizeof order) == sizeof order);
    return order;
}

/* It must not have ended by itself. */
static void end_helper(pid_t helper) {
    int status;
    REQUIRE(!kill(helper, SIGKILL) && waitpid(helper, &status, 0) == helper && WIFSIGNALED(status));
}

static struct { Tensor tensors[64]; int count; } own;

static void allocate(size_t bytes) {
    while (own.count * PIECE < bytes) own.tensors[own.count++] = filled(PIECE);
    CHECK(cuCtxSynchronize());
}

static void step(void) { train(own.tensors, own.count, 1, launch_mix, gpu->stream); }
static void rest(void) { usleep(20000); }
static size_t on_card(void) { return driver_counter("live_device_bytes"); }
static size_t on_host(void) { return driver_counter("live_host_bytes"); }

static void finish(void) {
    step();
    while (own.count > 0) release(own.tensors[--own.count]);
}

/* The limit only tells a hang from a slow machine. */
#define UNTIL(condition, action) for (time_t began = time(NULL); !(condition); action()) require(time(NULL) - began < 40, #condition, __FILE__, __LINE__)

/* Runs without ulms. */
CASE(sharing, stranger, "special") {
    Order order = take_order();
    tensor(order.bytes);
    REQUIRE(write(order.ready, "", 1) == 1);
    pause();
}

static pid_t start_stranger(size_t bytes) {
    char *preload = strdup(getenv("LD_PRELOAD"));
    unsetenv("LD_PRELOAD");
    pid_t stranger = start_helper("sharing/stranger", bytes);
    setenv("LD_PRELOAD", preload, 1);
    free(preload);
    return stranger;
}

static void outlast_a_stranger(void (*meanwhile)(void)) {
    pid_t stranger = start_stranger(96 * MIB);
    allocate(64 * MIB);
    step();
    REQUIRE(on_card() <= 32 * MIB && on_host() >= 32 * MIB);
    end_helper(stranger);
    /* The search for addresses keeps a little pinned. */
    UNTIL(on_card() == 64 * MIB && on_host() < 2 * MIB, meanwhile);
    uint64_t events = driver_counter("cuEventRecord");
    step();
    REQUIRE(driver_counter("cuEventRecord") == events);
    finish();
}

/* These are for a card of 128 MiB. */
CASE(sharing, busy_when_a_stranger_leaves, "special") { outlast_a_stranger(step); }
CASE(sharing, idle_when_a_stranger_leaves, "special") { outlast_a_stranger(rest); }

CASE(sharing, a_stranger_takes_the_rest, "special") {
    allocate(64 * MIB);
    pid_t stranger = start_stranger(64 * MIB);
    allocate(80 * MIB);
    finish();
    end_helper(stranger);
}
