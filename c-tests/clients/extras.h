/* The driver calls that the simulated driver lacks. libraries/extras.c stands in for them. */
#pragma once

#include "driver_api.h"

enum { CU_MEMHOSTALLOC_WRITECOMBINED = 4, CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH = 4, CU_DEV_RESOURCE_TYPE_SM = 1 };
typedef struct CUgreenCtx_st *CUgreenCtx;
typedef struct { uint64_t words[64]; } CUdevResource;
typedef struct { size_t width, height; int format; unsigned channels; } CUDA_ARRAY_DESCRIPTOR;

#define EXTRA __attribute__((weak)) CUresult
CUresult cuCtxPopCurrent_v2(CUcontext *);
EXTRA cuDeviceGetDevResource(CUdevice, CUdevResource *, int);
EXTRA cuDevResourceGenerateDesc(void **, CUdevResource *, unsigned);
EXTRA cuGreenCtxCreate(CUgreenCtx *, void *, CUdevice, unsigned);
EXTRA cuCtxFromGreenCtx(CUcontext *, CUgreenCtx);
EXTRA cuGreenCtxDestroy(CUgreenCtx);
EXTRA cuArrayCreate_v2(void **, const CUDA_ARRAY_DESCRIPTOR *);
EXTRA cuArrayDestroy(void *);
EXTRA cuMemPoolImportPointer(CUdeviceptr *, CUmemoryPool, void *);
EXTRA cuWaitExternalSemaphoresAsync(void *const *, const void *, unsigned, CUstream);

/* What happens with no driver call for ulms to see. These have no twin on a real driver. */
EXTRA store_in_managed_variable(CUdeviceptr variable, const void *bytes, size_t size);
EXTRA launch_from_the_device(CUgraphExec, CUstream);
EXTRA make_updatable(CUgraphNode);
EXTRA update_from_the_device(CUgraphExec, CUgraphNode, const CUDA_KERNEL_NODE_PARAMS *);
EXTRA raise_in_next_create(int signal);
/* The one variable that counts as managed. */
EXTRA make_managed(CUmodule, const char *name);
