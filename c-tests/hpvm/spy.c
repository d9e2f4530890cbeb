#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 120
#include "spy.h"

#include <CL/cl.h>
#include <dlfcn.h>

_Atomic int spy_counts[SPIED];
void (*spy_hook)(enum spied);
static __thread cl_event last_kernel;

static void *counted(const char *name, enum spied counter) {
  spy_counts[counter]++;
  if (spy_hook) spy_hook(counter);
  return dlsym(RTLD_NEXT, name);
}
#define REAL(name, counter) ((__typeof__(&name))counted(#name, counter))

cl_int clBuildProgram(cl_program program, cl_uint count, const cl_device_id *devices, const char *options,
                      void (*done)(cl_program, void *), void *user) {
  return REAL(clBuildProgram, BUILDS)(program, count, devices, options, done, user);
}

#define TRANSFER(name, counter, pointer)                                                               \
  cl_int name(cl_command_queue queue, cl_mem buffer, cl_bool block, size_t at, size_t size, pointer host, \
              cl_uint count, const cl_event *after, cl_event *event) {                                 \
    return REAL(name, counter)(queue, buffer, block, at, size, host, count, after, event);             \
  }
TRANSFER(clEnqueueReadBuffer, READS, void *)
TRANSFER(clEnqueueWriteBuffer, WRITES, const void *)

cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint dims, const size_t *at,
                              const size_t *global, const size_t *local, cl_uint count, const cl_event *after,
                              cl_event *event) {
  if (last_kernel) clReleaseEvent(last_kernel);
  cl_int status =
      REAL(clEnqueueNDRangeKernel, KERNEL_RUNS)(queue, kernel, dims, at, global, local, count, after, &last_kernel);
  if (event) clRetainEvent(*event = last_kernel);
  return status;
}

int spy_kernel_has_finished(void) {
  cl_int state = CL_QUEUED;
  clGetEventInfo(last_kernel, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state, &state, NULL);
  return state == CL_COMPLETE;
}

cl_mem clCreateBuffer(cl_context context, cl_mem_flags flags, size_t size, void *host, cl_int *status) {
  spy_counts[RESTRICTED_BUFFERS] += (flags & (CL_MEM_READ_ONLY | CL_MEM_WRITE_ONLY)) != 0;
  return REAL(clCreateBuffer, BUFFERS)(context, flags, size, host, status);
}

cl_command_queue clCreateCommandQueue(cl_context context, cl_device_id device, cl_command_queue_properties flags,
                                      cl_int *status) {
  return REAL(clCreateCommandQueue, QUEUES)(context, device, flags, status);
}

cl_kernel clCreateKernel(cl_program program, const char *name, cl_int *status) {
  return REAL(clCreateKernel, KERNELS)(program, name, status);
}

cl_int clReleaseKernel(cl_kernel kernel) { return REAL(clReleaseKernel, KERNELS_RELEASED)(kernel); }
