/* A short paging job for a driver that is made to fail. It tries each call again, since every step
 * may be repeated, and gives up with a CUDA error if that does not help. Wrong data is never right.
 *
 * It is sized for a budget of 16 MiB, and uses only the end of each allocation, to be quick. */
#include "client.h"

enum { COUNT = 7, POOLED = 5, MAPPED = 6, USED = 64 * 1024, ATTEMPTS = 3 };

static CUresult status;

/* Does nothing once the job has given up. */
#define TRY(call) \
    for (int attempt = 0; status == CUDA_SUCCESS; attempt++) { \
        CUresult result = (call); \
        if (result == CUDA_SUCCESS) break; \
        if (attempt == ATTEMPTS) status = result; \
    }

static CUfunction filler, mixer, follower;
static CUstream streams[2];
static CUdeviceptr addresses[COUNT], table;
static CUmemHandle handle;

static void set_up(void) {
    CUcontext context;
    CUmodule module;
    TRY(cuInit(0))
    TRY(cuDevicePrimaryCtxRetain(&context, 0))
    TRY(cuCtxSetCurrent(context))
    TRY(cuModuleLoadData(&module, kernels_ptx))
    TRY(cuModuleGetFunction(&filler, module, "fill"))
    TRY(cuModuleGetFunction(&mixer, module, "mix"))
    TRY(cuModuleGetFunction(&follower, module, "mix_table"))
    for (int i = 0; i < 2; i++) TRY(cuStreamCreate(&streams[i], CU_STREAM_NON_BLOCKING))
    TRY(cuMemAlloc_v2(&table, sizeof(Operands)))
}

static void allocate(int index) {
    CUmemAllocationProp properties = on_device(0);
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (index < POOLED) TRY(cuMemAlloc_v2(&addresses[index], PIECE))
    if (index == POOLED) TRY(cuMemAllocAsync(&addresses[index], PIECE, streams[0]))
    if (index != MAPPED) return;
    TRY(cuMemAddressReserve(&addresses[index], PIECE, 0, 0, 0))
    TRY(cuMemCreate(&handle, PIECE, &properties, 0))
    TRY(cuMemMap(addresses[index], PIECE, 0, handle, 0))
    TRY(cuMemSetAccess(addresses[index], PIECE, &access, 1))
}

static void mix_in_one_of_three_ways(int way, Operands it, CUstream stream) {
    void *parameters[] = {&it.target, &it.first, &it.second, &it.count};
    CUDA_KERNEL_NODE_PARAMS node = {.func = mixer, .grid = {16, 1, 1}, .block = {256, 1, 1}, .kernelParams = parameters};
    CUgraph graph;
    CUgraphExec executable;
    if (way == 0) {
        TRY(cuLaunchKernel(mixer, GRID, stream, parameters, NULL))
    } else if (way == 1) {
        TRY(cuMemcpyHtoDAsync_v2(table, &it, sizeof it, stream))
        TRY(cuLaunchKernel(follower, GRID, stream, (void *[]){&table, &(uint64_t){1}}, NULL))
    } else {
        TRY(cuGraphCreate(&graph, 0))
        TRY(cuGraphAddKernelNode_v2(&(CUgraphNode){0}, graph, NULL, 0, &node))
        TRY(cuGraphInstantiateWithFlags(&executable, graph, 0))
        TRY(cuGraphLaunch(executable, stream))
        TRY(cuGraphExecDestroy(executable))
    }
}

#define TRY_ANYWAY(call) \
    status = CUDA_SUCCESS; \
    TRY(call)

/* What was never made is refused, which does no harm. */
static void clean_up(void) {
    TRY_ANYWAY(cuCtxSynchronize())
    TRY_ANYWAY(cuMemFree_v2(table))
    for (int i = 0; i < MAPPED; i++) {
        TRY_ANYWAY(cuMemFree_v2(addresses[i]))
    }
    TRY_ANYWAY(cuMemUnmap(addresses[MAPPED], PIECE))
    TRY_ANYWAY(cuMemRelease(handle))
    TRY_ANYWAY(cuMemAddressFree(addresses[MAPPED], PIECE))
}

CASE(fault, short_run, "special bare") {
    static uint32_t models[COUNT][USED / 4], found[USED / 4];
    Tensor tensors[COUNT];
    CUevent event;
    set_up();
    TRY(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING))
    for (int i = 0; i < COUNT; i++) {
        allocate(i);
        tensors[i] = (Tensor){addresses[i] + PIECE - USED, USED / 4, models[i]};
        TRY(cuLaunchKernel(filler, GRID, streams[0], (void *[]){&tensors[i].address, &tensors[i].count, &i}, NULL))
        expect_fill(tensors[i], i);
    }
    for (int i = 0; i < 4; i++) {
        TRY(cuEventRecord(event, streams[i % 2]))
        TRY(cuStreamWaitEvent(streams[(i + 1) % 2], event, 0))
        mix_in_one_of_three_ways(i % 3, operands(tensors[i], tensors[i + 1], tensors[i + 3]), streams[(i + 1) % 2]);
        expect_mix(tensors[i], tensors[i + 1], tensors[i + 3]);
    }
    for (int i = 0; i < COUNT; i++) {
        TRY(cuMemcpyDtoHAsync_v2(found, tensors[i].address, USED, streams[0]))
        if (status == CUDA_SUCCESS) COMPARE(tensors[i], found);
    }
    CUresult outcome = status;
    clean_up();
    CHECK(outcome);
}
