/* What programs do on machines other than the usual one. */
#include "client.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

/* It starts the driver behind the back of any preload, with a file mapped that is named as WSL's device is. */
CASE(platform, bypass_on_wsl, "special bare") {
    __typeof__(dlsym) *find = dlvsym(RTLD_DEFAULT, "dlsym", "GLIBC_2.2.5");
    __typeof__(cuInit) *start = find(dlopen("libcuda.so.1", RTLD_NOW), "cuInit");
    REQUIRE(!mkdir("dev", 0700));
    REQUIRE(mmap(NULL, 1, PROT_READ, MAP_SHARED, open("dev/dxg", O_RDWR | O_CREAT, 0600), 0) != MAP_FAILED);
    CHECK(start(0));
}

/* A program finds out whether it can export memory by trying. */
CASE(platform, nothing_can_be_exported, "special") {
    CUmemAllocationProp properties = on_device(0);
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemCreate(&(CUmemHandle){0}, PIECE, &properties, 0));
    Tensor it = filled(PIECE);
    REQUIRE(cuIpcGetMemHandle(&(CUipcMemHandle){0}, it.address) != CUDA_SUCCESS);
    crowd_out(gpu->stream);
    FINISH(it);
}

/* Only its launches go by the driver's lookup. */
CASE(platform, launches_by_lookup, "special bare") {
    CHECK(cuGetProcAddress_v2("cuLaunchKernel", (void **)&api.launch, 12000, 0, NULL));
    enter_device(0);
    oversubscribe(launch_mix, gpu->stream);
    leave();
}

/* As PyTorch's expandable segments do for each stream on a card of 140 GiB. */
#define SEGMENT (161280 * MIB)

/* Each reservation gets a piece, so they come to more than the budget. */
static void expand_segments(int devices, int each) {
    Gpu *gpus[8];
    Tensor pieces[8][40];
    for (int device = 0; device < devices; device++) gpus[device] = enter_device(device);
    for (int i = 0; i < each; i++)
        for (int device = 0; device < devices; device++) {
            use_gpu(gpus[device]);
            Tensor *piece = &pieces[device][i];
            *piece = tensor_at(reserve(SEGMENT) + SEGMENT - PIECE, PIECE / 16);
            CHECK(cuMemRelease(map_new(piece->address, PIECE, on_device(device))));
            fill(*piece, gpu->stream);
        }
    for (int device = 0; device < devices; device++) {
        use_gpu(gpus[device]);
        for (Tensor *piece = pieces[device]; piece < pieces[device] + each; piece++) {
            VERIFY(*piece, gpu->stream);
            CHECK(cuMemUnmap(piece->address, PIECE));
            CHECK(cuMemAddressFree(piece->address + PIECE - SEGMENT, SEGMENT));
            free(piece->expected);
        }
        leave();
    }
}

CASE(platform, segments_on_one_gpu, "special bare") { expand_segments(1, 40); }
CASE(platform, segments_on_eight_gpus, "special bare") { expand_segments(8, 11); }

CASE(platform, more_addresses_than_there_are, "special") {
    CUdeviceptr reserved[3];
    for (int i = 0; i < 3; i++) reserved[i] = reserve(MIB << 22);
    for (int i = 0; i < 3; i++) CHECK(cuMemAddressFree(reserved[i], MIB << 22));
    oversubscribe(launch_mix, gpu->stream);
}

/* Prints whether its memory is said to suit a network card, which must be the truth. */
CASE(platform, rdma, "special") {
    unsigned is_capable;
    Tensor it = filled(PIECE);
    CHECK(cuPointerGetAttribute(&is_capable, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, it.address));
    REQUIRE(driver_counter("live_rdma_bytes") == is_capable * PIECE);
    printf("capable %u\n", is_capable);
    crowd_out(gpu->stream);
    FINISH(it);
}

static Tensor from_pool(CUmemPoolProps properties, size_t bytes) {
    CUmemoryPool pool;
    CUdeviceptr address;
    CHECK(cuMemPoolCreate(&pool, &properties));
    CHECK(cuMemPoolSetAccess(pool, &(CUmemAccessDesc){on_device(0).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
    CHECK(cuMemAllocFromPoolAsync(&address, bytes, pool, gpu->stream));
    Tensor it = tensor_at(address, PIECE);
    fill(it, gpu->stream);
    return it;
}

CASE(platform, special_pools, "special") {
    size_t before, after, total;
    CHECK(cuMemGetInfo_v2(&before, &total));
    Tensor on_host = from_pool((CUmemPoolProps){.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0}}, BUDGET / 2);
    CHECK(cuMemGetInfo_v2(&after, &total));
    REQUIRE(after == before);
    enum { FOR_DECOMPRESSION = 2 };
    Tensor on_card = from_pool((CUmemPoolProps){.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = on_device(0).location, .usage = FOR_DECOMPRESSION}, PIECE);
    REQUIRE(driver_counter("cuMemAllocFromPoolAsync") == 2);
    crowd_out(gpu->stream);
    mix(on_card, on_host, on_card, gpu->stream);
    FINISH(on_card);
    FINISH(on_host);
}

/* Opens a handle twice, and has a peer change the tensor. `is_peer_first` says when the peer gets access. */
static void receive(bool is_peer_first) {
    CUipcMemHandle handle;
    CUdeviceptr address, again;
    REQUIRE(read(STDIN_FILENO, &handle, sizeof handle) == sizeof handle);
    Gpu *home = gpu, *peer = enter_device(1);
    if (is_peer_first) CHECK(cuCtxEnablePeerAccess(home->context, 0));
    use_gpu(home);
    CHECK(cuIpcOpenMemHandle_v2(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    CHECK(cuIpcOpenMemHandle_v2(&again, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    REQUIRE(again == address);
    CHECK(cuIpcCloseMemHandle(again));
    use_gpu(peer);
    if (!is_peer_first) CHECK(cuCtxEnablePeerAccess(home->context, 0));
    Tensor it = tensor_at(address, PIECE);
    mix(it, it, it, gpu->stream);
    leave();
    use_gpu(home);
    CHECK(cuIpcCloseMemHandle(address));
    REQUIRE(cuIpcCloseMemHandle(address) != CUDA_SUCCESS);
    free(it.expected);
}

CASE(platform, receiver_with_a_peer, "special") { receive(true); }
CASE(platform, receiver_with_a_later_peer, "special") { receive(false); }

CASE(platform, sent_to_peers, "special") {
    CUipcMemHandle handle;
    Tensor it = filled(PIECE);
    crowd_out(gpu->stream);
    CHECK(cuStreamSynchronize(gpu->stream));
    CHECK(cuIpcGetMemHandle(&handle, it.address));
    for (int i = 0; i < 2; i++) {
        REQUIRE(!exit_status_of(start_case(i ? "platform/receiver_with_a_peer" : "platform/receiver_with_a_later_peer", &handle, sizeof handle)));
        expect_mix(it, it, it);
    }
    FINISH(it);
}

/* Trains with kernels that come through each of the loaders in the driver's private table. */
static void load_privately(CUresult (*get_table)(void ***, const void *)) {
    static const struct { int magic, version; const char *image; void *unused; } wrapper = {0x466243b1, 1, kernels_ptx, NULL};
    void **table;
    CHECK(get_table(&table, "\x6b\xd5\xfb\x6c\x5b\xf4\xe7\x4a\x89\x87\xd9\x39\x12\xfd\x9d\xf9"));
    for (int i = 0; i < 3; i++) {
        CUresult (*load)(const void *, const void *, void *, void *, unsigned) = table[(int[]){1, 6, 8}[i]];
        CUmodule unused = gpu->module;
        CHECK(i < 2 ? load(&gpu->module, &wrapper, NULL, NULL, 0) : load(kernels_ptx, &gpu->module, NULL, NULL, 0));
        CHECK(cuModuleUnload(unused));
        oversubscribe(launch_mix, gpu->stream);
    }
}

CASE(platform, cuda_11_runtime, "special") {
    void *get_table;
    CHECK(cuGetProcAddress("cuGetExportTable", &get_table, 3000, 0));
    load_privately(get_table);
}

CASE(platform, private_table_of_a_later_runtime, "special") {
    void *get_table;
    CHECK(cuGetProcAddress_v2("cuGetExportTable", &get_table, 3000, 0, NULL));
    load_privately(get_table);
}
