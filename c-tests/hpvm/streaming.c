/* Streaming graphs. */
#include "check.h"

#include <dirent.h>

#include "chain.h"

enum { MANY = 100000, AHEAD = 512 };

static void *produce(void *graph) {
  for (uint64_t i = 0; i < MANY; i++) push(graph, i << 32);
  return NULL;
}

static void *consume(void *graph) {
  for (uint64_t i = 0; i < MANY; i++) CHECK(pop(graph) == i << 32);
  return NULL;
}

TEST(a_producer_thread_loses_and_repeats_nothing) {
  void *graph = launch_chain();
  pthread_t producer = spawn(produce, graph);
  consume(graph);
  pthread_join(producer, NULL);
  llvm_hpvm_streamWait(graph);
}

TEST(a_consumer_thread_gets_everything_despite_the_wait) {
  void *graph = launch_chain();
  pthread_t consumer = spawn(consume, graph);
  produce(graph);
  llvm_hpvm_streamWait(graph);
  pthread_join(consumer, NULL);
}

TEST(one_thread_pushes_ahead) {
  void *graph = launch_chain();
  for (int i = 0; i < AHEAD; i++) push(graph, i);
  for (uint64_t i = 0; i < AHEAD; i++) CHECK(pop(graph) == i);
  llvm_hpvm_streamWait(graph);
}

TEST(a_wait_keeps_more_results_than_a_buffer_holds) {
  void *graph = launch_chain();
  for (int i = 0; i < 2 * AHEAD; i++) push(graph, i);
  for (int again = 0; again < 100; again++) llvm_hpvm_streamWait(graph);
  for (uint64_t i = 0; i < 2 * AHEAD; i++) CHECK(pop(graph) == i);
  llvm_hpvm_freeThreads(graph);
  llvm_hpvm_freeBuffers(graph);
  llvm_hpvm_streamWait(graph);
}

static char thread_state(const char *thread) {
  char path[300], state = 0;
  snprintf(path, sizeof path, "/proc/self/task/%s/stat", thread);
  FILE *file = fopen(path, "r");
  if (file) {
    CHECK(fscanf(file, "%*d (%*[^)]) %c", &state) == 1);
    fclose(file);
  }
  return state;
}

TEST(idle_stages_sleep) {
  void *graph = launch_chain();
  push(graph, 1);
  CHECK(pop(graph) == 1);
  for (int sleeping = 0; sleeping < STAGES; usleep(1000)) {
    DIR *threads = opendir("/proc/self/task");
    sleeping = 0;
    for (struct dirent *entry; (entry = readdir(threads));)
      sleeping += entry->d_name[0] != '.' && thread_state(entry->d_name) == 'S';
    closedir(threads);
  }
  push(graph, 2);
  CHECK(pop(graph) == 2);
  llvm_hpvm_streamWait(graph);
}

/* Ports 1, 2, 5 and 9, bound out of order; port 2 goes to both stages. */
struct __attribute__((packed)) item {
  uint8_t small;
  uint32_t shared;
  uint64_t wide;
  uint16_t half;
};
struct __attribute__((packed)) result {
  uint16_t sum;
  uint64_t mixed;
};
static struct {
  void *last, *first, *second, *shared, *out;
} summer, mixer;

static void *sum(void *unused) {
  while (!llvm_hpvm_bufferPop(summer.last)) {
    uint64_t small = llvm_hpvm_bufferPop(summer.first), half = llvm_hpvm_bufferPop(summer.second);
    CHECK(small >> 8 == 0 && half >> 16 == 0);
    llvm_hpvm_bufferPush(summer.out, small + half + llvm_hpvm_bufferPop(summer.shared));
  }
  return unused;
}

static void *mix(void *unused) {
  while (!llvm_hpvm_bufferPop(mixer.last))
    llvm_hpvm_bufferPush(mixer.out, llvm_hpvm_bufferPop(mixer.first) ^ llvm_hpvm_bufferPop(mixer.shared));
  return unused;
}

static void set_up_fan(void *unused, void *graph) {
  summer.second = llvm_hpvm_createBindInBuffer(graph, 2, 9);
  mixer.shared = llvm_hpvm_createBindInBuffer(graph, 4, 2);
  mixer.first = llvm_hpvm_createBindInBuffer(graph, 8, 5);
  summer.first = llvm_hpvm_createBindInBuffer(graph, 1, 1);
  summer.shared = llvm_hpvm_createBindInBuffer(graph, 4, 2);
  summer.out = llvm_hpvm_createBindOutBuffer(graph, 2);
  mixer.out = llvm_hpvm_createBindOutBuffer(graph, 8);
  summer.last = llvm_hpvm_createLastInputBuffer(graph, 8);
  mixer.last = llvm_hpvm_createLastInputBuffer(graph, 8);
  llvm_hpvm_createThread(graph, sum, unused);
  llvm_hpvm_createThread(graph, mix, unused);
}

static struct item item_number(int i) { return (struct item){~i, ~0u - i, (uint64_t)i << 50, ~i * 3}; }

TEST(ports_of_mixed_sizes_fan_out) {
  struct item item;
  void *graph = llvm_hpvm_streamLaunch(set_up_fan, &item);
  for (int i = 0; i < 64; i++) {
    item = item_number(i);
    llvm_hpvm_streamPush(graph, &item);
  }
  for (int i = 0; i < 64; i++) {
    item = item_number(i);
    struct result *result = llvm_hpvm_streamPop(graph);
    CHECK(result->sum == (uint16_t)(item.small + item.half + item.shared));
    CHECK(result->mixed == (item.wide ^ item.shared));
    free(result);
  }
  llvm_hpvm_streamWait(graph);
}

TEST(a_program_may_end_the_stages_itself) {
  void *graph = llvm_hpvm_streamLaunch(set_up_fan, NULL);
  llvm_hpvm_bufferPush(summer.last, 1);
  llvm_hpvm_bufferPush(mixer.last, 1);
  llvm_hpvm_freeThreads(graph);
  llvm_hpvm_freeBuffers(graph);
  CHECK(!*printed());
}

FAILS(a_thread_that_cannot_start, "ERROR: llvm_hpvm_createThread: Failed to create thread") {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 1ull << 50);
  pthread_setattr_default_np(&attributes);
  launch_chain();
}
FAILS(a_wide_input, "ERROR: llvm_hpvm_createBindInBuffer: a port of 9 bytes") {
  llvm_hpvm_createBindInBuffer(launch_chain(), 9, 1);
}
FAILS(a_wide_output, "ERROR: llvm_hpvm_createBindOutBuffer: a port of 16 bytes") {
  llvm_hpvm_createBindOutBuffer(launch_chain(), 16);
}
FAILS(a_pop_past_the_end, "llvm_hpvm_streamPop: the stream has no result left") {
  void *graph = launch_chain();
  push(graph, 1);
  llvm_hpvm_streamWait(graph);
  pop(graph);
  pop(graph);
}
FAILS(a_push_after_the_wait, "llvm_hpvm_streamPush: the graph handle has been released") {
  void *graph = launch_chain();
  llvm_hpvm_streamWait(graph);
  push(graph, 1);
}
FAILS(a_stray_handle, "is not a graph handle") { llvm_hpvm_streamWait(&summer); }

NULL_IN(streamLaunch, setup, NULL, NULL)
NULL_IN(streamPush, graph, NULL, &summer)
NULL_IN(streamPush, argument, launch_chain(), NULL)
NULL_IN(streamPop, graph, NULL)
NULL_IN(streamWait, graph, NULL)
NULL_IN(createBindInBuffer, graph, NULL, 8, 0)
NULL_IN(createBindOutBuffer, graph, NULL, 8)
NULL_IN(createEdgeBuffer, graph, NULL, 8)
NULL_IN(createLastInputBuffer, graph, NULL, 8)
NULL_IN(createThread, graph, NULL, sum, NULL)
NULL_IN(createThread, stage, launch_chain(), NULL, NULL)
NULL_IN(freeThreads, graph, NULL)
NULL_IN(freeBuffers, graph, NULL)
NULL_IN(bufferPush, buffer, NULL, 0)
NULL_IN(bufferPop, buffer, NULL)
