/* Checks of the simulated driver itself. They break rules on purpose, so they refuse a real one. */
#include "client.h"

static void only_simulated(void) { REQUIRE(driver_counter("calls") > 0); }

/* Ends the process, since the context is of no further use. */
static void expect_illegal_access(void) {
    EXPECT(CUDA_ERROR_ILLEGAL_ADDRESS, cuCtxSynchronize());
    EXPECT(CUDA_ERROR_ILLEGAL_ADDRESS, cuMemAlloc_v2(&(CUdeviceptr){0}, MIB));
    exit(0);
}

/* Holds a stream until the returned word is set. */
static volatile uint32_t *hold(CUstream stream) {
    uint32_t *flag = memset(pinned(4), 0, 4);
    CHECK(cuStreamWaitValue32_v2(stream, (CUdeviceptr)flag, 1, CU_STREAM_WAIT_VALUE_EQ));
    return flag;
}

static CUmemHandle handle;

static Tensor mapped(void) {
    only_simulated();
    Tensor it = tensor_at(reserve(2 * PIECE), PIECE);
    handle = map_new(it.address, PIECE, on_device(0));
    return it;
}

static void unmap_under_a_kernel(bool map_again, bool with_access) {
    Tensor it = mapped();
    volatile uint32_t *flag = hold(gpu->stream);
    fill(it, gpu->stream);
    CHECK(cuMemUnmap(it.address, PIECE));
    if (map_again) CHECK(cuMemMap(it.address, PIECE, 0, handle, 0));
    if (with_access) allow(it.address, PIECE, 0);
    *flag = 1;
    expect_illegal_access();
}

CASE(driver, unmapped, "special") { unmap_under_a_kernel(false, false); }
CASE(driver, no_access, "special") { unmap_under_a_kernel(true, false); }
CASE(driver, remapped, "special") { unmap_under_a_kernel(true, true); }

/* As a pager would that copied a page out before it unmapped it. */
CASE(driver, moved_while_mapped, "special") {
    Tensor it = mapped();
    CUmemAllocationProp on_host = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0}};
    CUdeviceptr slot = reserve(PIECE);
    map_new(slot, PIECE, on_host);
    fill(it, gpu->stream);
    CHECK(cuMemcpyDtoDAsync_v2(slot, it.address, PIECE, gpu->stream));
    expect_illegal_access();
}

CASE(driver, not_a_peer, "special") {
    Tensor far = mapped();
    enter_device(1);
    fill(far, gpu->stream);
    expect_illegal_access();
}

/* The two are far apart in time, but nothing orders them; and they use different addresses. */
CASE(driver, written_while_copied, "special") {
    Tensor it = mapped();
    CHECK(cuMemMap(it.address + PIECE, PIECE, 0, handle, 0));
    allow(it.address + PIECE, PIECE, 0);
    CHECK(cuMemcpyDtoHAsync_v2(pinned(PIECE), it.address + PIECE, PIECE, gpu->side));
    pause_stream(gpu->stream, 200);
    fill(it, gpu->stream);
    expect_illegal_access();
}

CASE(driver, read_before_it_arrives, "special") {
    Tensor it = mapped();
    CHECK(cuMemcpyHtoDAsync_v2(it.address, pinned(PIECE), PIECE, gpu->side));
    mix(tensor(PIECE), it, it, gpu->stream);
    expect_illegal_access();
}

CASE(driver, host_reads_device_memory, "special") { printf("%d", *(volatile char *)mapped().address); }

CASE(driver, mapping_rules, "special") {
    unsigned type;
    CUmemAllocationProp properties = on_device(0);
    Tensor it = mapped();
    REQUIRE(cuMemMap(it.address, PIECE, 0, handle, 0) && cuMemMap(it.address + PIECE, PIECE / 2, PIECE / 2, handle, 0));
    REQUIRE(cuMemUnmap(it.address, PIECE / 2) && cuMemUnmap(it.address, 2 * PIECE) && cuMemAddressFree(it.address, 2 * PIECE));
    REQUIRE(cuMemCreate(&(CUmemHandle){0}, MIB, &properties, 0));
    REQUIRE(cuMemExportToShareableHandle(&type, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    CHECK(cuMemRelease(handle));
    REQUIRE(driver_counter("live_device_bytes") == PIECE && cuMemRelease(handle));
    CHECK(cuMemUnmap(it.address, PIECE));
    REQUIRE(driver_counter("live_device_bytes") == 0);
    properties.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    map_new(it.address, PIECE, properties);
    CHECK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, it.address));
    REQUIRE(type == CU_MEMORYTYPE_HOST && driver_counter("live_host_bytes") == PIECE);
}

CASE(driver, kinds_of_function_handle, "special") {
    CUlibrary library;
    CUkernel packed;
    size_t offset, size;
    only_simulated();
    CHECK(cuLibraryLoadData(&library, kernels_ptx, NULL, NULL, 0, NULL, NULL, 0));
    CHECK(cuLibraryGetKernel(&packed, library, "mix_packed"));
    CHECK(cuKernelGetParamInfo(packed, 0, &offset, &size));
    REQUIRE(offset == 0 && size == 40);
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuKernelGetParamInfo(packed, 1, &offset, &size));
    EXPECT(CUDA_ERROR_INVALID_HANDLE, cuFuncGetParamInfo((CUfunction)packed, 0, &offset, &size));
    EXPECT(CUDA_ERROR_INVALID_HANDLE, cuKernelGetParamInfo((CUkernel)kernel("mix"), 0, &offset, &size));
    REQUIRE(cuModuleLoadData(&(CUmodule){0}, ".version 7.0\n.visible .entry unheard_of() { ret; }"));
}

CASE(driver, default_stream_rules, "special") {
    CUstream blocking;
    only_simulated();
    CHECK(cuStreamCreate(&blocking, 0));
    volatile uint32_t *flag = hold(blocking);
    CUstream unaffected[] = {gpu->stream, CU_STREAM_PER_THREAD};
    for (int i = 0; i < 2; i++) {
        pause_stream(unaffected[i], 0);
        CHECK(cuStreamSynchronize(unaffected[i]));
    }
    pause_stream(NULL, 0);
    pause_stream(CU_STREAM_PER_THREAD, 0);
    usleep(10000);
    EXPECT(CUDA_ERROR_NOT_READY, cuStreamQuery(NULL));
    EXPECT(CUDA_ERROR_NOT_READY, cuStreamQuery(CU_STREAM_PER_THREAD));
    *flag = 1;
    CHECK(cuStreamSynchronize(CU_STREAM_PER_THREAD));
}

static void *allocate_in_mode(void *mode) {
    CUdeviceptr address;
    CUcontext context;
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuThreadExchangeStreamCaptureMode(mode));
    return (void *)(intptr_t)cuMemAlloc_v2(&address, MIB);
}

static CUresult allocate_on_another_thread(int mode) {
    pthread_t thread;
    void *status;
    REQUIRE(!pthread_create(&thread, NULL, allocate_in_mode, &mode) && !pthread_join(thread, &status));
    return (intptr_t)status;
}

#define DURING_CAPTURE(mode, call, status, ending) \
    CHECK(cuStreamBeginCapture_v2(blocking, CU_STREAM_CAPTURE_MODE_##mode)); \
    EXPECT(status, call); \
    EXPECT(ending, cuStreamEndCapture(blocking, &graph))

static CUresult fork_and_forget(CUstream from) {
    order(from, gpu->side);
    pause_stream(gpu->side, 0);
    return CUDA_SUCCESS;
}

CASE(driver, capture_rules, "special") {
    enum { FINE = CUDA_SUCCESS, BARRED = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, SPOILED = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED };
    CUstream blocking;
    CUgraph graph;
    CUevent outside;
    CUdeviceptr address = mapped().address;
    CHECK(cuStreamCreate(&blocking, 0));
    CHECK(cuEventCreate(&outside, 0));
    CHECK(cuEventRecord(outside, gpu->stream));
    DURING_CAPTURE(RELAXED, cuStreamQuery(blocking), BARRED, SPOILED);
    DURING_CAPTURE(RELAXED, cuCtxSynchronize(), BARRED, SPOILED);
    DURING_CAPTURE(RELAXED, cuMemsetD8Async(address, 0, 1, NULL), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, SPOILED);
    DURING_CAPTURE(RELAXED, cuStreamWaitEvent(blocking, outside, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION, SPOILED);
    DURING_CAPTURE(RELAXED, fork_and_forget(blocking), FINE, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    DURING_CAPTURE(RELAXED, cuMemAlloc_v2(&address, MIB), FINE, FINE);
    DURING_CAPTURE(THREAD_LOCAL, cuMemAlloc_v2(&address, MIB), BARRED, SPOILED);
    DURING_CAPTURE(THREAD_LOCAL, allocate_on_another_thread(CU_STREAM_CAPTURE_MODE_GLOBAL), FINE, FINE);
    DURING_CAPTURE(GLOBAL, allocate_on_another_thread(CU_STREAM_CAPTURE_MODE_GLOBAL), BARRED, SPOILED);
    DURING_CAPTURE(GLOBAL, allocate_on_another_thread(CU_STREAM_CAPTURE_MODE_RELAXED), FINE, FINE);
}

/* Checks how much a counter has grown since the last check of it. */
#define GREW(name, amount) \
    do { \
        CHECK(cuCtxSynchronize()); \
        uint64_t now = driver_counter("managed_" #name); \
        REQUIRE(now - name == (amount)); \
        name = now; \
    } while (0)

/* For a device of 16 MiB. A page is 2 MiB. */
CASE(driver, managed_memory, "special") {
    enum { SET_READ_MOSTLY = 1, SET_ACCESSED_BY = 5, CPU = -1 };
    uint64_t faults = 0, bytes_in = 0, bytes_out = 0;
    CUdeviceptr address;
    only_simulated();
    CHECK(cuMemAllocManaged(&address, 24 * MIB, CU_MEM_ATTACH_GLOBAL));
    Tensor whole = tensor_at(address, 24 * MIB), oldest = slice(whole, 0, 8 * MIB), small = slice(whole, 0, MIB);
    fill(whole, gpu->stream);
    GREW(faults, 12);
    GREW(bytes_in, 0);
    GREW(bytes_out, 8 * MIB);
    COMPARE(whole, (uint32_t *)address);

    CHECK(cuMemPrefetchAsync(address, 8 * MIB, 0, gpu->stream));
    fill(oldest, gpu->stream);
    GREW(faults, 0);
    GREW(bytes_in, 8 * MIB);
    GREW(bytes_out, 8 * MIB);

    /* An ordinary allocation pushes out the oldest pages, but discarded ones need no copy. */
    CHECK(cuMemDiscardBatchAsync(&(CUdeviceptr){address + 16 * MIB}, &(size_t){4 * MIB}, 1, 0, gpu->stream));
    GREW(bytes_out, 0);
    REQUIRE(((uint32_t *)address)[4 * MIB] != whole.expected[4 * MIB]);
    release(tensor(8 * MIB));
    GREW(bytes_out, 4 * MIB);

    CHECK(cuMemPrefetchAsync(address, 2 * MIB, CPU, gpu->stream));
    GREW(bytes_out, 2 * MIB);
    CHECK(cuMemAdvise(address, 2 * MIB, SET_ACCESSED_BY, 0));
    fill(small, gpu->stream);
    GREW(faults, 0);

    CHECK(cuMemAdvise(address, 2 * MIB, SET_READ_MOSTLY, 0));
    CHECK(cuMemPrefetchAsync(address, 2 * MIB, 0, gpu->stream));
    CHECK(cuMemPrefetchAsync(address, 2 * MIB, CPU, gpu->stream));
    GREW(bytes_in, 2 * MIB);
    GREW(bytes_out, 0);
    VERIFY(oldest, gpu->stream);
    release(whole);
}
