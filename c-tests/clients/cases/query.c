/* What the program is told about its memory. */
#include "client.h"

static void is_device_memory(Tensor it) {
    CUdeviceptr inside = it.address + 4 * it.count - 4, pointer = 0, start = 0;
    CUcontext context = NULL;
    size_t size = 0;
    unsigned type = 0, managed = 1;
    int ordinal = -1;
    void *host = &host;
    CHECK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, inside));
    CHECK(cuPointerGetAttribute(&pointer, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, inside));
    CHECK(cuPointerGetAttribute(&context, CU_POINTER_ATTRIBUTE_CONTEXT, inside));
    REQUIRE(type == CU_MEMORYTYPE_DEVICE && pointer == inside && context == gpu->context);
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuPointerGetAttribute(&host, CU_POINTER_ATTRIBUTE_HOST_POINTER, inside));

    int attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_HOST_POINTER};
    type = 0;
    CHECK(cuPointerGetAttributes(6, attributes, (void *[]){&type, &managed, &ordinal, &start, &size, &host}, inside));
    REQUIRE(type == CU_MEMORYTYPE_DEVICE && !(managed & 0xff) && ordinal == 0 && !host);
    REQUIRE(start == it.address && size == 4 * it.count);

    start = size = 0;
    CHECK(cuMemGetAddressRange_v2(&start, NULL, inside));
    CHECK(cuMemGetAddressRange_v2(NULL, &size, inside));
    REQUIRE(start == it.address && size == 4 * it.count);
}

CASE(query, device_memory_wherever_it_is, "pages") {
    Tensor untouched = tensor(PIECE), small = filled(1024), large = filled(BUDGET + PIECE);
    for (int round = 0; round < 2; round++) {
        is_device_memory(untouched);
        is_device_memory(small);
        is_device_memory(large);
        crowd_out(gpu->stream);
    }
    release(untouched);
    FINISH(small);
    FINISH(large);
}

CASE(query, other_pointers, "") {
    unsigned type;
    void *host = pinned(4096);
    Tensor gone = filled(PIECE);
    CHECK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)host));
    REQUIRE(type == CU_MEMORYTYPE_HOST);
    CHECK(cuMemFreeHost(host));
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)&type));
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemFree_v2((CUdeviceptr)&type));
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemFree_v2(gone.address + 512));
    FINISH(gone);
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemFree_v2(gone.address));
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, gone.address));
    CHECK(cuPointerGetAttributes(1, &(int){CU_POINTER_ATTRIBUTE_MEMORY_TYPE}, (void *[]){&type}, gone.address));
    REQUIRE(type == 0);
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemAlloc_v2(NULL, PIECE));
}

static size_t free_memory(void) {
    size_t free, total, device_total;
    CHECK(cuMemGetInfo_v2(&free, &total));
    CHECK(cuDeviceTotalMem_v2(&device_total, 0));
    REQUIRE(free <= total && total <= device_total);
    return free;
}

/* A program that takes all that is said to be free must not page. */
CASE(query, free_memory_is_within_the_budget, "special") {
    size_t before = free_memory();
    REQUIRE(before > BUDGET / 2 && before <= BUDGET);
    Tensor first = filled(2 * PIECE);
    REQUIRE(free_memory() == before - 2 * PIECE);
    Tensor rest = filled(free_memory());
    /* From here on the figure is one to slice work by. */
    REQUIRE(free_memory() == BUDGET / 4);
    CUdeviceptr beyond;
    CHECK(cuMemAlloc_v2(&beyond, PIECE));
    REQUIRE(free_memory() == BUDGET / 4);
    CHECK(cuMemFree_v2(beyond));
    FINISH(rest);
    FINISH(first);
    REQUIRE(free_memory() == before);
}

/* A server wants a share of the total to be free, and fills what is left of that share with a cache. */
CASE(query, a_cache_for_a_share_of_the_card, "special") {
    size_t free, total;
    CHECK(cuMemGetInfo_v2(&free, &total));
    size_t share = total / 8 * 7;
    REQUIRE(free >= share);
    Tensor weights = filled(2 * PIECE), cache = filled(share - (total - free_memory()));
    REQUIRE(4 * cache.count == BUDGET / 8 * 7 - 2 * PIECE);
    FINISH(cache);
    FINISH(weights);
}

CASE(query, free_memory_can_always_be_allocated, "special") {
    CUdeviceptr blocks[64];
    int count = 0;
    for (size_t free; (free = free_memory()) > 0; count++) {
        REQUIRE(count < 64);
        CHECK(cuMemAlloc_v2(&blocks[count], free));
    }
    EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc_v2(&blocks[count], 2 * PIECE));
    while (count > 0) CHECK(cuMemFree_v2(blocks[--count]));
}

static void begin_capture_with_scratch(void) {
    CUdeviceptr scratch;
    CHECK(cuStreamBeginCapture_v2(gpu->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK(cuMemAllocAsync(&scratch, PIECE, gpu->stream));
    CHECK(cuMemsetD8Async(scratch, 0, PIECE, gpu->stream));
    CHECK(cuMemFreeAsync(scratch, gpu->stream));
}

CASE(query, a_graph_takes_memory_for_as_long_as_it_can_run, "alone") {
    CUgraph graph;
    CUgraphExec executable;
    size_t before = free_memory();
    /* Without a budget, the figure is the card's and may change for other reasons. */
    bool has_no_budget = before > BUDGET;

    begin_capture_with_scratch();
    CHECK(cuStreamEndCapture(gpu->stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cuGraphDestroy(graph));
    REQUIRE(has_no_budget || free_memory() == before - PIECE);
    CHECK(cuGraphExecDestroy(executable));
    REQUIRE(has_no_budget || free_memory() == before);

    begin_capture_with_scratch();
    CHECK(cuStreamEndCapture(gpu->stream, &graph));
    CHECK(cuGraphDestroy(graph));
    REQUIRE(has_no_budget || free_memory() == before);

    begin_capture_with_scratch();
    EXPECT(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, cuStreamSynchronize(gpu->stream));
    EXPECT(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, cuStreamEndCapture(gpu->stream, &graph));
    REQUIRE(has_no_budget || free_memory() == before);
}
