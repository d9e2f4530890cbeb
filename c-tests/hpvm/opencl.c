/* What programs rely on when objects move, and OpenCL's failures. */
#include "kernels.h"

enum { N = 1000 };
static int data[N], other[N];

/* Tracks both arrays, with `data` counting up, and returns the `add` kernel. */
static void *prepare(void) {
  for (int i = 0; i < N; i++) data[i] = i;
  llvm_hpvm_track_mem(data, sizeof data);
  llvm_hpvm_track_mem(other, sizeof other);
  return launch(SMALL_KERNELS, "add");
}

static bool holds(int from, int to, int added) {
  for (int i = from; i < to; i++)
    if (data[i] != i + added) return false;
  return true;
}

static void request(void) { CHECK(llvm_hpvm_request_mem(data, sizeof data) == data); }

TEST(wrong_marks_lose_nothing) {
  void *add = prepare();
  add_on_device(add, data, N, IN, 1);  /* written, though marked as an input */
  add_on_device(add, data, N, OUT, 2); /* read, though marked as an output */
  request();
  CHECK(holds(0, N, 3));
  for (int i = 0; i < N; i++) data[i] += 10; /* a CPU leaf writes what it marked as an input */
  add_on_device(add, data, N, IN, 100);
  request();
  CHECK(holds(0, N, 113));

  /* An output starts as zeros, though its buffer has just held other data. */
  add_on_device(add, data, N, OUT, 5);
  request();
  for (int i = 0; i < N; i++) CHECK(data[i] == 5);
}

TEST(a_request_before_the_first_kernel_does_not_hide_its_result) {
  void *add = prepare();
  request();
  add_on_device(add, data, N, IN_OUT, 1);
  request();
  CHECK(holds(0, N, 1));
}

TEST(the_host_and_the_device_are_separate_until_a_request) {
  void *add = prepare();
  add_on_device(add, data, N, IN_OUT, 1);
  llvm_hpvm_track_mem(data, 4); /* ignored */
  llvm_hpvm_untrack_mem(data);
  CHECK(holds(0, N, 0));
  llvm_hpvm_track_mem(data, sizeof data);
  add_on_device(add, data, N, IN_OUT, 2);
  memset(data, 0, sizeof data);
  add_on_device(add, data, N, IN_OUT, 2);
  llvm_hpvm_ocl_clearContext(add); /* objects outlive it */
  request();
  CHECK(holds(0, N, 4));
}

TEST(sizes_may_differ_from_call_to_call) {
  void *add = prepare();
  add_on_device(add, data, 10, IN_OUT, 1);
  add_on_device(add, data, 500, IN_OUT, 1);
  add_on_device(add, data, 5, IN_OUT, 1);
  data[N - 1] = -1; /* never on the device */
  request();
  CHECK(holds(0, 5, 3) && holds(5, 10, 2) && holds(10, 500, 1) && holds(500, N - 1, 0) && data[N - 1] == -1);

  for (int i = 0; i < N; i++) data[i] = i;
  add_on_device(add, data, N, IN_OUT, 7);
  llvm_hpvm_request_mem(data, 4);
  request();
  CHECK(holds(0, N, 7));

  /* The tracked size limits neither a binding nor a request, but a download stays inside one of them. */
  llvm_hpvm_untrack_mem(data);
  llvm_hpvm_track_mem(data, 4);
  add_on_device(add, data, N, IN_OUT, 1);
  llvm_hpvm_request_mem(data, 400);
  CHECK(holds(0, 100, 8) && holds(100, N, 7));
}

TEST(an_object_may_move_between_its_binding_and_the_kernel) {
  void *add = prepare(), *copy = launch(SMALL_KERNELS, "copy");
  bind(copy, 0, data, sizeof data, IN);
  bind(copy, 2, other, sizeof other, OUT);
  request(); /* as a CPU stage that shares the input would */
  execute(copy, N);
  CHECK(!memcmp(llvm_hpvm_request_mem(other, sizeof other), data, sizeof data));

  bind(copy, 0, data, 40, IN);
  bind(copy, 2, data, sizeof data, IN_OUT);
  execute(copy, 10);
  /* A flag's upper bits are undefined. */
  typedef void *with_bytes(void *, void *, int, size_t, int, int);
  with_bytes *volatile bind_raw = (with_bytes *)(void (*)(void))llvm_hpvm_ocl_argument_ptr;
  request();
  CHECK(holds(0, N, 0));
  bind_raw(add, data, 0, sizeof data, 0xfe, 0xff);
  request();
  CHECK(data[N - 1] == 0);
}

TEST(large_objects_of_odd_sizes_arrive_whole) {
  size_t count = (9 << 20) + 3;
  int *large = (int *)malloc((count + 1) * sizeof *large) + 1;
  void *add = launch(SMALL_KERNELS, "add");
  llvm_hpvm_track_mem(large, count * sizeof *large);
  for (size_t i = 0; i < count; i++) large[i] = i;
  for (int round = 1; round <= 2; round++) {
    add_on_device(add, large, 64, IN_OUT, 0);
    bind(add, 0, large, count * sizeof *large, IN_OUT);
    add_on_device(add, large, count - 3, IN_OUT, 1);
    memset(large, 0, count * sizeof *large);
    llvm_hpvm_request_mem(large, count * sizeof *large);
    for (size_t i = 0; i < count; i++) CHECK(large[i] == (int)i + (i < count - 3 ? round : 0));
  }
  llvm_hpvm_untrack_mem(large);
  free(large - 1);
}

TEST(results_come_field_by_field) {
  void *describe = launch(SMALL_KERNELS, "describe"), *first[2], *second[2];
  describe_on_device(describe, -3, first);
  describe_on_device(describe, 1 << 20, second);
  int64_t *square = llvm_hpvm_ocl_getOutput(describe, NULL, second[0], 8), earlier;
  char *sign = llvm_hpvm_ocl_getOutput(describe, NULL, second[1], 1);
  CHECK(llvm_hpvm_ocl_getOutput(describe, &earlier, first[0], 8) == &earlier);
  CHECK(*square == 1ll << 40 && *sign == '+' && earlier == 9);
}

TEST(a_result_is_that_of_the_last_kernel_to_write_it) {
  void *describe = launch(SMALL_KERNELS, "describe"), *other = launch(SMALL_KERNELS, "describe"), *fields[2];
  int64_t square, again = 4, elsewhere = 5;
  describe_on_device(describe, 3, fields);
  SCALAR(describe, 0, again);
  execute(describe, 1);
  CHECK(*(int64_t *)llvm_hpvm_ocl_getOutput(describe, &square, fields[0], 8) == 16);
  describe_on_device(describe, 3, fields);
  SCALAR(other, 0, elsewhere);
  SCALAR(other, 1, fields[0]);
  SCALAR(other, 2, fields[1]);
  execute(other, 1);
  CHECK(*(int64_t *)llvm_hpvm_ocl_getOutput(describe, NULL, fields[0], 8) == 25);
}

static void *add_often(void *add) {
  for (int i = 0; i < 100; i++) add_on_device(add, data, N, IN, 1);
  return NULL;
}

TEST(kernels_that_share_an_object_take_turns) {
  void *add = prepare();
  pthread_t thread = spawn(add_often, launch(SMALL_KERNELS, "add"));
  for (int i = 0; i < 100; i++) {
    add_on_device(add, data, N, IN, 1);
    if (i % 10 == 0) request();
  }
  pthread_join(thread, NULL);
  request();
  CHECK(holds(0, N, 200));
}

TEST(a_device_by_name_and_a_source_as_windows_saves_it) {
  setenv("HPVM_OCL_DEVICE", " portable COMPUTING\r", 1);
  CHECK(launch("\xef\xbb\xbf// caf\xe9\r\n\r\nkernel void k(global int *p) { *p = 1; }\r\n", "k"));
}

FAILS(no_such_device, "HPVM_OCL_DEVICE=99 matches no OpenCL device. There are:\n  0: ") {
  setenv("HPVM_OCL_DEVICE", "99", 1);
  prepare();
}
FAILS(an_untracked_argument, "ERROR: Requesting memory not present in Table\n") { bind(prepare(), 0, data + 1, 4, IN); }
FAILS(an_empty_argument, "llvm_hpvm_ocl_argument_ptr: argument 0 has a size of zero") {
  bind(prepare(), 0, data, 0, IN);
}
FAILS(a_missing_file, "ERROR: llvm_hpvm_ocl_launch: Failure to load Program Binary /no/such.cl: No such file") {
  llvm_hpvm_ocl_launch("/no/such.cl", "k");
}
FAILS(an_endless_file, "the file is over 64 MiB") { llvm_hpvm_ocl_launch("/dev/zero", "k"); }
FAILS(an_empty_file, "the file is empty") { launch("", "k"); }

static void check_build_log(void) {
  const char *log = strstr(printed(), "Device Build Log:\n");
  CHECK(log && strstr(log, "misspelt"));
}
FAILS(a_source_that_does_not_compile, "ERROR: Failure to build program\nLOG LENGTH: ") {
  atexit(check_build_log);
  launch("kernel void k() { misspelt = 1; }", "k");
}
FAILS(no_such_kernel, "ERROR: Failure to create kernel\nErrorCode: CL_INVALID_KERNEL_NAME\n") {
  launch(SMALL_KERNELS, "subtract");
}
FAILS(no_such_argument, "ERROR: Failure to set constant input argument\nErrorCode: CL_INVALID_ARG_INDEX\n") {
  SCALAR(prepare(), 9, 0);
}
FAILS(arguments_left_unset, "ERROR: Failure to enqueue kernel\nErrorCode: CL_INVALID_KERNEL_ARGS\n") {
  execute(prepare(), 1);
}
FAILS(four_dimensions, "llvm_hpvm_ocl_executeNode: a kernel has 1 to 3 dimensions, not 4") {
  llvm_hpvm_ocl_executeNode(prepare(), 4, NULL, (size_t[]){1, 1, 1, 1});
}
/* PoCL fails to allocate on the device. NVIDIA allocates at first use, so it fails to copy to it. */
FAILS(an_object_too_large, " device\nErrorCode: CL_") {
  bind(prepare(), 0, data, -1, OUT);
}
FAILS(a_read_too_long, "ERROR: [getOutput] Failure to read output\nErrorCode: CL_INVALID_VALUE\n") {
  void *add = prepare();
  llvm_hpvm_ocl_getOutput(add, NULL, llvm_hpvm_ocl_output_ptr(add, 0, 8), 1ull << 60);
}
FAILS(a_cleared_handle, "llvm_hpvm_ocl_clearContext: the kernel handle has been released") {
  void *add = prepare();
  llvm_hpvm_ocl_clearContext(add);
  llvm_hpvm_ocl_clearContext(add);
}
NULL_IN(ocl_launch, file, NULL, "k")
NULL_IN(ocl_launch, kernel, "k.cl", NULL)
NULL_IN(ocl_argument_scalar, kernel, NULL, data, 0, 4)
NULL_IN(ocl_argument_shared, kernel, NULL, 0, 4)
NULL_IN(ocl_argument_ptr, kernel, NULL, data, 0, 4, true, true)
NULL_IN(ocl_output_ptr, kernel, NULL, 0, 4)
NULL_IN(ocl_executeNode, kernel, NULL, 1, NULL, NULL)
NULL_IN(ocl_executeNode, global, prepare(), 1, NULL, NULL)
NULL_IN(ocl_wait, kernel, NULL)
NULL_IN(ocl_getOutput, kernel, NULL, NULL, NULL, 4)
NULL_IN(ocl_getOutput, device, prepare(), NULL, NULL, 4)
NULL_IN(ocl_clearContext, kernel, NULL)
