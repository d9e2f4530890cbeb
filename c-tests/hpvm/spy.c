#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 120
#include "spy.h"

#include <CL/cl.h>
#include <dlfcn.h>
#include <stdlib.h>

_Atomic int spy_counts[SPIED];
void (*spy_hook)(enum spied);
_Atomic int spy_commands;
int spy_doomed, spy_shares_host_memory = -1;
enum spied spy_failed = SPIED;
static _Atomic cl_event failed_event;
static __thread cl_event last_kernel;

void spy_on_runtime(void) {
  Dl_info spy;
  if (!dladdr(spy_on_runtime, &spy)) abort();
  setenv("OPENCL_DYLIB_PATH", spy.dli_fname, 1);
}

static void *counted(const char *name, enum spied counter) {
  spy_counts[counter]++;
  if (spy_hook) spy_hook(counter);
  return dlsym(RTLD_NEXT, name);
}
#define REAL(name, counter) ((__typeof__(&name))counted(#name, counter))
#define UNCOUNTED(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static cl_int enqueued(enum spied kind, cl_int status, cl_event *event) {
  if (status == CL_SUCCESS && ++spy_commands == spy_doomed) {
    spy_failed = kind;
    /* Retained, so that no later event gets its address. */
    if (event) clRetainEvent(failed_event = *event);
  }
  return status;
}
#define ENQUEUE(name, counter, ...) enqueued(counter, REAL(name, counter)(__VA_ARGS__, count, after, event), event)

cl_int clGetEventInfo(cl_event event, cl_event_info what, size_t size, void *value, size_t *written) {
  cl_int status = UNCOUNTED(clGetEventInfo)(event, what, size, value, written);
  if (event == failed_event && what == CL_EVENT_COMMAND_EXECUTION_STATUS && value && *(cl_int *)value == CL_COMPLETE)
    *(cl_int *)value = CL_DEVICE_NOT_AVAILABLE;
  return status;
}

cl_int clWaitForEvents(cl_uint count, const cl_event *events) {
  cl_int status = UNCOUNTED(clWaitForEvents)(count, events);
  for (cl_uint i = 0; i < count; i++)
    if (events[i] == failed_event) return CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST;
  return status;
}

cl_int clGetDeviceInfo(cl_device_id device, cl_device_info what, size_t size, void *value, size_t *written) {
  cl_int status = UNCOUNTED(clGetDeviceInfo)(device, what, size, value, written);
  if (what == CL_DEVICE_HOST_UNIFIED_MEMORY && value && spy_shares_host_memory >= 0)
    *(cl_bool *)value = spy_shares_host_memory;
  return status;
}

cl_int clBuildProgram(cl_program program, cl_uint count, const cl_device_id *devices, const char *options,
                      void (*done)(cl_program, void *), void *user) {
  return REAL(clBuildProgram, BUILDS)(program, count, devices, options, done, user);
}

#define TRANSFER(name, counter, pointer)                                                               \
  cl_int name(cl_command_queue queue, cl_mem buffer, cl_bool block, size_t at, size_t size, pointer host, \
              cl_uint count, const cl_event *after, cl_event *event) {                                 \
    return ENQUEUE(name, counter, queue, buffer, block, at, size, host);                               \
  }
TRANSFER(clEnqueueReadBuffer, READS, void *)
TRANSFER(clEnqueueWriteBuffer, WRITES, const void *)

cl_int clEnqueueCopyBuffer(cl_command_queue queue, cl_mem from, cl_mem to, size_t from_at, size_t to_at, size_t size,
                           cl_uint count, const cl_event *after, cl_event *event) {
  return ENQUEUE(clEnqueueCopyBuffer, COPIES, queue, from, to, from_at, to_at, size);
}

cl_int clEnqueueFillBuffer(cl_command_queue queue, cl_mem buffer, const void *pattern, size_t width, size_t at,
                           size_t size, cl_uint count, const cl_event *after, cl_event *event) {
  return ENQUEUE(clEnqueueFillBuffer, FILLS, queue, buffer, pattern, width, at, size);
}

void *clEnqueueMapBuffer(cl_command_queue queue, cl_mem buffer, cl_bool block, cl_map_flags flags, size_t at,
                         size_t size, cl_uint count, const cl_event *after, cl_event *event, cl_int *status) {
  void *mapped = REAL(clEnqueueMapBuffer, MAPS)(queue, buffer, block, flags, at, size, count, after, event, status);
  enqueued(MAPS, mapped ? CL_SUCCESS : CL_MAP_FAILURE, event);
  return mapped;
}

cl_int clEnqueueUnmapMemObject(cl_command_queue queue, cl_mem buffer, void *mapped, cl_uint count,
                               const cl_event *after, cl_event *event) {
  return ENQUEUE(clEnqueueUnmapMemObject, UNMAPS, queue, buffer, mapped);
}

cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint dims, const size_t *at,
                              const size_t *global, const size_t *local, cl_uint count, const cl_event *after,
                              cl_event *event) {
  if (last_kernel) clReleaseEvent(last_kernel);
  cl_int status =
      REAL(clEnqueueNDRangeKernel, KERNEL_RUNS)(queue, kernel, dims, at, global, local, count, after, &last_kernel);
  if (event) clRetainEvent(*event = last_kernel);
  return enqueued(KERNEL_RUNS, status, event);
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
