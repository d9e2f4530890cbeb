/* Contexts, streams and kernels for the cases. */
#include "client.h"

__asm__(".pushsection .rodata\n.globl kernels_ptx\nkernels_ptx: .incbin \"kernels.ptx\"\n.byte 0\n.popsection");

struct Api api = {cuMemAlloc_v2, cuMemFree_v2, cuLaunchKernel, cuMemcpyDtoHAsync_v2, cuStreamSynchronize};
_Thread_local Gpu *gpu;

#define BALLAST (sizeof gpu->ballast / sizeof *gpu->ballast)

void use_gpu(Gpu *other) {
    gpu = other;
    CHECK(cuCtxSetCurrent(gpu->context));
}

Gpu *enter(CUcontext context) {
    Gpu *entered = calloc(1, sizeof *entered);
    entered->context = context;
    use_gpu(entered);
    /* Under a known library's name, the same kernels are taken to keep their pointers plain. */
    const char *library = getenv("STAND_IN_KNOWN_LIBRARY");
    CHECK(cuModuleLoadData(&gpu->module, library ? dlsym(dlopen(library, RTLD_NOW), "image") : kernels_ptx));
    CHECK(cuStreamCreate(&gpu->stream, CU_STREAM_NON_BLOCKING));
    CHECK(cuStreamCreate(&gpu->side, CU_STREAM_NON_BLOCKING));
    return gpu;
}

Gpu *enter_device(CUdevice device) {
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    return enter(context);
}

void leave(void) {
    CHECK(cuCtxSynchronize());
    for (size_t i = 0; i < BALLAST && gpu->ballast[i]; i++) {
        Tensor ballast = tensor_at(gpu->ballast[i], PIECE);
        expect_fill(ballast, ~i);
        FINISH(ballast);
    }
    CHECK(cuStreamDestroy_v2(gpu->stream));
    CHECK(cuStreamDestroy_v2(gpu->side));
    CHECK(cuModuleUnload(gpu->module));
    free(gpu);
    gpu = NULL;
}

void need_two_devices(void) {
    int count, peers = 0;
    CHECK(cuDeviceGetCount(&count));
    if (count > 1) CHECK(cuDeviceCanAccessPeer(&peers, 0, 1));
    if (!peers) exit(EXIT_SKIPPED);
}

uint64_t driver_counter(const char *name) {
    uint64_t (*counter)(const char *) = dlsym(RTLD_DEFAULT, "simulated_cuda_counter");
    return counter ? counter(name) : 0;
}

CUfunction kernel(const char *name) {
    CUfunction function;
    char variant[64];
    snprintf(variant, sizeof variant, "%s%s", name, IS_SPARSE && !strncmp(name, "fill", 4) ? "_sparse" : "");
    CHECK(cuModuleGetFunction(&function, gpu->module, variant));
    return function;
}

void pause_stream(CUstream stream, uint64_t milliseconds) {
    uint64_t nanoseconds = milliseconds * 1000000;
    CHECK(api.launch(kernel("pause_for"), 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&nanoseconds}, NULL));
}

void order(CUstream earlier, CUstream later) {
    CUevent event;
    CHECK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    CHECK(cuEventRecord(event, earlier));
    CHECK(cuStreamWaitEvent(later, event, 0));
    CHECK(cuEventDestroy_v2(event));
}

void crowd_out(CUstream stream) {
    if (!gpu->ballast[0]) {
        for (size_t i = 0; i < BALLAST; i++) {
            CHECK(api.allocate(&gpu->ballast[i], PIECE));
            LAUNCH(kernel("fill"), stream, &gpu->ballast[i], &(uint64_t){PIECE / 4}, &(uint32_t){~i});
        }
        CHECK(api.synchronize(stream));
    }
    /* Each launch needs most of the budget, so no policy can keep much else. */
    for (size_t first = 0; first < BALLAST; first += 4) {
        struct { uint64_t count, range[64][2]; } ranges = {.count = BUDGET / PIECE - 1};
        for (size_t i = 0; i < ranges.count; i++) {
            ranges.range[i][0] = gpu->ballast[(first + i) % BALLAST];
            ranges.range[i][1] = PIECE;
        }
        LAUNCH(kernel("touch"), stream, &ranges);
    }
}

static void *page_on_the_side(void *shared) {
    use_gpu(shared);
    for (int i = 0; i < 5; i++) crowd_out(gpu->side);
    return NULL;
}

pthread_t start_paging_on_the_side(void) {
    pthread_t thread;
    REQUIRE(!pthread_create(&thread, NULL, page_on_the_side, gpu));
    return thread;
}

void *pinned(size_t bytes) {
    void *memory;
    CHECK(cuMemHostAlloc(&memory, bytes, CU_MEMHOST_DEVICEMAP));
    return memory;
}

CUmemAllocationProp on_device(CUdevice device) {
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
}

CUdeviceptr reserve(size_t bytes) {
    CUdeviceptr address;
    CHECK(cuMemAddressReserve(&address, bytes, 0, 0, 0));
    return address;
}

void allow(CUdeviceptr address, size_t bytes, CUdevice device) {
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CHECK(cuMemSetAccess(address, bytes, &access, 1));
}

CUmemHandle map_new(CUdeviceptr address, size_t bytes, CUmemAllocationProp properties) {
    CUmemHandle handle;
    CHECK(cuMemCreate(&handle, bytes, &properties, 0));
    CHECK(cuMemMap(address, bytes, 0, handle, 0));
    allow(address, bytes, properties.location.id);
    return handle;
}

void unmap_and_release(CUdeviceptr address, size_t bytes, CUmemHandle handle) {
    CHECK(cuMemUnmap(address, bytes));
    CHECK(cuMemRelease(handle));
}
