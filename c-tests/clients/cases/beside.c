/* A launch whose pages are in place goes on while ulms does something slow for another thread. */
#include "client.h"

static Gpu *shared;
static Tensor cold;
static void (*slow_work)(void);
static pthread_t other;

static void *work_slowly(void *unused) {
    use_gpu(shared);
    slow_work();
    return unused;
}

static void start_other(void) { REQUIRE(!pthread_create(&other, NULL, work_slowly, NULL)); }

/* The case hangs if a launch waits for the other thread, whose work is held up in `function`. */
static void launch_beside(void (*work)(void), const char *function) {
    void (*stall)(const char *, void (*)(void)) = dlsym(RTLD_DEFAULT, "simulated_cuda_stall");
    void (*resume)(void) = dlsym(RTLD_DEFAULT, "simulated_cuda_resume");
    shared = gpu, slow_work = work, cold = filled(PIECE);
    Tensor hot = filled(4096);
    /* An export anchors it. */
    CHECK(cuIpcGetMemHandle(&(CUipcMemHandle){0}, hot.address));
    crowd_out(gpu->stream);
    for (int i = 0; i < 4; i++) mix(hot, hot, hot, gpu->stream);
    CHECK(cuCtxSynchronize());
    stall(function, start_other);
    /* More than the ring holds. */
    for (int i = 0; i < 5000; i++) mix(hot, hot, hot, gpu->stream);
    VERIFY(hot, gpu->stream);
    resume();
    REQUIRE(!pthread_join(other, NULL));
    CHECK(cuCtxSynchronize());
    FINISH(cold);
    release(hot);
}

static void allocate(void) {
    Tensor large = tensor(BUDGET);
    fill(large, gpu->side);
    release(large);
}

static void fetch(void) {
    crowd_out(gpu->side);
    VERIFY(cold, gpu->side);
}

/* A kernel's first launch is followed by a search of its blocks. */
static void launch_a_new_kernel(void) { fill_unseen(slice(cold, 0, 0), gpu->side); }

CASE(beside, pinning, "special") { launch_beside(allocate, "cuMemHostRegister"); }
CASE(beside, mapping, "special") { launch_beside(fetch, "cuMemSetAccess"); }
CASE(beside, searching, "special") { launch_beside(launch_a_new_kernel, "cuStreamSynchronize"); }
