/* See patient.h. */
#include "patient.h"

CUresult given_up;
Site *site;

static Site sites[2];
static int site_count;

static struct Owned {
    Kind kind;
    uint64_t thing;
    Site *site;
    bool is_back;
} owned[64];
static int owned_count;

void go_to(Site *other) {
    site = other;
    TRY(cuCtxSetCurrent(site->context))
}

Site *open_site(CUdevice device) {
    CUmodule module;
    size_t total;
    REQUIRE(device == site_count++);
    TRY(cuInit(0))
    TRY(cuDevicePrimaryCtxRetain(&sites[device].context, device))
    go_to(&sites[device]);
    TRY(cuModuleLoadData(&module, kernels_ptx))
    TRY(cuModuleGetFunction(&site->fill, module, "fill"))
    TRY(cuModuleGetFunction(&site->mix, module, "mix"))
    TRY(cuModuleGetFunction(&site->mix_table, module, "mix_table"))
    TRY(cuModuleGetFunction(&site->mix_texture, module, "mix_texture"))
    TRY(cuStreamCreate(&site->stream, CU_STREAM_NON_BLOCKING))
    TRY(cuStreamCreate(&site->side, CU_STREAM_NON_BLOCKING))
    TRY(cuMemGetInfo_v2(&site->free_at_first, &total))
    if (given_up) site->free_at_first = 0;
    return site;
}

void own(Kind kind, uint64_t thing) {
    REQUIRE(owned_count < 64);
    if (!given_up) owned[owned_count++] = (struct Owned){kind, thing, site, false};
}

static CUresult undo(const struct Owned *it) {
    switch (it->kind) {
    case ALLOCATION: return cuMemFree_v2(it->thing);
    case POOLED: return cuMemFreeAsync(it->thing, it->site->stream);
    case PINNED: return cuMemFreeHost((void *)it->thing);
    case RESERVATION: return cuMemAddressFree(it->thing, BLOCK);
    case HANDLE: return cuMemRelease(it->thing);
    case MAPPING: return cuMemUnmap(it->thing, BLOCK);
    case IMPORT: return cuIpcCloseMemHandle(it->thing);
    case TEXTURE: return cuTexObjectDestroy(it->thing);
    case CAPTURE: return cuStreamEndCapture(it->site->stream, &(CUgraph){0});
    case GRAPH: return cuGraphDestroy((CUgraph)it->thing);
    case EXECUTABLE: return cuGraphExecDestroy((CUgraphExec)it->thing);
    }
    abort();
}

static void try_undo(struct Owned *it) {
    TRY(undo(it))
    it->is_back = !given_up;
}

void give_back(Kind kind, uint64_t thing) {
    for (struct Owned *it = owned; it < owned + owned_count; it++)
        if (it->kind == kind && it->thing == thing && !it->is_back) try_undo(it);
}

/* It leaves the mappings alone unless all work has finished, since unmapping waits for none. */
static void give_back_all(void) {
    given_up = CUDA_SUCCESS;
    give_back(CAPTURE, 0);
    given_up = CUDA_SUCCESS;
    for (Site *each = sites; each < sites + site_count && each->context; each++) {
        go_to(each);
        TRY(cuCtxSynchronize())
    }
    if (given_up) return;
    for (int i = owned_count - 1; i >= 0; i--) {
        given_up = CUDA_SUCCESS;
        if (owned[i].site != site) go_to(owned[i].site);
        if (!owned[i].is_back) try_undo(&owned[i]);
    }
}

/* Freed memory goes back at a trim, once the pager's own thread has let go of it. */
static void expect_to_reach_zero(uint64_t (*count)(void), const char *what) {
    CUmemoryPool pool;
    CHECK(cuInit(0));
    CHECK(cuDeviceGetDefaultMemPool(&pool, 0));
    for (int waited = 0; count(); waited++) {
        require(waited < 3000, what, __FILE__, __LINE__);
        if (waited) usleep(1000);
        CHECK(cuMemPoolTrimTo(pool, 0));
    }
}

static uint64_t missing_from_free_memory(void) {
    size_t free, total;
    CHECK(cuMemGetInfo_v2(&free, &total));
    return site->free_at_first - free + driver_counter("live_managed_bytes");
}

static uint64_t held_in_the_driver(void) {
    return driver_counter("live_device_bytes") + driver_counter("live_host_bytes") + driver_counter("live_handles") + driver_counter("live_regions");
}

static void expect_no_leak(void) {
    for (site = sites; site < sites + site_count && site->free_at_first; site++) {
        /* Some frees take effect only at the next allocation. */
        CUdeviceptr address;
        CHECK(cuCtxSetCurrent(site->context));
        CHECK(cuCtxSynchronize());
        CHECK(cuMemAlloc_v2(&address, 1));
        CHECK(cuMemFree_v2(address));
        expect_to_reach_zero(missing_from_free_memory, "a leak: there is less free memory than at first");
    }
    for (int i = 0; i < site_count; i++)
        if (sites[i].context) CHECK(cuDevicePrimaryCtxRelease_v2(i));
    expect_to_reach_zero(held_in_the_driver, "a leak: memory has outlived the contexts");
}

void close_sites(void) {
    void (*stop_failing)(void) = dlsym(RTLD_DEFAULT, "simulated_cuda_stop_failing");
    CUresult outcome = given_up;
    give_back_all();
    stop_failing();
    give_back_all();
    if (!getenv("CLIENT_MAY_LEAK")) expect_no_leak();
    puts("closed");
    CHECK(outcome);
}

Tensor end_of(CUdeviceptr block) {
    static uint32_t models[16][USED / 4];
    static int count;
    REQUIRE(count < 16);
    return (Tensor){block + BLOCK - USED, USED / 4, models[count++]};
}

CUdeviceptr block_of(Tensor tensor) { return tensor.address + USED - BLOCK; }

static CUdeviceptr try_allocate(size_t bytes) {
    CUdeviceptr address = 0;
    TRY(cuMemAlloc_v2(&address, bytes))
    own(ALLOCATION, address);
    return address;
}

Tensor try_filled(void) { return try_fill(end_of(try_allocate(BLOCK))); }

Tensor try_fill(Tensor target) {
    static uint32_t seed;
    seed++;
    TRY(cuLaunchKernel(site->fill, GRID, site->stream, (void *[]){&target.address, &target.count, &seed}, NULL))
    expect_fill(target, seed);
    return target;
}

void try_mix(Tensor target, Tensor first, Tensor second) {
    void *parameters[] = {&target.address, &first.address, &second.address, &target.count};
    TRY(cuLaunchKernel(site->mix, GRID, site->stream, parameters, NULL))
    expect_mix(target, first, second);
}

void try_verify(Tensor tensor) {
    static uint32_t found[USED / 4];
    TRY(cuMemcpyDtoHAsync_v2(found, tensor.address, USED, site->stream))
    TRY(cuStreamSynchronize(site->stream))
    if (!given_up) COMPARE(tensor, found);
}

void try_order(CUstream earlier, CUstream later) {
    CUevent event;
    TRY(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING))
    TRY(cuEventRecord(event, earlier))
    TRY(cuStreamWaitEvent(later, event, 0))
}

void try_ballast(void) {
    if (site->has_ballast) return;
    site->ballast = end_of(try_allocate(SMALL_BUDGET));
    site->has_ballast = !given_up;
}

void try_crowd_out(void) {
    try_ballast();
    try_fill(site->ballast);
}

CUdeviceptr try_reserve(void) {
    CUdeviceptr address = 0;
    TRY(cuMemAddressReserve(&address, BLOCK, 0, 0, 0))
    own(RESERVATION, address);
    return address;
}

CUmemHandle try_create(int handle_types) {
    CUmemHandle handle = 0;
    CUmemAllocationProp properties = on_device(site - sites);
    properties.requestedHandleTypes = handle_types;
    TRY(cuMemCreate(&handle, BLOCK, &properties, 0))
    own(HANDLE, handle);
    return handle;
}

void try_map(CUdeviceptr address, CUmemHandle handle) {
    CUmemAccessDesc access = {on_device(site - sites).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    TRY(cuMemMap(address, BLOCK, 0, handle, 0))
    own(MAPPING, address);
    TRY(cuMemSetAccess(address, BLOCK, &access, 1))
}
