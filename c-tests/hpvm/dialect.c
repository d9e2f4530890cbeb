/* Kernels in the form that HPVM's C back end writes. */
#include "kernels.h"

#define FUNCTION(result, name, parameters) \
  #result "/* Processing Function: " #name ": 0*/\n " #name #parameters
#define DECLARE(result, name, parameters) FUNCTION(result, name, parameters) ";\n"
#define KERNEL "__kernel \n"

#define HEAD                                                                                    \
  "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n"                                             \
  "struct l_pair {\n  float field0;\n  float field1;\n} __attribute__ ((packed));\n"            \
  "\n/* Function Declarations */\n"                                                             \
  KERNEL DECLARE(void, tally, (__global uint*, ulong, __global uint*, ulong, __local uint*))    \
  DECLARE(ulong, get_global_id, (uint))                                                         \
  DECLARE(ulong, get_local_id, (uint))                                                          \
  DECLARE(ulong, get_local_size, (uint))                                                        \
  DECLARE(ulong, get_group_id, (uint))                                                          \
  DECLARE(ulong, get_num_groups, (uint))                                                        \
  DECLARE(uint, get_work_dim, (void))                                                           \
  DECLARE(void, barrier, (uint))                                                                \
  DECLARE(uint, atomic_add, (__global uint*, uint))                                             \
  DECLARE(uint, atomic_max, (__global uint*, uint))                                             \
  DECLARE(uint, popcount, (uint))                                                               \
  KERNEL DECLARE(void, circle, (__global float*, ulong))                                        \
  FUNCTION(struct l_pair, point_at, (float)) " __ATTRIBUTE_WEAK__;\n"                           \
  "static " DECLARE(float, radius, (struct l_pair))                                             \
  DECLARE(float, sqrt, (float))                                                                 \
  DECLARE(float, sin, (float))                                                                  \
  DECLARE(float, cos, (float))                                                                  \
  DECLARE(double, fabs, (double))                                                               \
  "\nstatic __forceinline uint llvm_add_u32(uint a, uint b) { return a + b; }\n"                \
  "static __forceinline float llvm_unused_f32(float a) {\n  return a;\n}\n\n"

static const char SOURCE[] = HEAD
  KERNEL FUNCTION(void, tally, (__global uint* in, ulong in_size, __global uint* out, ulong out_size, __local uint* shared))
  OPENCL({
    uint sum = 0;
    shared[get_local_id(0)] = popcount(in[get_global_id(0)]);
    barrier(1);
    if (get_local_id(0) != 0) return;
    for (ulong i = 0; i < get_local_size(0); i += get_work_dim()) { sum = llvm_add_u32(sum, shared[i]); }
    atomic_add(out, sum);
    atomic_max(out + 1, (uint)(get_group_id(0) * get_num_groups(0)));
  })
  /* It calls functions that are defined later, so their declarations must have stayed. */
  KERNEL FUNCTION(void, circle, (__global float* angles, ulong angles_size))
  OPENCL({ angles[get_global_id(0)] = radius(point_at(angles[get_global_id(0)])); })
  FUNCTION(struct l_pair, point_at, (float angle))
  OPENCL({ struct l_pair point = {angle * cos(angle), angle * sin(angle)}; return point; })
  "static " FUNCTION(float, radius, (struct l_pair p))
  OPENCL({ return sqrt(fabs(p.field0 * p.field0 + p.field1 * p.field1)); });

enum { GROUP = 16, GROUPS = 4, ITEMS = GROUP * GROUPS };

static void run_both_kernels(const char *source) {
  static unsigned numbers[ITEMS], totals[2];
  static float angles[ITEMS];
  unsigned bits = 0;
  for (int i = 0; i < ITEMS; i++) {
    bits += __builtin_popcount(numbers[i] = i * 2654435761u);
    angles[i] = i - ITEMS;
  }
  llvm_hpvm_track_mem(numbers, sizeof numbers);
  llvm_hpvm_track_mem(totals, sizeof totals);
  llvm_hpvm_track_mem(angles, sizeof angles);

  void *tally = launch(source, "tally");
  bind(tally, 0, numbers, sizeof numbers, IN);
  bind(tally, 2, totals, sizeof totals, IN_OUT);
  llvm_hpvm_ocl_argument_shared(tally, 4, GROUP * sizeof(unsigned));
  llvm_hpvm_ocl_executeNode(tally, 1, &(size_t){GROUP}, &(size_t){ITEMS});
  llvm_hpvm_request_mem(totals, sizeof totals);
  CHECK(totals[0] == bits && totals[1] == (GROUPS - 1) * GROUPS);

  void *circle = launch(source, "circle");
  bind(circle, 0, angles, sizeof angles, IN_OUT);
  execute(circle, ITEMS);
  llvm_hpvm_request_mem(angles, sizeof angles);
  for (int i = 0; i < ITEMS; i++) CHECK(__builtin_fabsf(angles[i] - (ITEMS - i)) < 1e-3f);
  CHECK(!strstr(printed(), "error"));
}

static const char *with_crlf(const char *source) {
  static char text[2 * sizeof SOURCE];
  for (char *end = text; *source; *end++ = *source++)
    if (*source == '\n') *end++ = '\r';
  return text;
}

TEST(the_back_ends_kernels_run) { run_both_kernels(SOURCE); }
TEST(the_back_ends_kernels_run_with_crlf) { run_both_kernels(with_crlf(SOURCE)); }

static void check_line_in_log(void) {
  int line = 1;
  for (const char *c = HEAD; *c; c++) line += *c == '\n';
  char place[32];
  sprintf(place, ":%d:19:", line);
  CHECK(strstr(printed(), place) && strstr(printed(), "misspelt") && !strstr(printed(), "__forceinline"));
}

FAILS(a_build_log_has_the_files_lines_and_only_its_own_errors, "ERROR: Failure to build program\n") {
  atexit(check_line_in_log);
  launch(with_crlf(HEAD "kernel void k() { misspelt = 1; }\n"), "k");
}

FAILS(a_function_that_nothing_defines_is_named, "no_such_built_in") {
  launch(DECLARE(uint, no_such_built_in, (uint)) "kernel void k(global uint *p) { *p = no_such_built_in(1); }", "k");
}

static int result_of(const char *source) {
  static int result;
  llvm_hpvm_track_mem(&result, sizeof result);
  void *kernel = launch(source, "k");
  bind(kernel, 0, &result, sizeof result, OUT);
  execute(kernel, 1);
  return *(int *)llvm_hpvm_request_mem(&result, sizeof result);
}

TEST(sources_that_compile_as_written_keep_their_meaning) {
  CHECK(result_of("#ifndef __forceinline\n#define __forceinline 7\n#endif\n"
                  "kernel void k(global int *p, ulong size) { *p = __forceinline; }") == 7);
  CHECK(result_of("#define HALVE(name) float name(float x) { return x / 2; }\n"
                  DECLARE(float, halve, (float))
                  "kernel void k(global int *p, ulong size) { *p = 4 * halve(3); }\n"
                  "HALVE(halve)\n") == 6);
}
