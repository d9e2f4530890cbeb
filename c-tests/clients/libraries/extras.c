/* Preloaded after ulms, it adds the calls of extras.h to the simulated driver, as cuda.h describes
 * them. It keeps one thing of each kind. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../extras.h"

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))
#define UNUSED __attribute__((unused))

/* A green context is a context of its own here, which ulms must not take for an owner of memory. */
static CUcontext green;

CUresult cuDeviceGetDevResource(UNUSED CUdevice device, UNUSED CUdevResource *resource, UNUSED int type) { return 0; }
CUresult cuDevResourceGenerateDesc(UNUSED void **output, UNUSED CUdevResource *resources, UNUSED unsigned count) { return 0; }

CUresult cuGreenCtxCreate(CUgreenCtx *output, UNUSED void *resources, CUdevice device, UNUSED unsigned flags) {
    CUcontext other;
    CUresult status = NEXT(cuCtxCreate_v2)(&green, 0, device) ?: NEXT(cuCtxPopCurrent_v2)(&other);
    *output = (CUgreenCtx)green;
    return status ?: NEXT(cuDevicePrimaryCtxRetain)(&other, device);
}

CUresult cuCtxFromGreenCtx(CUcontext *output, CUgreenCtx context) { return *output = (CUcontext)context, 0; }

CUresult cuGreenCtxDestroy(CUgreenCtx context) {
    green = NULL;
    return NEXT(cuCtxDestroy_v2)((CUcontext)context) ?: NEXT(cuDevicePrimaryCtxRelease_v2)(0);
}

CUresult cuStreamGetGreenCtx(UNUSED CUstream stream, CUgreenCtx *output) {
    CUcontext current;
    CUresult status = NEXT(cuCtxGetCurrent)(&current);
    *output = current == green ? (CUgreenCtx)green : NULL;
    return status;
}

CUresult cuArrayCreate_v2(void **output, const CUDA_ARRAY_DESCRIPTOR *shape) {
    return NEXT(cuMemAlloc_v2)((CUdeviceptr *)output, shape->width * shape->height * 4);
}

CUresult cuArrayDestroy(void *array) { return NEXT(cuMemFree_v2)((CUdeviceptr)array); }

CUresult cuMemPoolImportPointer(CUdeviceptr *output, UNUSED CUmemoryPool pool, UNUSED void *data) {
    return NEXT(cuMemAlloc_v2)(output, 4096);
}

/* A semaphore is a word of pinned memory, signalled by a 1. */
CUresult cuWaitExternalSemaphoresAsync(void *const *semaphores, UNUSED const void *values, UNUSED unsigned count, CUstream stream) {
    return NEXT(cuStreamWaitValue32_v2)(stream, (CUdeviceptr)*semaphores, 1, CU_STREAM_WAIT_VALUE_EQ);
}

/* Write-combined memory has one address for the host and another for the device. */
static void *for_host, *for_device;

CUresult cuMemHostAlloc(void **output, size_t bytes, unsigned flags) {
    if (!(flags & CU_MEMHOSTALLOC_WRITECOMBINED)) return NEXT(cuMemHostAlloc)(output, bytes, flags);
    int file = memfd_create("write-combined", 0);
    if (ftruncate(file, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    *output = for_host = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for_device = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return NEXT(cuMemHostRegister_v2)(for_device, bytes, CU_MEMHOST_DEVICEMAP);
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *output, void *host, unsigned flags) {
    return NEXT(cuMemHostGetDevicePointer_v2)(output, host == for_host ? for_device : host, flags);
}

CUresult cuMemFreeHost(void *host) {
    return host == for_host ? NEXT(cuMemHostUnregister)(for_device) : NEXT(cuMemFreeHost)(host);
}

static CUdeviceptr managed;

CUresult make_managed(CUmodule module, const char *name) { return NEXT(cuModuleGetGlobal_v2)(&managed, NULL, module, name); }

CUresult cuPointerGetAttribute(void *output, int attribute, CUdeviceptr address) {
    if (attribute == CU_POINTER_ATTRIBUTE_IS_MANAGED && address == managed) return *(unsigned *)output = 1, 0;
    return NEXT(cuPointerGetAttribute)(output, attribute, address);
}

CUresult store_in_managed_variable(CUdeviceptr variable, const void *bytes, size_t size) {
    return NEXT(cuMemcpyHtoD_v2)(variable, bytes, size) ?: NEXT(cuCtxSynchronize)();
}

static uint64_t graph_flags;

CUresult cuGraphInstantiateWithFlags(CUgraphExec *output, CUgraph graph, uint64_t flags) {
    graph_flags = flags;
    return NEXT(cuGraphInstantiateWithFlags)(output, graph, 0);
}

CUresult cuGraphExecGetFlags(UNUSED CUgraphExec executable, uint64_t *output) { return *output = graph_flags, 0; }

CUresult launch_from_the_device(CUgraphExec executable, CUstream stream) { return NEXT(cuGraphLaunch)(executable, stream); }

static CUgraphNode updatable;

CUresult make_updatable(CUgraphNode node) { return updatable = node, 0; }

CUresult cuGraphKernelNodeGetAttribute(CUgraphNode node, int attribute, int *output) {
    enum { DEVICE_UPDATABLE_KERNEL_NODE = 13 };
    return *output = attribute == DEVICE_UPDATABLE_KERNEL_NODE && node == updatable, 0;
}

CUresult update_from_the_device(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *to) {
    return NEXT(cuGraphExecKernelNodeSetParams_v2)(executable, node, to);
}

static int to_raise;

CUresult raise_in_next_create(int signal) { return to_raise = signal, 0; }

CUresult cuMemCreate(CUmemHandle *output, size_t bytes, const CUmemAllocationProp *properties, uint64_t flags) {
    if (to_raise) raise(to_raise);
    return NEXT(cuMemCreate)(output, bytes, properties, flags);
}
