/* Each way of finding driver functions. One that ulms missed would go over the budget or crash. */
#include "client.h"

/* `names` are in the order of `struct Api`. */
static void oversubscribe_through(void *(*find)(const char *), const char *const names[5], CUstream stream) {
    struct Api linked = api;
    api = (struct Api){find(names[0]), find(names[1]), find(names[2]), find(names[3]), find(names[4])};
    REQUIRE(api.allocate && api.free && api.launch && api.download && api.synchronize);
    oversubscribe(launch_mix, stream);
    api = linked;
}

static const char *const symbols[] = {"cuMemAlloc_v2", "cuMemFree_v2", "cuLaunchKernel", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"};
static const char *const per_thread_symbols[] = {"cuMemAlloc_v2", "cuMemFree_v2", "cuLaunchKernel_ptsz", "cuMemcpyDtoHAsync_v2_ptsz", "cuStreamSynchronize_ptsz"};
static const char *const plain_names[] = {"cuMemAlloc", "cuMemFree", "cuLaunchKernel", "cuMemcpyDtoHAsync", "cuStreamSynchronize"};

static void *in_driver(const char *symbol) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), symbol); }

static void *anywhere(const char *symbol) { return dlsym(RTLD_DEFAULT, symbol); }

static void *by_first_form(const char *name) {
    __typeof__(cuGetProcAddress) *get = in_driver("cuGetProcAddress");
    void *found;
    CHECK(get(name, &found, 11030, 0));
    return found;
}

/* As the CUDA runtime does: the lookup function is itself looked up, with itself. */
static void *like_the_runtime(const char *name, uint64_t flags) {
    __typeof__(cuGetProcAddress_v2) *get = in_driver("cuGetProcAddress_v2");
    void *found;
    CHECK(get("cuGetProcAddress", &found, 12000, 0, NULL));
    get = found;
    CHECK(get(name, &found, 12000, flags, NULL));
    return found;
}

static void *by_second_form(const char *name) { return like_the_runtime(name, CU_GET_PROC_ADDRESS_LEGACY_STREAM); }

static void *per_thread(const char *name) { return like_the_runtime(name, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM); }

CASE(lookup, linked, "pages") { oversubscribe(launch_mix, NULL); }
CASE(lookup, dlsym_in_the_driver, "pages") { oversubscribe_through(in_driver, symbols, gpu->stream); }
CASE(lookup, dlsym_anywhere, "pages") { oversubscribe_through(anywhere, symbols, gpu->stream); }
CASE(lookup, proc_address, "pages") { oversubscribe_through(by_first_form, plain_names, gpu->stream); }
CASE(lookup, proc_address_v2, "pages") { oversubscribe_through(by_second_form, plain_names, NULL); }
CASE(lookup, per_thread_symbols, "pages") { oversubscribe_through(in_driver, per_thread_symbols, NULL); }
CASE(lookup, per_thread_proc_address, "pages") { oversubscribe_through(per_thread, plain_names, NULL); }

CASE(lookup, answers_before_init, "bare") {
    void *found = &found;
    int status;
    CHECK(cuGetProcAddress_v2("cuNoSuchFunction", &found, 12000, 0, &status));
    REQUIRE(!found && status == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    CHECK(cuGetProcAddress_v2("cuMemAllocAsync", &found, 11000, 0, &status));
    REQUIRE(!found && status == CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
    CHECK(cuGetProcAddress_v2("cuGetProcAddress", &found, 11030, 0, NULL));
    REQUIRE(found != by_second_form("cuGetProcAddress"));
    REQUIRE(per_thread("cuLaunchKernel") != by_second_form("cuLaunchKernel"));
    REQUIRE(per_thread("cuMemAlloc") == by_second_form("cuMemAlloc"));
    REQUIRE(!in_driver("cuNoSuchFunction") && dlerror());
    CUdeviceptr address;
    EXPECT(CUDA_ERROR_NOT_INITIALIZED, cuMemAlloc_v2(&address, PIECE));
    CHECK(cuInit(0));
}
