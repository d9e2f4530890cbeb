/* Times the hooks as a framework calls them, with 10,000 blocks live. For each operation it
 * allocates an output, activates that and two inputs, deactivates the three, and frees an old block.
 * The three hooks that do nothing are left out.
 *
 * Usage: calls THREADS mean|tail idle|active. Prints nanoseconds: wall time for each call of all the
 * threads together, or the 99.9th percentile of single calls, which includes reading the clock.
 * With `active`, a block stays activated for its whole life. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ulms.h>

enum { LIVE = 10000, SPARE = 1000, OPERATIONS = 50000, CALLS = 8 * OPERATIONS, MOST_THREADS = 2 };

typedef struct {
    uint64_t start, bytes;
} Block;

/* Each thread has its own blocks, from its own segments. */
typedef struct {
    _Alignas(128) Block blocks[LIVE + SPARE];
    unsigned live, count;
    uint64_t random;
    float *next_time;
} Worker;

static Worker workers[MOST_THREADS];
static float times[MOST_THREADS * CALLS];
static pthread_barrier_t barrier;
static int stays_active;

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static unsigned below(Worker *worker, unsigned bound) {
    worker->random = worker->random * 6364136223846793005ull + 1442695040888963407ull;
    return (worker->random >> 32) * bound >> 32;
}

static void swap(Block *first, Block *second) {
    Block kept = *first;
    *first = *second;
    *second = kept;
}

#define CALL(call)                                                   \
    do {                                                             \
        uint64_t began = worker->next_time ? now() : 0;              \
        call;                                                        \
        if (worker->next_time) *worker->next_time++ = now() - began; \
    } while (0)

static void operate(Worker *worker, unsigned operations) {
    Block *blocks = worker->blocks;
    while (operations--) {
        Block *output = &blocks[worker->live + below(worker, worker->count - worker->live)];
        Block used[] = {*output, blocks[below(worker, worker->live)], blocks[below(worker, worker->live)]};
        CALL(fromFrameworkMalloc((void *)output->start, output->bytes));
        for (int i = 0; i < 3; i++) CALL(fromFrameworkActivateTensor(used[i].start, used[i].bytes));
        for (int i = stays_active; i < 3; i++) CALL(fromFrameworkDeactivateTensor(used[i].start, used[i].bytes));
        swap(output, &blocks[below(worker, worker->live)]);
        if (stays_active) CALL(fromFrameworkDeactivateTensor(output->start, output->bytes));
        CALL(fromFrameworkFree((void *)output->start));
    }
}

static void *work(void *worker) {
    pthread_barrier_wait(&barrier);
    operate(worker, OPERATIONS);
    return NULL;
}

static void prepare(Worker *worker, unsigned index, unsigned threads) {
    worker->live = LIVE / threads;
    worker->count = (LIVE + SPARE) / threads;
    worker->random = index;
    uint64_t next = 0x7f1200000000 + ((uint64_t)index << 36);
    for (unsigned i = 0; i < worker->count; i++) {
        /* Multiples of 512 bytes up to 16 MiB, as PyTorch's allocator makes them. */
        uint64_t bytes = 512 * (1 + (uint64_t)below(worker, 1u << below(worker, 16)));
        worker->blocks[i] = (Block){next, bytes};
        next += bytes;
        swap(&worker->blocks[i], &worker->blocks[below(worker, i + 1)]);
    }
    for (unsigned i = 0; i < worker->live; i++) {
        fromFrameworkMalloc((void *)worker->blocks[i].start, worker->blocks[i].bytes);
        if (stays_active) fromFrameworkActivateTensor(worker->blocks[i].start, worker->blocks[i].bytes);
    }
    operate(worker, OPERATIONS / 4);
}

static int compare(const void *first, const void *second) {
    float a = *(const float *)first, b = *(const float *)second;
    return (a > b) - (a < b);
}

int main(int count, char **arguments) {
    unsigned threads = count == 4 ? atoi(arguments[1]) : 0;
    if (threads < 1 || threads > MOST_THREADS) return 2;
    int is_tail = !strcmp(arguments[2], "tail");
    stays_active = !strcmp(arguments[3], "active");
    memset(times, 0, sizeof times);
    pthread_barrier_init(&barrier, NULL, threads + 1);
    /* Even one worker gets a thread: a process with only one skips the atomics in its locks. */
    pthread_t handles[MOST_THREADS];
    for (unsigned i = 0; i < threads; i++) {
        prepare(&workers[i], i, threads);
        workers[i].next_time = is_tail ? &times[i * CALLS] : NULL;
        pthread_create(&handles[i], NULL, work, &workers[i]);
    }
    uint64_t began = now();
    pthread_barrier_wait(&barrier);
    for (unsigned i = 0; i < threads; i++) pthread_join(handles[i], NULL);
    double mean = (double)(now() - began) / (threads * CALLS);
    if (is_tail) qsort(times, threads * CALLS, sizeof *times, compare);
    printf("%f\n", is_tail ? times[threads * CALLS / 1000 * 999] : mean);
    return 0;
}
