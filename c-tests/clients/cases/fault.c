/* A short paging job for a driver that is made to fail. It tries each call again, since every step
 * may be repeated, and gives up with a CUDA error if that does not help. Wrong data is never right. */
#include "client.h"

enum { COUNT = 7, BYTES = PIECE, USED = 64 * 1024, ATTEMPTS = 3 };

#define TRY(call) \
    for (int attempt = 0; status == CUDA_SUCCESS; attempt++) { \
        CUresult result = (call); \
        if (result == CUDA_SUCCESS) break; \
        if (attempt == ATTEMPTS) status = result; \
    }

/* Sized for a budget of 16 MiB. Only the end of each tensor is used, to keep the many runs quick. */
CASE(fault, short_run, "special bare") {
    CUresult status = CUDA_SUCCESS;
    CUcontext context;
    CUmodule module;
    CUfunction filler, mixer, follower;
    CUstream streams[2];
    CUevent event;
    CUdeviceptr addresses[COUNT] = {0}, table = 0;
    static uint32_t models[COUNT][USED / 4], found[USED / 4];
    Tensor tensors[COUNT];
    TRY(cuInit(0))
    TRY(cuDevicePrimaryCtxRetain(&context, 0))
    TRY(cuCtxSetCurrent(context))
    TRY(cuModuleLoadData(&module, kernels_ptx))
    TRY(cuModuleGetFunction(&filler, module, "fill"))
    TRY(cuModuleGetFunction(&mixer, module, "mix"))
    TRY(cuModuleGetFunction(&follower, module, "mix_table"))
    TRY(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING))
    for (int i = 0; i < 2; i++) TRY(cuStreamCreate(&streams[i], CU_STREAM_NON_BLOCKING))
    TRY(cuMemAlloc_v2(&table, sizeof(Operands)))
    for (int i = 0; i < COUNT; i++) {
        TRY(cuMemAlloc_v2(&addresses[i], BYTES))
        tensors[i] = (Tensor){addresses[i] + BYTES - USED, USED / 4, models[i]};
        TRY(cuLaunchKernel(filler, GRID, streams[0], (void *[]){&tensors[i].address, &tensors[i].count, &i}, NULL))
        expect_fill(tensors[i], i);
    }
    for (int i = 0; i < 4; i++) {
        CUstream stream = streams[(i + 1) % 2];
        Tensor target = tensors[i], first = tensors[i + 1], second = tensors[i + 3];
        Operands it = operands(target, first, second);
        TRY(cuEventRecord(event, streams[i % 2]))
        TRY(cuStreamWaitEvent(stream, event, 0))
        if (i == 2) {
            TRY(cuMemcpyHtoDAsync_v2(table, &it, sizeof it, stream))
            TRY(cuLaunchKernel(follower, GRID, stream, (void *[]){&table, &(uint64_t){1}}, NULL))
        } else {
            TRY(cuLaunchKernel(mixer, GRID, stream, (void *[]){&it.target, &it.first, &it.second, &it.count}, NULL))
        }
        expect_mix(target, first, second);
    }
    for (int i = 0; i < COUNT; i++) {
        TRY(cuMemcpyDtoHAsync_v2(found, tensors[i].address, USED, streams[0]))
        if (status == CUDA_SUCCESS) COMPARE(tensors[i], found);
    }
    CUresult outcome = status;
    for (int i = 0; i <= COUNT; i++) {
        CUdeviceptr address = i < COUNT ? addresses[i] : table;
        status = CUDA_SUCCESS;
        if (address) TRY(cuMemFree_v2(address))
    }
    CHECK(outcome);
}
