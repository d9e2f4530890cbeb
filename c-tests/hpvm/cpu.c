/* The depth stack, the tracker and plain graphs. None of this may load OpenCL. */
#include "check.h"

#include <dlfcn.h>

enum { TILES_X = 3, TILES_Y = 2, TILE_X = 4, TILE_Y = 5, WIDTH = TILES_X * TILE_X, HEIGHT = TILES_Y * TILE_Y };

struct __attribute__((packed)) graph_arguments {
  char scale;
  int *in, *out;
  size_t bytes;
  uint64_t leaves; /* the result follows the inputs */
};

static void leaf(struct graph_arguments *a, uint64_t x, uint64_t y) {
  llvm_hpvm_cpu_argument_ptr(a->in, a->bytes);
  uint64_t column = llvm_hpvm_cpu_getDimInstance(1, 0) * llvm_hpvm_cpu_getDimLimit(0, 0) + x;
  uint64_t row = llvm_hpvm_cpu_getDimInstance(1, 1) * llvm_hpvm_cpu_getDimLimit(0, 1) + y;
  uint64_t width = llvm_hpvm_cpu_getDimLimit(1, 0) * llvm_hpvm_cpu_getDimLimit(0, 0);
  a->out[column * HEIGHT + row] = a->scale * a->in[row * width + column];
  a->leaves++;
}

static void tile(struct graph_arguments *a) {
  for (uint64_t x = 0; x < TILE_X; x++)
    for (uint64_t y = 0; y < TILE_Y; y++) {
      llvm_hpvm_cpu_dstack_push(2, TILE_X, x, TILE_Y, y, 0, 0);
      leaf(a, x, y);
      llvm_hpvm_cpu_dstack_pop();
    }
}

static void *root(void *arguments) {
  llvm_hpvm_cpu_dstack_push(0, 0, 0, 0, 0, 0, 0); /* a child that is not replicated */
  for (uint64_t x = 0; x < TILES_X; x++)
    for (uint64_t y = 0; y < TILES_Y; y++) {
      llvm_hpvm_cpu_dstack_push(2, TILES_X, x, TILES_Y, y, 0, 0);
      tile(arguments);
      llvm_hpvm_cpu_dstack_pop();
    }
  llvm_hpvm_cpu_dstack_pop();
  return NULL;
}

TEST(a_nested_graph_transposes_without_opencl) {
  int in[HEIGHT][WIDTH], out[WIDTH][HEIGHT];
  for (int i = 0; i < WIDTH * HEIGHT; i++) in[i / WIDTH][i % WIDTH] = i;
  llvm_hpvm_track_mem(in, sizeof in);
  llvm_hpvm_track_mem(out, sizeof out);
  struct graph_arguments arguments = {3, *in, *out, sizeof in, 0};
  llvm_hpvm_cpu_wait(llvm_hpvm_cpu_launch(root, &arguments));
  CHECK(llvm_hpvm_request_mem(out, sizeof out) == out);
  CHECK(arguments.leaves == WIDTH * HEIGHT);
  for (int i = 0; i < WIDTH * HEIGHT; i++) CHECK(out[i % WIDTH][i / WIDTH] == 3 * i);
  llvm_hpvm_untrack_mem(in);
  llvm_hpvm_untrack_mem(out);
  CHECK(!dlopen("libOpenCL.so.1", RTLD_NOW | RTLD_NOLOAD));
}

TEST(the_dimension_just_past_the_last_is_what_was_pushed_for_it) {
  enum { DEPTH = 12 }; /* deep enough for frames on the heap */
  for (int i = 0; i < DEPTH; i++) {
    int dims = i % 4;
    llvm_hpvm_cpu_dstack_push(dims, 5 * (dims > 0), dims > 0, 6 * (dims > 1), dims > 1, 7 * (dims > 2), dims > 2);
  }
  for (int level = 0; level < DEPTH; level++) {
    int dims = (DEPTH - 1 - level) % 4;
    CHECK(llvm_hpvm_cpu_getDimLimit(level, dims) == 0 && llvm_hpvm_cpu_getDimInstance(level, dims) == 0);
  }
  llvm_hpvm_cpu_dstack_push(1, 4, 3, 9, 8, 0, 0);
  CHECK(llvm_hpvm_cpu_getDimLimit(0, 1) == 9 && llvm_hpvm_cpu_getDimInstance(0, 1) == 8);
}

static pthread_barrier_t together;

static void *nest_deeply(void *name) {
  const uint64_t base = (uintptr_t)name << 40, depth = 100;
  for (uint64_t i = 0; i < depth; i++) llvm_hpvm_cpu_dstack_push(3, 0, 0, 0, 0, ~base - i, base + i);
  pthread_barrier_wait(&together);
  for (uint64_t top = depth; top--; llvm_hpvm_cpu_dstack_pop())
    for (uint64_t level = 0; level <= top; level++) {
      CHECK(llvm_hpvm_cpu_getDimInstance(level, 2) == base + top - level);
      CHECK(llvm_hpvm_cpu_getDimLimit(level, 2) == ~base - (top - level));
    }
  return NULL;
}

TEST(each_thread_has_its_own_64_bit_stack) {
  pthread_barrier_init(&together, NULL, 2);
  pthread_t other = spawn(nest_deeply, (void *)1);
  nest_deeply((void *)2);
  pthread_join(other, NULL);
}

static void *track_and_untrack(void *bytes) {
  for (int round = 0; round < 100; round++) {
    for (char *p = bytes; p < (char *)bytes + 1000; p += 4) llvm_hpvm_track_mem(p, 1);
    for (char *p = bytes; p < (char *)bytes + 1000; p += 4) {
      CHECK(llvm_hpvm_request_mem(p, 1) == p);
      llvm_hpvm_untrack_mem(p);
    }
  }
  return NULL;
}

TEST(threads_track_neighbouring_bytes) {
  static char bytes[1004];
  pthread_t threads[4];
  for (int i = 0; i < 4; i++) threads[i] = spawn(track_and_untrack, bytes + i);
  for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  CHECK(!*printed());
}

TEST(objects_may_overlap_be_empty_or_be_null) {
  char bytes[64];
  void *objects[] = {bytes, bytes + 8, bytes + 64, NULL};
  size_t sizes[] = {64, 8, 0, 0};
  for (int i = 0; i < 8; i++) llvm_hpvm_track_mem(objects[i % 4], sizes[i % 4] + i / 4);
  for (int i = 0; i < 4; i++) {
    CHECK(llvm_hpvm_request_mem(objects[i], sizes[i]) == objects[i]);
    llvm_hpvm_untrack_mem(objects[i]);
  }
  CHECK(!*printed());
}

PRINTS(untracking_an_unknown_pointer_warns_in_order,
       "before\nWARNING: Trying to remove ID 0x1230 not present in the MemTracker Table\nafter") {
  printf("before\n");
  llvm_hpvm_untrack_mem((void *)0x1230);
  printf("after");
}

#define UNKNOWN "ERROR: Requesting memory not present in Table\n"
FAILS(an_interior_pointer, UNKNOWN) {
  static char bytes[8];
  llvm_hpvm_track_mem(bytes, 8);
  llvm_hpvm_request_mem(bytes + 1, 1);
}
FAILS(a_request_after_untracking, UNKNOWN) {
  static char byte;
  llvm_hpvm_track_mem(&byte, 1);
  llvm_hpvm_request_mem(&byte, 1);
  llvm_hpvm_untrack_mem(&byte);
  llvm_hpvm_cpu_argument_ptr(&byte, 1);
}
FAILS(a_request_for_null, UNKNOWN) { llvm_hpvm_request_mem(NULL, 1); }
FAILS(a_level_too_far, "ERROR: llvm_hpvm_cpu_getDimLimit: level 1 is out of range") {
  llvm_hpvm_cpu_dstack_push(1, 4, 0, 0, 0, 0, 0);
  llvm_hpvm_cpu_getDimLimit(1, 0);
}
FAILS(the_largest_level, "level 4294967295 is out of range") { llvm_hpvm_cpu_getDimLimit(~0u, 0); }
FAILS(a_dimension_too_far, "ERROR: llvm_hpvm_cpu_getDimInstance: dimension 2 is out of range") {
  llvm_hpvm_cpu_dstack_push(1, 4, 0, 0, 0, 0, 0);
  llvm_hpvm_cpu_getDimInstance(0, 2);
}
FAILS(four_dimensions, "llvm_hpvm_cpu_dstack_push: a node has at most 3") {
  llvm_hpvm_cpu_dstack_push(4, 0, 0, 0, 0, 0, 0);
}
FAILS(a_pop_too_many, "llvm_hpvm_cpu_dstack_pop: this thread's depth stack is empty") { llvm_hpvm_cpu_dstack_pop(); }
FAILS(a_null_root, "llvm_hpvm_cpu_launch: the root function is null") { llvm_hpvm_cpu_launch(NULL, NULL); }
FAILS(a_null_graph, "llvm_hpvm_cpu_wait: the graph handle is null") { llvm_hpvm_cpu_wait(NULL); }
FAILS(a_second_failure_in_an_exit_handler, "depth stack is empty") {
  atexit(llvm_hpvm_cpu_dstack_pop);
  llvm_hpvm_cpu_wait(NULL);
}
