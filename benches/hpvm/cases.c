/* One case of the HPVM benchmark, linked to whichever runtime is being measured. It prints the
   median nanoseconds for one operation. `examples/hpvm.rs` runs it. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "../../c-tests/hpvm/chain.h"

enum { OBJECTS = 8, LARGE = 64 << 20, SAMPLES = 5 };
static int objects[OBJECTS][256];
static const char *kernel_file;
static void *graph, *kernel, *large;

static void expect(bool right) {
  if (!right) _exit(3);
}

static void depth_stack(long count) {
  uint64_t sum = 0;
  for (long i = 0; i < count; i++) {
    llvm_hpvm_cpu_dstack_push(2, count, i, 1, 0, 0, 0);
    sum += llvm_hpvm_cpu_getDimLimit(0, 0) - llvm_hpvm_cpu_getDimInstance(0, 0);
    llvm_hpvm_cpu_dstack_pop();
  }
  expect(sum == (uint64_t)count * (count + 1) / 2);
}

static void request_from(int first, long count) {
  for (long i = 0; i < count; i++) {
    void *object = objects[first + i % (OBJECTS / 2)];
    expect(llvm_hpvm_request_mem(object, sizeof *objects) == object);
  }
}

static void request(long count) { request_from(0, count); }

static void *request_others(void *count) { return request_from(OBJECTS / 2, (long)count), NULL; }

/* Each thread has objects of its own. The figure is the time for one call on each. */
static void request_on_two_threads(long count) {
  pthread_t other;
  pthread_create(&other, NULL, request_others, (void *)count);
  request(count);
  pthread_join(other, NULL);
}

static void *produce(void *count) {
  for (long i = 0; i < (long)count; i++) push(graph, i);
  return NULL;
}

static void stream(long count) {
  pthread_t producer;
  if (!graph) graph = launch_chain();
  pthread_create(&producer, NULL, produce, (void *)count);
  for (long i = 0; i < count; i++) expect(pop(graph) == (uint64_t)i);
  pthread_join(producer, NULL);
}

static void push_one_pop_one(long count) {
  if (!graph) graph = launch_chain();
  for (long i = 0; i < count; i++) {
    push(graph, i);
    expect(pop(graph) == (uint64_t)i);
  }
}

static void use_kernel(const char *name) {
  if (kernel) return;
  llvm_hpvm_ocl_initContext(hpvm_GPU_TARGET);
  kernel = llvm_hpvm_ocl_launch(kernel_file, name);
}

static void launch(long count) {
  use_kernel("increment");
  while (count--) expect(llvm_hpvm_ocl_launch(kernel_file, "increment"));
}

static void execute(size_t items) {
  llvm_hpvm_ocl_executeNode(kernel, 1, NULL, &items);
  llvm_hpvm_ocl_wait(kernel);
}

static void increment(int *object, size_t bytes, long count, bool with_result) {
  int before = *object;
  for (long i = 1; i <= count; i++) {
    void *device = llvm_hpvm_ocl_argument_ptr(kernel, object, 0, bytes, true, true);
    llvm_hpvm_ocl_argument_scalar(kernel, &bytes, 1, sizeof bytes);
    void *result = with_result ? llvm_hpvm_ocl_output_ptr(kernel, 2, sizeof(int)) : NULL;
    execute(256);
    if (result) expect(*(int *)llvm_hpvm_ocl_getOutput(kernel, NULL, result, sizeof(int)) == before + i);
    llvm_hpvm_ocl_free(device);
  }
  llvm_hpvm_request_mem(object, bytes);
  expect(*object == before + count);
}

/* A kernel runs in between, so that the data has to make both trips. */
static void round_trip(long count) {
  use_kernel("increment");
  if (!large) llvm_hpvm_track_mem(large = memset(malloc(LARGE), 1, LARGE), LARGE);
  while (count--) increment(large, LARGE, 1, false);
}

static void small_kernel(long count) {
  use_kernel("increment");
  increment(*objects, sizeof *objects, count, false);
}

static void small_kernel_with_result(long count) {
  use_kernel("increment_and_return");
  increment(*objects, sizeof *objects, count, true);
}

static double time_of(void (*work)(long), long count) {
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  work(count);
  clock_gettime(CLOCK_MONOTONIC, &end);
  return (end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec);
}

static int ascending(const void *a, const void *b) {
  return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

#define CASE(name) {#name, name}
static const struct {
  const char *name;
  void (*work)(long);
} cases[] = {CASE(depth_stack), CASE(request),    CASE(request_on_two_threads), CASE(stream), CASE(push_one_pop_one),
             CASE(launch),      CASE(round_trip), CASE(small_kernel),           CASE(small_kernel_with_result)};

int main(int count, char **arguments) {
  expect(count == 3);
  kernel_file = arguments[2];
  alarm(10); /* HPVM's own queues sometimes stall */
  for (int i = 0; i < OBJECTS; i++) llvm_hpvm_track_mem(objects[i], sizeof *objects);
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    if (strcmp(cases[i].name, arguments[1])) continue;
    /* After a warm-up, find a count that takes 15 ms. */
    long operations = 1;
    cases[i].work(1);
    while (time_of(cases[i].work, operations) < 15e6) operations *= 2;
    double samples[SAMPLES];
    for (int s = 0; s < SAMPLES; s++) samples[s] = time_of(cases[i].work, operations) / operations;
    qsort(samples, SAMPLES, sizeof *samples, ascending);
    printf("%f\n", samples[SAMPLES / 2]);
    fflush(stdout);
    _exit(0);
  }
  return 2;
}
