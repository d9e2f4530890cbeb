/* What the two benchmarks of the hooks share: their threads, their clock and their figure.
 *
 * Each prints nanoseconds: with `mean`, wall time for each call of all the threads together; with
 * `tail`, the 99.9th percentile of single calls, which includes reading the clock. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ulms.h>

enum { LIVE = 10000, CALLS = 400000, MOST_THREADS = 2 };

typedef struct {
    uint64_t start, bytes;
} Block;

/* Each thread has its own blocks, from its own segments, which begin at `base`. */
typedef struct {
    _Alignas(128) unsigned index, live;
    uint64_t base, random;
    float *next_time;
} Worker;

/* Each benchmark defines these two. `work` makes CALLS calls, and only it is timed. */
static void prepare(Worker *worker);
static void work(Worker *worker);

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static unsigned below(Worker *worker, unsigned bound) {
    worker->random = worker->random * 6364136223846793005ull + 1442695040888963407ull;
    return (worker->random >> 32) * bound >> 32;
}

/* A multiple of 512 bytes, as PyTorch's allocator makes them, at any of `scales` powers of two. */
static uint64_t any_size(Worker *worker, unsigned scales) {
    return 512 * (1 + (uint64_t)below(worker, 1u << below(worker, scales)));
}

#define CALL(call)                                                   \
    do {                                                             \
        uint64_t began = worker->next_time ? now() : 0;              \
        call;                                                        \
        if (worker->next_time) *worker->next_time++ = now() - began; \
    } while (0)

static float times[MOST_THREADS][CALLS];
static uint64_t began_at[MOST_THREADS], ended_at[MOST_THREADS];
static _Atomic unsigned unprepared;
static unsigned thread_count;
static int is_tail;

/* Left alone, the scheduler may run two workers in turn on one core, where they never contend. */
static void keep_to_own_core(unsigned index) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) || CPU_COUNT(&cores) < MOST_THREADS) return;
    for (unsigned core = 0, seen = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &cores) && seen++ != index) CPU_CLR(core, &cores);
    sched_setaffinity(0, sizeof cores, &cores);
}

static void *run_worker(void *argument) {
    Worker *worker = argument;
    if (thread_count > 1) keep_to_own_core(worker->index);
    prepare(worker);
    worker->next_time = is_tail ? times[worker->index] : NULL;
    /* A sleeping thread might wake after the other has finished. */
    for (unprepared--; unprepared;) continue;
    began_at[worker->index] = now();
    work(worker);
    ended_at[worker->index] = now();
    return NULL;
}

static int compare(const void *first, const void *second) {
    float a = *(const float *)first, b = *(const float *)second;
    return (a > b) - (a < b);
}

static int measure(const char *count, const char *figure) {
    static Worker workers[MOST_THREADS];
    unsigned threads = unprepared = thread_count = atoi(count);
    if (threads < 1 || threads > MOST_THREADS) return 2;
    is_tail = !strcmp(figure, "tail");
    memset(times, 0, sizeof times);
    /* Even one worker gets a thread: a process with only one skips the atomics in its locks. */
    pthread_t handles[MOST_THREADS];
    for (unsigned i = 0; i < threads; i++) {
        workers[i] = (Worker){i, LIVE / threads, 0x7f1200000000 + ((uint64_t)i << 37), i, NULL};
        pthread_create(&handles[i], NULL, run_worker, &workers[i]);
    }
    uint64_t began = UINT64_MAX, ended = 0;
    for (unsigned i = 0; i < threads; i++) {
        pthread_join(handles[i], NULL);
        if (began_at[i] < began) began = began_at[i];
        if (ended_at[i] > ended) ended = ended_at[i];
    }
    float *all = (float *)times;
    if (is_tail) qsort(all, threads * CALLS, sizeof *all, compare);
    printf("%f\n", is_tail ? all[threads * CALLS / 1000 * 999] : (double)(ended - began) / (threads * CALLS));
    return 0;
}
