/* A framework that keeps what is freed, until an allocation fails. */
#include "client.h"

static void *stand_in(const char *symbol) {
    void *found = dlsym(dlopen(getenv("STAND_IN_CACHING"), RTLD_NOW), symbol);
    REQUIRE(found);
    return found;
}

static Tensor from(const char *function, size_t bytes) {
    CUdeviceptr address = ((CUdeviceptr (*)(size_t))stand_in(function))(bytes);
    REQUIRE(address);
    Tensor made = tensor_at(address, bytes);
    fill(made, gpu->stream);
    return made;
}

static void check_and_drop(Tensor it) {
    VERIFY(it, gpu->stream);
    ((void (*)(CUdeviceptr))stand_in("release"))(it.address);
    free(it.expected);
}

/* As concatenation does, with at most 14 MiB live. */
static void grow(void) {
    Tensor last = from("allocate", PIECE);
    for (int i = 1; i <= 24; i++) {
        Tensor next = from("allocate", PIECE + i * MIB / 8);
        check_and_drop(last);
        last = next;
    }
    check_and_drop(last);
}

CASE(cache, growing, "special") { grow(); }

CASE(cache, growing_in_a_private_pool, "special") {
    ((void (*)(void))stand_in("use_private_pool"))();
    grow();
}

CASE(cache, bypassed, "special") {
    grow();
    for (int i = 0; i < 12; i++) VERIFY(from("allocate_uncached", PIECE), gpu->stream);
}

CASE(cache, of_a_job_that_pages, "special") {
    Tensor tensors[14];
    for (int step = 0; step < 4; step++) {
        for (int i = 0; i < 14; i++) tensors[i] = from("allocate", PIECE);
        for (int i = 0; i < 14; i++) check_and_drop(tensors[i]);
    }
    REQUIRE(*(int *)stand_in("emptyings") <= 2);
}
