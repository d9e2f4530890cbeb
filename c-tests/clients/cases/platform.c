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
