/* Whole GPU programs, in the compiler's call sequences. The edge detector is in examples/hpvm. */
#include "kernels.h"

static const char SOURCE[] = OPENCL(
  kernel void sgemm(global float *a, ulong a_bytes, global float *b, ulong b_bytes, global float *c,
                    ulong c_bytes, int depth, float alpha, float beta, local float *tile, ulong tile_bytes) {
    int row = get_global_id(0), column = get_global_id(1), rows = get_global_size(0);
    int x = get_local_id(0), y = get_local_id(1), side = get_local_size(0);
    float sum = 0;
    for (int start = 0; start < depth; start += side) {
      tile[y * side + x] = b[column * depth + start + x];
      barrier(CLK_LOCAL_MEM_FENCE);
      for (int k = 0; k < side; k++) sum += a[(start + k) * rows + row] * tile[y * side + k];
      barrier(CLK_LOCAL_MEM_FENCE);
    }
    c[column * rows + row] = alpha * sum + beta * c[column * rows + row];
  }
  kernel void stencil(global uint *from, ulong from_bytes, global uint *to, ulong to_bytes) {
    int n = get_global_size(0) + 2;
    int i = ((get_global_id(2) + 1) * n + get_global_id(1) + 1) * n + get_global_id(0) + 1;
    to[i] = from[i - 1] + from[i + 1] + from[i - n] + from[i + n] + from[i - n * n] + from[i + n * n] - 5 * from[i];
  }
);

static void *kernel;

/* Column-major, of small whole numbers, so that the product is exact. */
enum { ROWS = 48, COLUMNS = 32, DEPTH = 40, SIDE = 8 };
static float a[DEPTH][ROWS], b[COLUMNS][DEPTH], c[COLUMNS][ROWS];

static void *sgemm_root(void *unused) {
  void *devices[] = {bind(kernel, 0, a, sizeof a, IN), bind(kernel, 2, b, sizeof b, IN),
                     bind(kernel, 4, c, sizeof c, IN_OUT)};
  SCALAR(kernel, 6, (int)DEPTH);
  SCALAR(kernel, 7, 2.0f);
  SCALAR(kernel, 8, -1.0f);
  llvm_hpvm_ocl_argument_shared(kernel, 9, SIDE * SIDE * sizeof(float));
  SCALAR(kernel, 10, SIDE * SIDE * sizeof(float));
  llvm_hpvm_ocl_executeNode(kernel, 2, (size_t[]){SIDE, SIDE}, (size_t[]){ROWS, COLUMNS});
  llvm_hpvm_ocl_wait(kernel);
  for (int i = 0; i < 3; i++) llvm_hpvm_ocl_free(devices[i]);
  return unused;
}

PRINTS(sgemm, "Printing HPVM Timer: KernelTimer\nIO                  : 0.000000000\n") {
  kernel = launch(SOURCE, "sgemm");
  llvm_hpvm_track_mem(a, sizeof a);
  llvm_hpvm_track_mem(b, sizeof b);
  llvm_hpvm_track_mem(c, sizeof c);
  /* Filled after tracking, with no request. */
  for (int i = 0; i < DEPTH * ROWS; i++) a[i / ROWS][i % ROWS] = i % 7 - 3;
  for (int i = 0; i < COLUMNS * DEPTH; i++) b[i / DEPTH][i % DEPTH] = i % 11 - 5;
  for (int i = 0; i < COLUMNS * ROWS; i++) c[i / ROWS][i % ROWS] = i;
  llvm_hpvm_cpu_wait(llvm_hpvm_cpu_launch(sgemm_root, NULL));
  llvm_hpvm_request_mem(c, sizeof c);
  for (int i = 0; i < COLUMNS * ROWS; i++) {
    float sum = 0;
    for (int k = 0; k < DEPTH; k++) sum += a[k][i % ROWS] * b[i / ROWS][k];
    CHECK(c[i / ROWS][i % ROWS] == 2 * sum - i);
  }
  llvm_hpvm_untrack_mem(a);
  llvm_hpvm_untrack_mem(b);
  llvm_hpvm_untrack_mem(c);
  llvm_hpvm_ocl_clearContext(kernel);
  CHECK(!strstr(printed(), "Copy                : 0.000000000"));
  CHECK(!strstr(printed(), "Computation         : 0.000000000"));
}

enum { N = 18, CELLS = N * N * N, BYTES = CELLS * sizeof(unsigned), STEPS = 10 };

static void *stencil_root(void *arguments) {
  unsigned **grids = arguments;
  void *from = bind(kernel, 0, grids[0], BYTES, IN), *to = bind(kernel, 2, grids[1], BYTES, IN_OUT);
  llvm_hpvm_ocl_executeNode(kernel, 3, NULL, (size_t[]){N - 2, N - 2, N - 2});
  llvm_hpvm_ocl_wait(kernel);
  llvm_hpvm_ocl_free(from);
  llvm_hpvm_ocl_free(to);
  return NULL;
}

static void step_on_host(const unsigned *from, unsigned *to) {
  for (int z = 1; z < N - 1; z++)
    for (int y = 1; y < N - 1; y++)
      for (int x = 1, i = (z * N + y) * N + 1; x < N - 1; x++, i++)
        to[i] = from[i - 1] + from[i + 1] + from[i - N] + from[i + N] + from[i - N * N] + from[i + N * N] - 5 * from[i];
}

/* The grid that holds the answer was first bound as an input only. */
TEST(a_stencil_that_swaps_its_pointers) {
  static unsigned grids[2][CELLS], expected[2][CELLS];
  kernel = launch(SOURCE, "stencil");
  for (int g = 0; g < 2; g++) {
    llvm_hpvm_track_mem(grids[g], BYTES);
    for (int i = 0; i < CELLS; i++) grids[g][i] = expected[g][i] = i * 2654435761u;
  }
  for (int step = 0; step < STEPS; step++) {
    unsigned *arguments[] = {grids[step % 2], grids[1 - step % 2]};
    llvm_hpvm_cpu_wait(llvm_hpvm_cpu_launch(stencil_root, arguments));
    step_on_host(expected[step % 2], expected[1 - step % 2]);
  }
  for (int g = 0; g < 2; g++) CHECK(!memcmp(llvm_hpvm_request_mem(grids[g], BYTES), expected[g], BYTES));
  llvm_hpvm_ocl_clearContext(kernel);
}
