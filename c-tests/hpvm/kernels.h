/* The calls that HPVM's compiler makes for a GPU node, and some small kernels. */
#pragma once
#include "check.h"

#define OPENCL(...) #__VA_ARGS__ "\n"
enum mark { IN = 1, OUT = 2, IN_OUT = 3 };

static const char SMALL_KERNELS[] = OPENCL(
  kernel void add(global int *data, ulong bytes, int amount) { data[get_global_id(0)] += amount; }
  kernel void copy(global int *from, ulong from_bytes, global int *to, ulong to_bytes) {
    to[get_global_id(0)] = from[get_global_id(0)];
  }
  kernel void describe(long value, global long *square, global char *sign) {
    *square = value * value;
    *sign = value < 0 ? '-' : '+';
  }
);

/* A path to a file that holds `source` and goes with the process. It lasts until the next call. */
static inline const char *source_file(const char *source) {
  static __thread char path[32];
  int file = memfd_create("kernel", 0);
  CHECK(write(file, source, strlen(source)) == (ssize_t)strlen(source));
  sprintf(path, "/proc/self/fd/%d", file);
  return path;
}

static inline void *launch(const char *source, const char *name) {
  CHECK(llvm_hpvm_ocl_initContext(hpvm_GPU_TARGET));
  return llvm_hpvm_ocl_launch(source_file(source), name);
}

#define SCALAR(kernel, index, value)                                  \
  do {                                                                \
    __typeof__(value) slot = (value);                                 \
    llvm_hpvm_ocl_argument_scalar(kernel, &slot, index, sizeof slot); \
  } while (0)

/* A pointer's size is also the next argument. */
static inline void *bind(void *kernel, int index, void *host, size_t bytes, enum mark mark) {
  void *device = llvm_hpvm_ocl_argument_ptr(kernel, host, index, bytes, mark & IN, mark & OUT);
  SCALAR(kernel, index + 1, bytes);
  return device;
}

static inline void execute(void *kernel, size_t items) {
  llvm_hpvm_ocl_executeNode(kernel, 1, NULL, &items);
  llvm_hpvm_ocl_wait(kernel);
}

/* Runs `add` on the first `count` numbers of `data`. */
static inline void add_on_device(void *add, int *data, size_t count, enum mark mark, int amount) {
  void *device = bind(add, 0, data, count * sizeof *data, mark);
  SCALAR(add, 2, amount);
  execute(add, count);
  llvm_hpvm_ocl_free(device);
}

/* Runs `describe`, and leaves the buffers of its two fields in `fields`. */
static inline void describe_on_device(void *describe, int64_t value, void *fields[2]) {
  SCALAR(describe, 0, value);
  fields[0] = llvm_hpvm_ocl_output_ptr(describe, 1, 8);
  fields[1] = llvm_hpvm_ocl_output_ptr(describe, 2, 1);
  execute(describe, 1);
}
