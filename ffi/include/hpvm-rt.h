/* The HPVM runtime, from ulms. Generated from ffi/src/exports.rs.
   No call returns a failure: it prints "ERROR: ..." and exits with status 1. */
#ifndef ULMS_HPVM_RT_H
#define ULMS_HPVM_RT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The targets whose values are the same in every release of HPVM. */
enum hpvm_Target { hpvm_NO_TARGET, hpvm_CPU_TARGET, hpvm_GPU_TARGET };

enum hpvm_TimerID {
  hpvm_TimerID_NONE,
  hpvm_TimerID_IO,
  hpvm_TimerID_KERNEL,
  hpvm_TimerID_COPY,
  hpvm_TimerID_DRIVER,
  hpvm_TimerID_COPY_ASYNC,
  hpvm_TimerID_COMPUTE,
  hpvm_TimerID_OVERLAP,
  hpvm_TimerID_INIT_CTX,
  hpvm_TimerID_CLEAR_CTX,
  hpvm_TimerID_COPY_SCALAR,
  hpvm_TimerID_COPY_PTR,
  hpvm_TimerID_MEM_FREE,
  hpvm_TimerID_READ_OUTPUT,
  hpvm_TimerID_SETUP,
  hpvm_TimerID_MEM_TRACK,
  hpvm_TimerID_MEM_UNTRACK,
  hpvm_TimerID_MISC,
  hpvm_TimerID_PTHREAD_CREATE,
  hpvm_TimerID_ARG_PACK,
  hpvm_TimerID_ARG_UNPACK,
  hpvm_TimerID_COMPUTATION,
  hpvm_TimerID_OUTPUT_PACK,
  hpvm_TimerID_OUTPUT_UNPACK,
  hpvm_TimerID_LAST,
};

enum hpvm_TimerState { hpvm_Timer_STOPPED, hpvm_Timer_RUNNING };

/* Nanoseconds of the monotonic clock. */
typedef unsigned long long hpvm_Timestamp;

struct hpvm_Timer {
  enum hpvm_TimerState state;
  hpvm_Timestamp elapsed;
  hpvm_Timestamp init; /* when it was last started */
};

struct hpvm_SubTimer {
  char *label;
  struct hpvm_Timer timer;
  struct hpvm_SubTimer *next;
};

struct hpvm_SubTimerList {
  struct hpvm_SubTimer *current;
  struct hpvm_SubTimer *subtimer_list;
};

/* The start of an interval of Kernel or Copy Async time. */
struct hpvm_async_time_marker_list {
  char *label;
  enum hpvm_TimerID timerID; /* hpvm_TimerID_LAST once the interval has been charged */
  void *marker;              /* null: no device work outlives a call, so no event is needed */
  struct hpvm_async_time_marker_list *next;
};

struct hpvm_TimerSet {
  enum hpvm_TimerID current;
  struct hpvm_async_time_marker_list *async_markers;
  hpvm_Timestamp async_begin;
  hpvm_Timestamp wall_begin;
  struct hpvm_Timer timers[hpvm_TimerID_LAST];
  struct hpvm_SubTimerList *sub_timer_list[hpvm_TimerID_LAST];
};

/* Enters one instance of a node with `dims` dimensions, on this thread's depth stack. */
void llvm_hpvm_cpu_dstack_push(unsigned dims, uint64_t limit_x, uint64_t x, uint64_t limit_y, uint64_t y, uint64_t limit_z, uint64_t z);

/* Leaves the innermost instance. */
void llvm_hpvm_cpu_dstack_pop(void);

/* How many instances the node `level` levels out has in dimension `dim`. */
uint64_t llvm_hpvm_cpu_getDimLimit(unsigned level, unsigned dim);

/* Which instance of the node `level` levels out is running, in dimension `dim`. */
uint64_t llvm_hpvm_cpu_getDimInstance(unsigned level, unsigned dim);

/* Starts tracking the object at `host`. Does nothing if it is tracked already. */
void llvm_hpvm_track_mem(void *host, size_t size);

/* Stops tracking an object, and discards its data on the device. */
void llvm_hpvm_untrack_mem(void *host);

/* Brings a tracked object's data back to `host`, and returns `host`. */
void *llvm_hpvm_request_mem(void *host, size_t size);

/* The same, for an input of a CPU leaf. */
void *llvm_hpvm_cpu_argument_ptr(void *host, size_t size);

/* Runs `root(args)` to its end, and returns a handle to wait on. */
void *llvm_hpvm_cpu_launch(void *(*root)(void *), void *args);

/* Ends a plain graph. */
void llvm_hpvm_cpu_wait(void *graph);

/* Opens the OpenCL device and returns its `cl_context`. Every target gets the same device. */
void *llvm_hpvm_ocl_initContext(int target);

/* Returns a handle on the kernel `name` in the OpenCL C source `file`. */
void *llvm_hpvm_ocl_launch(const char *file, const char *name);

/* Copies `size` bytes at `value` into an argument. */
void llvm_hpvm_ocl_argument_scalar(void *kernel, void *value, int index, size_t size);

/* Makes an argument a local array of `size` bytes. */
void llvm_hpvm_ocl_argument_shared(void *kernel, int index, size_t size);

/* Puts a tracked object on the device and makes it an argument. Returns its `cl_mem`.
   Only an input is uploaded. Any object may be written, and is copied back on request. */
void *llvm_hpvm_ocl_argument_ptr(void *kernel, void *host, int index, size_t size, bool is_input, bool is_output);

/* Makes an argument a buffer for one field of the result. The handle owns it. */
void *llvm_hpvm_ocl_output_ptr(void *kernel, int index, size_t size);

/* Runs the kernel over `global` work items. `local` may be null. Returns null. */
void *llvm_hpvm_ocl_executeNode(void *kernel, unsigned dims, const size_t *local, const size_t *global);

/* Returns once the kernel has finished. */
void llvm_hpvm_ocl_wait(void *kernel);

/* Reads `device` into `host` and returns it. With a null `host`, returns a block that the
   handle owns: read it before the kernel next runs, and do not free it. */
void *llvm_hpvm_ocl_getOutput(void *kernel, void *host, void *device, size_t size);

/* Does nothing: an object stays on the device until it is requested or untracked. */
void llvm_hpvm_ocl_free(void *device);

/* Frees a kernel's handle, and prints the time spent in transfers and kernels so far. */
void llvm_hpvm_ocl_clearContext(void *kernel);

/* Makes a streaming graph, calls `setup(args, graph)`, and returns the graph. */
void *llvm_hpvm_streamLaunch(void (*setup)(void *, void *), void *args);

/* Sends one item. `args` holds the streamed ports, packed in port order. */
void llvm_hpvm_streamPush(void *graph, void *args);

/* Waits for the next result, and returns its packed fields in a block from `malloc`. */
void *llvm_hpvm_streamPop(void *graph);

/* Ends the stream, waits for every item, and frees the threads and buffers. */
void llvm_hpvm_streamWait(void *graph);

/* Adds a buffer from the graph's input `port` to a stage. Sizes are at most 8 bytes. */
void *llvm_hpvm_createBindInBuffer(void *graph, uint64_t size, unsigned port);

/* Adds a buffer from a stage to the next field of the graph's result. */
void *llvm_hpvm_createBindOutBuffer(void *graph, uint64_t size);

/* Adds a buffer between two stages. */
void *llvm_hpvm_createEdgeBuffer(void *graph, uint64_t size);

/* Adds a buffer from which a stage reads 0 before each item, and 1 at the end. */
void *llvm_hpvm_createLastInputBuffer(void *graph, uint64_t size);

/* Adds a value to a buffer, waiting for room. */
void llvm_hpvm_bufferPush(void *buffer, uint64_t value);

/* Takes a buffer's oldest value, waiting for one. */
uint64_t llvm_hpvm_bufferPop(void *buffer);

/* Starts `stage(args)` on a thread of the graph. */
void llvm_hpvm_createThread(void *graph, void *(*stage)(void *), void *args);

/* Joins the graph's threads, without telling them to end. */
void llvm_hpvm_freeThreads(void *graph);

/* Ends the stream if it is running, and frees all of it, unpopped results too. */
void llvm_hpvm_freeBuffers(void *graph);

/* Returns a new timer set from `malloc`. */
void *llvm_hpvm_initializeTimerSet(void);

/* Switches the set at `*slot` to the category `id`. */
void llvm_hpvm_switchToTimer(void **slot, enum hpvm_TimerID id);

/* Prints the set at `*slot` under a heading. `name` may be null. */
void llvm_hpvm_printTimerSet(void **slot, char *name);

/* Stops a timer and sets it to zero. */
void hpvm_ResetTimer(struct hpvm_Timer *timer);

/* Starts a timer, unless it is running. */
void hpvm_StartTimer(struct hpvm_Timer *timer);

/* Stops a timer, unless it is stopped. */
void hpvm_StopTimer(struct hpvm_Timer *timer);

/* A stopped timer's total, in seconds. */
double hpvm_GetElapsedTime(struct hpvm_Timer *timer);

/* Sets every timer of a set to zero, and starts its wall clock. */
void hpvm_InitializeTimerSet(struct hpvm_TimerSet *set);

/* Prints every category and subtimer. */
void hpvm_PrintTimerSet(struct hpvm_TimerSet *set);

/* Frees what a set has allocated, but not the set. */
void hpvm_DestroyTimerSet(struct hpvm_TimerSet *set);

/* Charges the time from now on to the category `id`. */
void hpvm_SwitchToTimer(struct hpvm_TimerSet *set, enum hpvm_TimerID id);

/* Adds a subtimer, with a copy of `label`, to the category `id`. */
void hpvm_AddSubTimer(struct hpvm_TimerSet *set, char *label, enum hpvm_TimerID id);

/* Charges the time from now on to `id`, and to its subtimer `label` if it has one. */
void hpvm_SwitchToSubTimer(struct hpvm_TimerSet *set, char *label, enum hpvm_TimerID id);

#ifdef __cplusplus
}
#endif

#endif
