/* Another preload library. It wraps a driver function and a libc one, and finds both by RTLD_NEXT. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "../driver_api.h"

static void *next(const char *name, void *own) {
    void *found = dlsym(RTLD_NEXT, name);
    if (!found || found == own) abort();
    return found;
}

static CUresult allocate(CUdeviceptr *address, size_t bytes) {
    __typeof__(allocate) *original = next("cuMemAlloc_v2", allocate);
    return original(address, bytes);
}
__typeof__(allocate) cuMemAlloc_v2 __attribute__((alias("allocate")));

static int flush(FILE *file) {
    __typeof__(flush) *original = next("fflush", flush);
    fputs("the neighbour was called\n", stderr);
    return original(file);
}
__typeof__(flush) fflush __attribute__((alias("flush")));
