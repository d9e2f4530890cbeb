/* Several streams and host threads. */
#include "client.h"

/* The slow stream's page is still wanted long after the fast one would like its frame. */
CASE(stream, slow_and_fast, "pages") {
    Tensor target = filled(PIECE), source = filled(PIECE);
    order(gpu->stream, gpu->side);
    for (int round = 0; round < 3; round++) {
        pause_stream(gpu->side, 20);
        mix(target, source, target, gpu->side);
        crowd_out(gpu->stream);
    }
    order(gpu->side, gpu->stream);
    FINISH(target);
    FINISH(source);
}

/* The second reader must also wait for the fetch that the first one caused. */
CASE(stream, two_readers_of_an_evicted_tensor, "pages") {
    Tensor shared = filled(PIECE), first = filled(PIECE), second = filled(PIECE);
    for (int round = 0; round < 3; round++) {
        crowd_out(gpu->stream);
        order(gpu->stream, gpu->side);
        mix(first, shared, first, gpu->stream);
        mix(second, shared, second, gpu->side);
    }
    order(gpu->side, gpu->stream);
    FINISH(shared);
    FINISH(first);
    FINISH(second);
}

/* Only the legacy stream's implicit rules order these. */
static void take_turns(Operands *it, CUstream blocking) {
    static int turn;
    CUstream streams[] = {NULL, blocking, NULL, CU_STREAM_PER_THREAD};
    launch_mix(it, streams[turn++ % 4]);
    if (turn % 4 == 0) pause_stream(NULL, 0);
}

CASE(stream, default_streams, "pages") {
    CUstream blocking;
    CHECK(cuStreamCreate(&blocking, 0));
    oversubscribe(take_turns, blocking);
    CHECK(cuStreamDestroy_v2(blocking));
}

static void on_a_stream_destroyed_at_once(Operands *it, CUstream stream) {
    CUstream brief;
    CHECK(cuStreamCreate(&brief, CU_STREAM_NON_BLOCKING));
    order(stream, brief);
    pause_stream(brief, 2);
    launch_mix(it, brief);
    order(brief, stream);
    CHECK(cuStreamDestroy_v2(brief));
}

CASE(stream, destroyed_with_work_queued, "pages") { oversubscribe(on_a_stream_destroyed_at_once, gpu->stream); }

typedef struct {
    Gpu *gpu;
    CUstream stream;
    Tensor target, source;
} Job;

static void *train_apart(void *argument) {
    Job *job = argument;
    Tensor tensors[4];
    use_gpu(job->gpu);
    for (int i = 0; i < 4; i++) tensors[i] = tensor(PIECE - 4096);
    train(tensors, 4, 3, launch_mix, job->stream);
    for (int i = 0; i < 4; i++) release(tensors[i]);
    return NULL;
}

CASE(stream, threads, "pages") {
    Job jobs[] = {{.stream = gpu->stream}, {.stream = NULL}, {.stream = CU_STREAM_PER_THREAD}, {.stream = CU_STREAM_PER_THREAD}};
    pthread_t threads[4];
    crowd_out(gpu->side);
    for (int i = 0; i < 4; i++) {
        jobs[i].gpu = gpu;
        REQUIRE(!pthread_create(&threads[i], NULL, train_apart, &jobs[i]));
    }
    for (int i = 0; i < 4; i++) REQUIRE(!pthread_join(threads[i], NULL));
}

static void *queue_and_end(void *argument) {
    Job *job = argument;
    use_gpu(job->gpu);
    pause_stream(CU_STREAM_PER_THREAD, 50);
    mix(job->target, job->source, job->target, CU_STREAM_PER_THREAD);
    return NULL;
}

/* No other thread can name the stream that the work is in. */
CASE(stream, thread_ends_with_work_queued, "pages") {
    Job job = {gpu, NULL, filled(PIECE), filled(PIECE)};
    pthread_t thread;
    CHECK(cuCtxSynchronize());
    REQUIRE(!pthread_create(&thread, NULL, queue_and_end, &job) && !pthread_join(thread, NULL));
    crowd_out(gpu->stream);
    CHECK(cuCtxSynchronize());
    FINISH(job.target);
    FINISH(job.source);
}

static void check_download(void *argument) {
    Tensor *pair = argument;
    COMPARE(pair[0], pair[1].expected);
    pair[1].count = 1;
}

CASE(stream, host_function, "pages") {
    Tensor pair[] = {filled(PIECE), {.expected = pinned(PIECE)}};
    crowd_out(gpu->stream);
    CHECK(cuMemcpyDtoHAsync_v2(pair[1].expected, pair[0].address, PIECE, gpu->stream));
    CHECK(cuLaunchHostFunc(gpu->stream, check_download, pair));
    crowd_out(gpu->stream);
    FINISH(pair[0]);
    REQUIRE(pair[1].count == 1);
    CHECK(cuMemFreeHost(pair[1].expected));
}

/* The held stream goes on only when this thread says so, and that comes after a launch that wants
 * every frame. */
CASE(stream, held_until_the_host_says, "pages") {
    uint32_t *flag = memset(pinned(4), 0, 4);
    Tensor target = filled(MIB), other = filled(BUDGET);
    for (int i = 0; i < 3; i++) mix(target, target, target, gpu->stream);
    CHECK(cuStreamSynchronize(gpu->stream));
    CHECK(cuStreamWaitValue32_v2(gpu->side, (CUdeviceptr)flag, 1, CU_STREAM_WAIT_VALUE_EQ));
    mix(target, target, target, gpu->side);
    mix(other, other, other, gpu->stream);
    __atomic_store_n(flag, 1, __ATOMIC_RELEASE);
    order(gpu->side, gpu->stream);
    FINISH(target);
    FINISH(other);
    CHECK(cuMemFreeHost(flag));
}

/* A tenth of a second of the host's own, and two waits of a second each. */
CASE(stream, working_and_waiting, "special") {
    CUevent event;
    CHECK(cuEventCreate(&event, 0));
    pause_stream(gpu->stream, 0);
    usleep(100000);
    pause_stream(gpu->stream, 1000);
    CHECK(cuEventRecord(event, gpu->stream));
    CHECK(cuEventSynchronize(event));
    pause_stream(gpu->stream, 1000);
    CHECK(api.synchronize(gpu->stream));
    pause_stream(gpu->stream, 0);
    CHECK(cuEventDestroy_v2(event));
}

static volatile bool is_over;

static void *launch_now_and_then(void *shared) {
    CUstream own;
    use_gpu(shared);
    CHECK(cuStreamCreate(&own, CU_STREAM_NON_BLOCKING));
    for (; !is_over; usleep(200000)) pause_stream(own, 0);
    CHECK(cuStreamDestroy_v2(own));
    return NULL;
}

/* The other thread's progress is of no use to the launch that waits. */
CASE(stream, held_while_another_thread_launches, "pages") {
    pthread_t thread;
    for (int i = 0; i < 3; i++) crowd_out(gpu->stream), pause_stream(gpu->stream, 0);
    REQUIRE(!pthread_create(&thread, NULL, launch_now_and_then, gpu));
    stream_held_until_the_host_says();
    is_over = true;
    REQUIRE(!pthread_join(thread, NULL));
}

/* Goes through more memory than the host limit. */
CASE(stream, gone_in_the_middle_of_a_capture, "alone") {
    CUstream abandoned;
    CHECK(cuStreamCreate(&abandoned, CU_STREAM_NON_BLOCKING));
    CHECK(cuStreamBeginCapture_v2(abandoned, CU_STREAM_CAPTURE_MODE_RELAXED));
    CHECK(cuStreamDestroy_v2(abandoned));
    for (int i = 0; i < 100; i++) release(tensor(BUDGET / 2));
}
