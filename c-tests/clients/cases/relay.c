/* Launches that return before the driver has them. */
#include "client.h"

static Tensor target;
static uint32_t *seen;

static void resume(void) { ((void (*)(void))dlsym(RTLD_DEFAULT, "simulated_cuda_resume"))(); }

/* Pages, and has the driver accept each launch that the cases will make. */
static void warm_up(void) {
    target = filled(PIECE);
    seen = pinned(PIECE);
    for (int i = 0; i < 6; i++) crowd_out(gpu->stream), mix(target, target, target, gpu->stream);
    CHECK(cuCtxSynchronize());
}

static void finish(void) {
    FINISH(target);
    CHECK(cuMemFreeHost(seen));
}

static void mix_once(void) { mix(target, target, target, gpu->stream); }

/* Returns once the relay is held up in a launch. It hangs if this thread makes that launch. */
static void hold_up_the_relay(void) {
    void (*stall)(const char *, void (*)(void)) = dlsym(RTLD_DEFAULT, "simulated_cuda_stall");
    stall("cuLaunchKernel", mix_once);
}

CASE(relay, runs_ahead, "special") {
    warm_up();
    Tensor copy = tensor(PIECE);
    CUevent event;
    CHECK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    hold_up_the_relay();
    for (int i = 0; i < 20; i++) crowd_out(gpu->stream), mix_once();
    CHECK(cuMemsetD32Async(target.address, 7, 100, gpu->stream));
    for (int i = 0; i < 100; i++) target.expected[i] = 7;
    CHECK(cuEventRecord(event, gpu->stream));
    CHECK(cuStreamWaitEvent(gpu->side, event, 0));
    CHECK(cuEventDestroy_v2(event));
    CHECK(cuMemcpyDtoDAsync_v2(copy.address, target.address, PIECE, gpu->side));
    memcpy(copy.expected, target.expected, PIECE);
    resume();
    VERIFY(copy, gpu->side);
    release(copy);
    finish();
}

static void *resume_soon(void *unused) {
    usleep(50000);
    resume();
    return unused;
}

/* `wait` is given an event behind the held launches, and must not return before they have run. */
static void expect_to_wait(void (*wait)(CUevent)) {
    pthread_t thread;
    CUevent event;
    CHECK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    hold_up_the_relay();
    mix_once();
    CHECK(cuEventRecord(event, gpu->stream));
    REQUIRE(!pthread_create(&thread, NULL, resume_soon, NULL));
    wait(event);
    CHECK(cuMemcpyDtoHAsync_v2(seen, target.address, PIECE, gpu->side));
    CHECK(cuStreamSynchronize(gpu->side));
    COMPARE(target, seen);
    REQUIRE(!pthread_join(thread, NULL));
    CHECK(cuEventDestroy_v2(event));
}

static CUresult (*query)(CUstream);

static void query_the_stream(CUevent unused) {
    (void)unused;
    while (query(gpu->stream) != CUDA_SUCCESS) usleep(100);
}

static void query_the_event(CUevent event) {
    while (cuEventQuery(event) != CUDA_SUCCESS) usleep(100);
}

static void wait_for_the_event(CUevent event) { CHECK(cuEventSynchronize(event)); }

/* The simulated driver faults if the download is not ordered after the launches. */
CASE(relay, is_waited_for, "special") {
    void *found[] = {cuStreamQuery, dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuStreamQuery"), NULL};
    CHECK(cuGetProcAddress_v2("cuStreamQuery", &found[2], 12000, 0, NULL));
    warm_up();
    for (int i = 0; i < 3; i++) query = found[i], expect_to_wait(query_the_stream);
    expect_to_wait(query_the_event);
    expect_to_wait(wait_for_the_event);
    finish();
}

/* Each differs from an accepted call only in what makes it wrong. */
CASE(relay, refusals_come_at_once, "pages") {
    warm_up();
    void *parameters[] = {&target.address, &target.address, &target.address, &target.count};
    CUfunction function = kernel("mix");
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuLaunchKernel(function, 0, 1, 1, 256, 1, 1, 0, gpu->stream, parameters, NULL));
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuLaunchKernel(function, 16, 1, 1, 2048, 1, 1, 0, gpu->stream, parameters, NULL));
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuLaunchKernel(function, GRID, gpu->stream, NULL, NULL));
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemsetD32Async(target.address + 2, 0, 1, gpu->stream));
    mix_once();
    finish();
}

/* The test makes every launch fail from some point on. Reports outnumber the places in the queue. */
CASE(relay, a_failed_call_is_kept, "special") {
    void (*create)(CUdeviceptr, size_t) = dlsym(RTLD_DEFAULT, "fromFrameworkMalloc");
    void (*drop)(CUdeviceptr) = dlsym(RTLD_DEFAULT, "fromFrameworkFree");
    warm_up();
    Tensor pool = tensor(MIB), small = slice(target, 0, 4096);
    do mix(small, small, small, gpu->stream);
    while (cuStreamSynchronize(gpu->stream) == CUDA_SUCCESS);
    for (int i = 0; i < 20000; i++) create(pool.address, 512), drop(pool.address);
    REQUIRE(cuStreamQuery(gpu->stream) != CUDA_SUCCESS);
    ((void (*)(void))dlsym(RTLD_DEFAULT, "simulated_cuda_stop_failing"))();
    release(pool);
    finish();
}

CASE(relay, fork_and_exit_with_launches_pending, "special") {
    warm_up();
    hold_up_the_relay();
    mix_once();
    pid_t child = fork();
    if (!child) exit(0);
    REQUIRE(exit_status_of(child) == 0);
    exit(42);
}

CASE(relay, a_second_context, "special") {
    CHECK(cuDevicePrimaryCtxRetain(&(CUcontext){0}, 1));
    warm_up();
    finish();
}

CASE(relay, a_private_table, "special") {
    CHECK(cuGetExportTable(&(const void *){0}, "a stranger's one"));
    warm_up();
    finish();
}
