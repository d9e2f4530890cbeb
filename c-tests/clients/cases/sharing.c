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

/* What the last helper had pinned when it was ready. */
static size_t pinned_by_helper;

static pid_t start_helper(const char *name, size_t bytes) {
    int ends[2];
    REQUIRE(!pipe(ends));
    pid_t helper = start_case(name, &(Order){bytes, ends[1]}, sizeof(Order));
    REQUIRE(!close(ends[1]) && read(ends[0], &pinned_by_helper, sizeof(size_t)) == sizeof(size_t) && !close(ends[0]));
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
static void say_ready(Order order) { REQUIRE(write(order.ready, &(size_t){on_host()}, sizeof(size_t)) == sizeof(size_t)); }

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
    say_ready(order);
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

static bool is_a_step_tracked(void) {
    uint64_t events = driver_counter("cuEventRecord");
    step();
    return driver_counter("cuEventRecord") != events;
}

static void outlast_a_stranger(void (*meanwhile)(void)) {
    pid_t stranger = start_stranger(96 * MIB);
    allocate(64 * MIB);
    step();
    REQUIRE(on_card() <= 32 * MIB && on_host() >= 32 * MIB);
    end_helper(stranger);
    /* The search for addresses keeps a little pinned. */
    UNTIL(on_card() == 64 * MIB && on_host() < 2 * MIB, meanwhile);
    /* A busy job's paging ends only between two of its calls, so its memory may go back first. */
    if (meanwhile == step) UNTIL(!is_a_step_tracked(), step);
    REQUIRE(!is_a_step_tracked());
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

static void be_a_job(void (*action)(void)) {
    Order order = take_order();
    allocate(order.bytes);
    say_ready(order);
    /* SIGUSR1 has it check its data and end. */
    sigset_t pending;
    do action();
    while (!sigpending(&pending) && !sigismember(&pending, SIGUSR1));
    finish();
}

CASE(sharing, idle_job, "special") { be_a_job(rest); }
CASE(sharing, busy_job, "special") { be_a_job(step); }

static pid_t start_job(const char *name, size_t bytes) {
    sigset_t signals;
    REQUIRE(!sigemptyset(&signals) && !sigaddset(&signals, SIGUSR1) && !sigprocmask(SIG_BLOCK, &signals, NULL));
    return start_helper(name, bytes);
}

static void finish_job(pid_t job) { REQUIRE(!kill(job, SIGUSR1) && exit_status_of(job) == 0); }

CASE(sharing, an_idle_job_yields, "special") {
    pid_t notebook = start_job("sharing/idle_job", 120 * MIB);
    allocate(96 * MIB);
    UNTIL(on_card() == 96 * MIB && on_host() < 2 * MIB, step);
    finish_job(notebook);
    finish();
}

/* What the simulated driver has on record for another process. */
static size_t on_card_of(pid_t job) {
    char path[4096];
    size_t bytes = 0;
    snprintf(path, sizeof path, "%s/0/%d", getenv("SIMULATED_CUDA_CARDS"), job);
    FILE *file = fopen(path, "r");
    REQUIRE(file && fread(&bytes, sizeof bytes, 1, file) == 1 && !fclose(file));
    return bytes;
}

static pid_t workers[3];

static bool all_have(size_t bytes) {
    for (int i = 0; i < 3; i++)
        if (on_card_of(workers[i]) < bytes) return false;
    return on_card() >= bytes;
}

/* For a card of 160 MiB. */
CASE(sharing, four_workers, "special") {
    for (int i = 0; i < 3; i++) workers[i] = start_job("sharing/busy_job", 48 * MIB);
    allocate(48 * MIB);
    UNTIL(all_have(32 * MIB), step);
    for (int i = 0; i < 3; i++) finish_job(workers[i]);
    UNTIL(on_card() == 48 * MIB, step);
    finish();
}

CASE(sharing, stopped_and_killed, "special") {
    pid_t job = start_job("sharing/busy_job", 96 * MIB);
    REQUIRE(!kill(job, SIGSTOP));
    allocate(64 * MIB);
    UNTIL(on_card() >= 28 * MIB, step);
    step();
    end_helper(job);
    UNTIL(on_card() == 64 * MIB, step);
    finish();
}

/* Gives what is pinned once an allocation has been refused. */
static size_t pin_all(void) {
    CUdeviceptr address;
    CUresult status;
    while ((status = cuMemAlloc_v2(&address, PIECE)) == CUDA_SUCCESS) {
        REQUIRE(own.count < 64);
        fill(own.tensors[own.count++] = tensor_at(address, PIECE), gpu->stream);
    }
    EXPECT(CUDA_ERROR_OUT_OF_MEMORY, status);
    return on_host();
}

/* With libraries/small_host.c, whose 160 MiB make a default limit of 128. */
CASE(sharing, one_host_limit, "special") {
    _Atomic size_t *pinned_elsewhere = dlsym(RTLD_DEFAULT, "pinned_elsewhere");
    pid_t first = start_job("sharing/idle_job", BUDGET + 88 * MIB);
    *pinned_elsewhere = pinned_by_helper;
    /* A limit of its own, out of what the first has left, would come to over 140 MiB. */
    size_t together = pinned_by_helper + pin_all();
    REQUIRE(pinned_by_helper >= 88 * MIB && together > 116 * MIB && together < 134 * MIB);
    finish_job(first);
    *pinned_elsewhere = 0;
    UNTIL(pin_all() > 120 * MIB, rest);
    REQUIRE(on_host() < 130 * MIB);
    finish();
}

/* A context takes 16 MiB, and the first job has all the rest. */
CASE(sharing, a_context_on_a_full_card, "special bare") {
    pid_t first = start_job("sharing/idle_job", 112 * MIB);
    enter_device(0);
    allocate(16 * MIB);
    finish();
    leave();
    finish_job(first);
}

CASE(sharing, stacks_on_a_card_that_another_fills, "special") {
    pid_t first = start_job("sharing/idle_job", 128 * MIB);
    pause_stream(gpu->stream, 0);
    finish_job(first);
}
