/* Reporting tensors, as a framework does. */
#pragma once
#include "client.h"

static void (*created)(void *, size_t), (*dropped)(void *);

static inline void *stand_in(const char *symbol) {
    /* As Python loads PyTorch: in a scope that RTLD_DEFAULT and RTLD_NEXT do not search. */
    REQUIRE(getenv("STAND_IN_C10") && dlopen(getenv("STAND_IN_C10"), RTLD_NOW | RTLD_LOCAL));
    void *allocator = dlopen(getenv("STAND_IN_C10_CUDA"), RTLD_NOW | RTLD_LOCAL);
    REQUIRE(allocator && dlsym(allocator, symbol));
    return dlsym(allocator, symbol);
}

static inline void report_like_pytorch(void) {
    created = stand_in("report_device_block");
    dropped = stand_in("report_device_free");
}

static inline void report_by_hooks(void) {
    created = dlsym(RTLD_DEFAULT, "fromFrameworkMalloc");
    dropped = dlsym(RTLD_DEFAULT, "fromFrameworkFree");
    if (!created) report_like_pytorch();
}

static inline Tensor carve(Tensor segment, size_t offset, size_t bytes) {
    Tensor part = slice(segment, offset, bytes);
    created((void *)part.address, bytes);
    return part;
}

static inline void drop(Tensor part) { dropped((void *)part.address); }
