/* Stands in front of a driver as WSL's libcuda.so.1 does: each export jumps to the driver's, and
 * cuGetProcAddress gives the driver's own addresses. `build-loader` compiles it.
 *
 * LOADER_REFUSES lists what cuMemCreate then refuses: host-numa, export. With `lookup`,
 * cuGetProcAddress gives addresses that no file exports. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../driver_api.h"

#define EXPORT(name) \
    __attribute__((used)) static void *to_##name; \
    __asm__(".text\n.globl " #name "\n.type " #name ", @function\n" #name ": jmp *to_" #name "(%rip)\n" \
            ".size " #name ", . - " #name "\n");
#include "exports.h"
#undef EXPORT

static bool refuses(const char *feature) {
    const char *list = getenv("LOADER_REFUSES");
    return list && strstr(list, feature);
}

static __typeof__(cuMemCreate) *drivers_create;

static CUresult create(CUmemHandle *handle, size_t bytes, const CUmemAllocationProp *properties, uint64_t flags) {
    if (properties && properties->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA && refuses("host-numa")) return CUDA_ERROR_INVALID_VALUE;
    if (properties && properties->requestedHandleTypes && refuses("export")) return CUDA_ERROR_INVALID_VALUE;
    return drivers_create(handle, bytes, properties, flags);
}

static __typeof__(cuGetProcAddress_v2) *drivers_lookup;
__attribute__((used)) static void *hidden_target;
void hidden_launch(void) __attribute__((visibility("hidden")));
__asm__(".text\nhidden_launch: jmp *hidden_target(%rip)\n");

static CUresult look_up(const char *name, void **found, int version, uint64_t flags, int *status) {
    CUresult result = drivers_lookup(name, found, version, flags, status);
    if (result || !*found) return result;
    if (!strcmp(name, "cuGetProcAddress") && version >= 12000) *found = look_up;
    if (!strcmp(name, "cuLaunchKernel")) hidden_target = *found, *found = hidden_launch;
    return result;
}

__attribute__((constructor)) static void load(void) {
    void *driver = dlopen(DRIVER, RTLD_NOW);
    if (!driver) fprintf(stderr, "loader: %s\n", dlerror()), abort();
#define EXPORT(name) to_##name = dlsym(driver, #name);
#include "exports.h"
    drivers_create = to_cuMemCreate, to_cuMemCreate = create;
    if (refuses("lookup")) drivers_lookup = to_cuGetProcAddress_v2, to_cuGetProcAddress_v2 = look_up;
}
