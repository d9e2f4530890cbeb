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
