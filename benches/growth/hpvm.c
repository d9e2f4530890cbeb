/* HPVM's calls, on inputs other than those of benches/hpvm/cases.c. */
#include "growth.h"

#include <hpvm-rt.h>

enum { MOST = 300000 };
static char objects[MOST][64];

static long track_and_untrack(long n) {
  for (long i = 0; i < n; i++) llvm_hpvm_track_mem(objects[i], sizeof *objects);
  for (long i = 0; i < n; i++) llvm_hpvm_untrack_mem(objects[i]);
  return 2 * n;
}

static void track_once(long n) {
  static long tracked;
  for (; tracked < n; tracked++) llvm_hpvm_track_mem(objects[tracked], sizeof *objects);
}

static long request_among_many(long n) {
  track_once(n);
  for (long i = 0; i < n; i++) {
    llvm_hpvm_request_mem(objects[i * 7919 % n], sizeof *objects);
    llvm_hpvm_cpu_argument_ptr(objects[i * 104729 % n], sizeof *objects);
  }
  return 2 * n;
}

static long deep_stack(long n) {
  for (long i = 0; i < n; i++) llvm_hpvm_cpu_dstack_push(1, n, i, 0, 0, 0, 0);
  for (long i = 0; i < n; i++) llvm_hpvm_cpu_getDimLimit(i, 0), llvm_hpvm_cpu_getDimInstance(i, 0);
  for (long i = 0; i < n; i++) llvm_hpvm_cpu_dstack_pop();
  return 4 * n;
}

static long plain_graphs(long n) {
  for (long i = 0; i < n; i++) llvm_hpvm_cpu_wait(llvm_hpvm_cpu_launch(do_nothing, NULL));
  return 2 * n;
}

/* One stage that passes `ports` values along an edge of its own and on to the result. */
static struct {
  long ports;
  void *last, *edge, *inputs[1000], *outputs[1000];
} stage;

static void *pass_on(void *unused) {
  while (!llvm_hpvm_bufferPop(stage.last)) {
    for (long i = 0; i < stage.ports; i++) {
      llvm_hpvm_bufferPush(stage.edge, llvm_hpvm_bufferPop(stage.inputs[i]));
      llvm_hpvm_bufferPush(stage.outputs[i], llvm_hpvm_bufferPop(stage.edge));
    }
  }
  return unused;
}

static void set_up(void *unused, void *graph) {
  for (long i = 0; i < stage.ports; i++) {
    stage.inputs[i] = llvm_hpvm_createBindInBuffer(graph, 4, i);
    stage.outputs[i] = llvm_hpvm_createBindOutBuffer(graph, 4);
  }
  stage.edge = llvm_hpvm_createEdgeBuffer(graph, 4);
  stage.last = llvm_hpvm_createLastInputBuffer(graph, 8);
  llvm_hpvm_createThread(graph, pass_on, unused);
}

/* For each port. */
static long start_and_end_stream(long n) {
  stage.ports = n;
  llvm_hpvm_streamWait(llvm_hpvm_streamLaunch(set_up, objects));
  return n;
}

/* For each port. A runtime may put off work from the start to the first item. */
static long stream_of_one_item(long n) {
  stage.ports = n;
  void *graph = llvm_hpvm_streamLaunch(set_up, objects);
  llvm_hpvm_streamPush(graph, objects);
  free(llvm_hpvm_streamPop(graph));
  llvm_hpvm_streamWait(graph);
  return n;
}

/* For each port. */
static long wide_items(long n) {
  static void *graph;
  stage.ports = n;
  if (!graph) graph = llvm_hpvm_streamLaunch(set_up, objects);
  llvm_hpvm_streamPush(graph, objects);
  free(llvm_hpvm_streamPop(graph));
  return n;
}

static long lone_timer(long n) {
  struct hpvm_Timer timer;
  for (long i = 0; i < n; i++) {
    hpvm_ResetTimer(&timer), hpvm_StartTimer(&timer), hpvm_StopTimer(&timer);
    hpvm_GetElapsedTime(&timer);
  }
  return 4 * n;
}

static long switch_timers(long n) {
  static void *set;
  if (!set) set = llvm_hpvm_initializeTimerSet();
  for (long i = 0; i < n; i++) hpvm_SwitchToTimer(set, i % 2 ? hpvm_TimerID_IO : hpvm_TimerID_COMPUTE);
  return n;
}

static char *label(long index) {
  if (!objects[index][0]) sprintf(objects[index], "stage %ld", index);
  return objects[index];
}

static void make_set(struct hpvm_TimerSet *set, long subtimers) {
  hpvm_InitializeTimerSet(set);
  for (long i = 0; i < subtimers; i++) hpvm_AddSubTimer(set, label(i), hpvm_TimerID_IO);
}

static long add_subtimers(long n) {
  struct hpvm_TimerSet set;
  make_set(&set, n);
  hpvm_DestroyTimerSet(&set);
  return n;
}

static struct hpvm_TimerSet *set_with(long subtimers) {
  static struct hpvm_TimerSet set;
  if (!set.wall_begin) make_set(&set, subtimers);
  return &set;
}

static long switch_subtimers(long n) {
  for (long i = 0; i < n; i++) hpvm_SwitchToSubTimer(set_with(n), label(i), hpvm_TimerID_IO);
  return n;
}

/* For each line. */
static long print_timers(long n) {
  void *set = set_with(n);
  llvm_hpvm_printTimerSet(&set, "Growth");
  return n + hpvm_TimerID_LAST;
}

/* A kernel with `pointers` pointer arguments, and then a scalar, a local array and a result. */
static void *launch_with(long pointers, long padding) {
  static char path[] = "/tmp/growth-XXXXXX";
  static FILE *file;
  if (!file) {
    llvm_hpvm_ocl_initContext(hpvm_GPU_TARGET);
    /* A name for the open file, so that nothing is left behind. */
    sprintf(path, "/dev/fd/%d", fileno(file = tmpfile()));
    fprintf(file, "%*skernel void sum(", (int)padding, "");
    for (long i = 0; i < pointers; i++) fprintf(file, "global char *p%ld, ", i);
    fputs("int x, local int *shared, global int *result) { *result = *shared = x + (*p0)++; }\n", file);
    fflush(file);
  }
  return llvm_hpvm_ocl_launch(path, "sum");
}

/* For each KiB of source. */
static long launch_and_clear(long n) {
  llvm_hpvm_ocl_clearContext(launch_with(1, n << 10));
  return n;
}

static void run_kernel(long pointers, char *first, size_t bytes) {
  static void *kernel;
  if (!kernel) kernel = launch_with(pointers, 0);
  for (long i = 0; i < pointers; i++)
    llvm_hpvm_ocl_free(llvm_hpvm_ocl_argument_ptr(kernel, first + i * bytes, i, bytes, true, true));
  llvm_hpvm_ocl_argument_scalar(kernel, &(int){1}, pointers, sizeof(int));
  llvm_hpvm_ocl_argument_shared(kernel, pointers + 1, sizeof(int));
  void *result = llvm_hpvm_ocl_output_ptr(kernel, pointers + 2, sizeof(int));
  llvm_hpvm_ocl_executeNode(kernel, 1, NULL, &(size_t){1});
  llvm_hpvm_ocl_wait(kernel);
  llvm_hpvm_ocl_getOutput(kernel, &(int){0}, result, sizeof(int));
}

/* For each argument. */
static long many_arguments(long n) {
  track_once(n);
  run_kernel(n, *objects, sizeof *objects);
  return n;
}

/* For each KiB. */
static long there_and_back(long n) {
  static char *object;
  if (!object) llvm_hpvm_track_mem(object = memset(malloc(n << 10), 1, n << 10), n << 10);
  run_kernel(1, object, n << 10);
  llvm_hpvm_request_mem(object, n << 10);
  return n;
}

int main(int count, char **arguments) {
  static const Case cases[] = {
      CASE(track_and_untrack, 30, MOST), CASE(request_among_many, 30, MOST),  CASE(deep_stack, 5, 3000),
      CASE(plain_graphs, 30, MOST),      CASE(start_and_end_stream, 2, 1000), CASE(stream_of_one_item, 2, 1000),
      CASE(wide_items, 2, 1000),         CASE(lone_timer, 30, MOST),          CASE(switch_timers, 30, MOST),
      CASE(add_subtimers, 5, 1000),      CASE(switch_subtimers, 5, 1000),     CASE(print_timers, 5, 1000),
      CASE(launch_and_clear, 1, 3000),   CASE(many_arguments, 2, 100),        CASE(there_and_back, 3, 200000),
  };
  (void)count;
  return run_case(cases, sizeof cases / sizeof *cases, arguments);
}
