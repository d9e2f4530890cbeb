/* Work that must not be repeated, waits that must not happen, and memory that must not grow. */
#include "kernels.h"

#include <fcntl.h>
#include <malloc.h>
#include <semaphore.h>

#include "chain.h"
#include "spy.h"

enum { N = 1024 };
static int data[N], other[N];

static void *prepare(void) {
  spy_on_runtime();
  llvm_hpvm_track_mem(data, sizeof data);
  llvm_hpvm_track_mem(other, sizeof other);
  return launch(SMALL_KERNELS, "add");
}

TEST(a_source_is_built_once_for_each_content) {
  prepare();
  launch(SMALL_KERNELS, "copy");
  CHECK(spy_counts[BUILDS] == 1);
  const char *path = source_file(OPENCL(kernel void a(global int *p) { *p = 1; }));
  llvm_hpvm_ocl_launch(path, "a");
  FILE *file = fopen(path, "w");
  fputs(OPENCL(kernel void b(global int *p) { *p = 1; }), file);
  fclose(file);
  llvm_hpvm_ocl_launch(path, "b");
  llvm_hpvm_ocl_launch(path, "b");
  CHECK(spy_counts[BUILDS] == 3);
}

static void *request_data(void *expected) {
  llvm_hpvm_request_mem(data, sizeof data);
  CHECK(data[N - 1] == *(int *)expected);
  return NULL;
}

static void dawdle(enum spied call) { usleep(call == READS ? 2000 : 0); }

TEST(threads_that_want_one_object_cause_one_transfer) {
  void *add = prepare();
  spy_hook = dawdle;
  for (int round = 1; round <= 10; round++) {
    add_on_device(add, data, N, IN, 1);
    CHECK(spy_kernel_has_finished());
    add_on_device(add, data, N, IN, 0);
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) threads[i] = spawn(request_data, &round);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    CHECK(spy_counts[WRITES] == round && spy_counts[READS] == round);
  }
  add_on_device(add, other, N, OUT, 1);
  CHECK(spy_counts[WRITES] == 10 && spy_counts[RESTRICTED_BUFFERS] == 0);
}

static sem_t stalled, resume;
static __thread bool is_slow;

static void stall(enum spied call) {
  if (is_slow && (call == BUILDS || call == WRITES || call == KERNEL_RUNS || call == READS)) {
    sem_post(&stalled);
    sem_wait(&resume);
  }
}

static void *work_slowly(void *add) {
  is_slow = true;
  llvm_hpvm_ocl_launch(source_file(OPENCL(kernel void k(global int *p) { *p = 2; })), "k");
  add_on_device(add, data, N, IN_OUT, 1);
  return request_data(&(int){1});
}

TEST(a_stalled_build_copy_or_kernel_holds_up_nobody_else) {
  void *add = prepare();
  sem_init(&stalled, 0, 0);
  sem_init(&resume, 0, 0);
  spy_hook = stall;
  pthread_t slow = spawn(work_slowly, add);
  for (int step = 1; step <= 4; step++) {
    sem_wait(&stalled);
    add_on_device(llvm_hpvm_ocl_launch(source_file(SMALL_KERNELS), "add"), other, N, IN_OUT, 1);
    CHECK(*(int *)llvm_hpvm_request_mem(other, sizeof other) == step);
    sem_post(&resume);
  }
  pthread_join(slow, NULL);
}

/* Blocks in malloc's per-thread cache count as in use, and only a restart turns it off. */
__attribute__((constructor)) static void restart_without_malloc_cache(int count, char **arguments) {
  const char *tunables = getenv("GLIBC_TUNABLES"), *no_cache = "glibc.malloc.tcache_count=0";
  if (count == 0 || (tunables && !strcmp(tunables, no_cache))) return;
  setenv("GLIBC_TUNABLES", no_cache, 1);
  execv(arguments[0], arguments);
}

static size_t heap_bytes(void) {
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

/* The smallest block that malloc hands out is 32 bytes, so a leak of one in each cycle shows. Memory
   that waits for an epoch comes and goes, so the lowest readings are compared. */
static void check_flat(void (*cycle)(int), int cycles) {
  enum { WINDOW = 200 };
  size_t before = SIZE_MAX, after = SIZE_MAX;
  for (int i = -2 * WINDOW; i < cycles + WINDOW; i++) {
    cycle(i);
    size_t *lowest = i >= cycles ? &after : i < 0 && i >= -WINDOW ? &before : NULL;
    if (lowest && heap_bytes() < *lowest) *lowest = heap_bytes();
  }
  dprintf(STDERR_FILENO, "heap: %zu bytes, then %zu\n", before, after);
  CHECK(after < before + 24 * (size_t)cycles);
}

static void *nothing(void *unused) { return unused; }

static void stream_cycle(int i) {
  llvm_hpvm_cpu_wait(llvm_hpvm_cpu_launch(nothing, NULL));
  void *graph = launch_chain();
  push(graph, 7);
  if (i % 2) push(graph, 8); /* left unpopped */
  CHECK(pop(graph) == 7);
  llvm_hpvm_streamWait(graph);
}

/* The map's spare nodes swing by up to 200 KiB, so a leak needs this many cycles to stand out. */
TEST(many_launches_and_waits_leave_memory_flat) { check_flat(stream_cycle, 12000); }

enum { PORTS = 1000 };
static void *ports[PORTS];

static void bind_ports_backwards(void *unused, void *graph) {
  (void)unused;
  for (int i = PORTS; i--;) ports[i] = llvm_hpvm_createBindInBuffer(graph, sizeof *data, i);
}

TEST(a_port_that_carries_few_items_takes_little_memory) {
  llvm_hpvm_streamWait(launch_chain());
  size_t before = heap_bytes();
  void *graph = llvm_hpvm_streamLaunch(bind_ports_backwards, NULL);
  for (int item = 0; item < 3; item++) {
    for (int i = 0; i < PORTS; i++) data[i] = item * PORTS + i;
    llvm_hpvm_streamPush(graph, data);
    for (int i = 0; i < PORTS; i++) CHECK(llvm_hpvm_bufferPop(ports[i]) == (uint64_t)data[i]);
  }
  CHECK(heap_bytes() < before + 512 * PORTS);
}

TEST(tracking_again_allocates_nothing) {
  for (int round = 0; round < 2; round++) {
    size_t before = heap_bytes();
    for (int i = 0; i < 30; i++) {
      llvm_hpvm_track_mem(data + i, sizeof *data);
      llvm_hpvm_request_mem(data + i, sizeof *data);
    }
    CHECK(round == 0 || heap_bytes() == before);
    for (int i = 0; i < 30; i++) llvm_hpvm_untrack_mem(data + i);
  }
}

static const char *path;
static void *lasting;

static void kernel_cycle(int i) {
  void *add = llvm_hpvm_ocl_launch(path, "add"), *fields[2];
  llvm_hpvm_untrack_mem(data);
  llvm_hpvm_track_mem(data, sizeof data);
  add_on_device(add, data, N, IN_OUT, 1);
  llvm_hpvm_ocl_clearContext(add);
  describe_on_device(lasting, i, fields); /* the second field is never read */
  CHECK(*(int64_t *)llvm_hpvm_ocl_getOutput(lasting, NULL, fields[0], 8) == i * i);
}

TEST(a_thousand_kernels_leave_memory_flat) {
  llvm_hpvm_ocl_clearContext(prepare());
  path = source_file(SMALL_KERNELS);
  lasting = llvm_hpvm_ocl_launch(path, "describe");
  int log = dup(STDOUT_FILENO);
  dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO); /* the timer reports */
  check_flat(kernel_cycle, 1000);
  fflush(stdout);
  dup2(log, STDOUT_FILENO);
  CHECK(spy_counts[BUFFERS] <= 66 && spy_counts[QUEUES] == 1);
  CHECK(spy_counts[KERNELS] - spy_counts[KERNELS_RELEASED] == 1);
}
