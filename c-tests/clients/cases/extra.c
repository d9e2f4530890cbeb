/* The driver's less common corners. On the simulated driver these run with libraries/extras.c. */
#include "client.h"
#include "extras.h"
#include "table_case.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

/* The kernel's first launches find nothing in its table, so it is not suspected of needing one. */
static void look_harmless(CUdeviceptr table) {
    for (int i = 0; i < 4; i++) {
        crowd_out(gpu->stream);
        LAUNCH(kernel("mix_table"), gpu->stream, &table, &(uint64_t){0});
    }
    CHECK(cuStreamSynchronize(gpu->stream));
}

static void finish(void) {
    expect_mix(target, source, target);
    FINISH(target);
    FINISH(source);
}

static void use_table(CUdeviceptr table) {
    crowd_out(gpu->stream);
    LAUNCH(kernel("mix_table"), gpu->stream, &table, &(uint64_t){1});
    finish();
}

/* Memory belongs to the primary context, and outlives a green one. */
CASE(extra, green_context, "extra alone") {
    CUdevResource all;
    CUgreenCtx green;
    CUcontext converted;
    void *description;
    Gpu *primary = gpu;
    CHECK(cuDeviceGetDevResource(0, &all, CU_DEV_RESOURCE_TYPE_SM));
    CHECK(cuDevResourceGenerateDesc(&description, &all, 1));
    CHECK(cuGreenCtxCreate(&green, description, 0, 1));
    CHECK(cuCtxFromGreenCtx(&converted, green));
    enter(converted);
    Tensor it = filled(PIECE);
    crowd_out(gpu->stream);
    leave();
    use_gpu(primary);
    CHECK(cuGreenCtxDestroy(green));
    crowd_out(gpu->stream);
    mix(it, it, it, gpu->stream);
    FINISH(it);
}

CASE(extra, write_combined_table, "extra") {
    void *table;
    CUdeviceptr address;
    CHECK(cuMemHostAlloc(&table, 4096, CU_MEMHOST_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED));
    CHECK(cuMemHostGetDevicePointer_v2(&address, memset(table, 0, 4096), 0));
    begin();
    look_harmless(address);
    memcpy(table, &entry, sizeof entry);
    use_table(address);
    CHECK(cuMemFreeHost(table));
}

CASE(extra, table_in_imported_memory, "extra special") {
    CUdeviceptr table;
    CHECK(cuMemPoolImportPointer(&table, NULL, NULL));
    begin();
    look_harmless(table);
    CHECK(cuMemcpyHtoDAsync_v2(table, &entry, sizeof entry, gpu->stream));
    use_table(table);
    CHECK(cuMemFree_v2(table));
}

CASE(extra, table_written_before_a_semaphore, "extra special") {
    struct { Operands entry; uint32_t semaphore; } *table = memset(pinned(4096), 0, 4096);
    begin();
    look_harmless((CUdeviceptr)table);
    CHECK(cuWaitExternalSemaphoresAsync((void *[]){&table->semaphore}, NULL, 1, gpu->stream));
    LAUNCH(kernel("mix_table"), gpu->stream, &table, &(uint64_t){1});
    table->entry = entry;
    __atomic_store_n(&table->semaphore, 1, __ATOMIC_RELEASE);
    finish();
    CHECK(cuMemFreeHost(table));
}

CASE(extra, managed_variable, "extra special") {
    CUdeviceptr variable;
    CHECK(make_managed(gpu->module, "device_operands"));
    CHECK(cuModuleGetGlobal_v2(&variable, NULL, gpu->module, "device_operands"));
    begin();
    for (int i = 0; i < 4; i++) {
        crowd_out(gpu->stream);
        CHECK(cuLaunchKernel(kernel("mix_variable"), GRID, gpu->stream, NULL, NULL));
    }
    CHECK(cuStreamSynchronize(gpu->stream));
    CHECK(store_in_managed_variable(variable, &entry, sizeof entry));
    CHECK(cuLaunchKernel(kernel("mix_variable"), GRID, gpu->stream, NULL, NULL));
    finish();
}

CASE(extra, graph_launched_by_a_kernel, "extra special") {
    CUgraph graph;
    CUgraphExec executable;
    begin();
    CHECK(cuStreamBeginCapture_v2(gpu->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    LAUNCH(kernel("mix"), gpu->stream, &entry.target, &entry.first, &entry.second, &entry.count);
    CHECK(cuStreamEndCapture(gpu->stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH));
    crowd_out(gpu->stream);
    CHECK(launch_from_the_device(executable, gpu->stream));
    finish();
    CHECK(cuGraphExecDestroy(executable));
    CHECK(cuGraphDestroy(graph));
}

CASE(extra, graph_node_updated_by_a_kernel, "extra special") {
    CUgraph graph;
    CUgraphNode node;
    CUgraphExec executable;
    Operands nothing = {0};
    CUDA_KERNEL_NODE_PARAMS mixing = {.func = kernel("mix"), .grid = {16, 1, 1}, .block = {256, 1, 1}};
    begin();
    CHECK(cuGraphCreate(&graph, 0));
    mixing.kernelParams = (void *[]){&nothing.target, &nothing.first, &nothing.second, &nothing.count};
    CHECK(cuGraphAddKernelNode_v2(&node, graph, NULL, 0, &mixing));
    CHECK(make_updatable(node));
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    mixing.kernelParams = (void *[]){&entry.target, &entry.first, &entry.second, &entry.count};
    CHECK(update_from_the_device(executable, node, &mixing));
    crowd_out(gpu->stream);
    CHECK(cuGraphLaunch(executable, gpu->stream));
    finish();
    CHECK(cuGraphExecDestroy(executable));
    CHECK(cuGraphDestroy(graph));
}

/* On a device of 64 MiB. */
CASE(extra, array_in_memory_just_freed, "extra special") {
    void *array;
    release(tensor(BUDGET));
    CHECK(cuArrayCreate_v2(&array, &(CUDA_ARRAY_DESCRIPTOR){12 << 10, 1 << 10, CU_AD_FORMAT_UNSIGNED_INT32, 1}));
    CHECK(cuArrayDestroy(array));
}

/* A stale word in a launch points at a variable that has gone with its module. */
CASE(extra, variable_of_an_unloaded_module, "extra") {
    CUmodule module;
    CUdeviceptr variable;
    CHECK(cuModuleLoadData(&module, kernels_ptx));
    CHECK(cuModuleGetGlobal_v2(&variable, NULL, module, "device_operands"));
    CHECK(cuModuleUnload(module));
    look_harmless(variable);
}

/* Only the texture tells that the queued kernel reads the memory. */
CASE(extra, texture_freed_in_order, "extra") {
    CUtexObject texture;
    CUdeviceptr address;
    CHECK(cuMemAllocAsync(&address, PIECE, gpu->stream));
    fill(source = tensor_at(address, PIECE), gpu->stream);
    target = filled(PIECE);
    CUDA_RESOURCE_DESC resource = {CU_RESOURCE_TYPE_LINEAR, address, CU_AD_FORMAT_UNSIGNED_INT32, 1, PIECE, {0}};
    CHECK(cuTexObjectCreate(&texture, &resource, &(CUDA_TEXTURE_DESC){.flags = CU_TRSF_READ_AS_INTEGER}, NULL));
    for (int i = 0; i < 4; i++) {
        crowd_out(gpu->stream);
        pause_stream(gpu->stream, i < 3 ? 0 : 300);
        LAUNCH(kernel("mix_texture"), gpu->stream, &target.address, &texture, &target.address, &target.count);
        expect_mix(target, source, target);
    }
    CHECK(cuMemFreeAsync(address, gpu->stream));
    crowd_out(gpu->side);
    FINISH(target);
    CHECK(cuTexObjectDestroy(texture));
    free(source.expected);
}

static void *fill_and_free(void *shared) {
    CUdeviceptr address;
    use_gpu(shared);
    CHECK(cuMemAllocAsync(&address, PIECE, CU_STREAM_PER_THREAD));
    pause_stream(CU_STREAM_PER_THREAD, 200);
    LAUNCH(kernel("fill"), CU_STREAM_PER_THREAD, &address, &(uint64_t){PIECE / 4}, &(uint32_t){1});
    CHECK(cuMemFreeAsync(address, CU_STREAM_PER_THREAD));
    return NULL;
}

static void *allocate_and_fill(void *shared) {
    CUdeviceptr address;
    use_gpu(shared);
    CHECK(cuMemAllocAsync(&address, PIECE, CU_STREAM_PER_THREAD));
    fill(target = tensor_at(address, PIECE), CU_STREAM_PER_THREAD);
    return NULL;
}

/* glibc gives the second thread the first one's `pthread_t`, but its default stream is another.
 * Without ulms, driver 580 does not finish this case within `run-on-gpu`'s 20 s. */
CASE(extra, threads_one_after_another, "extra") {
    pthread_t thread;
    REQUIRE(!pthread_create(&thread, NULL, fill_and_free, gpu) && !pthread_join(thread, NULL));
    REQUIRE(!pthread_create(&thread, NULL, allocate_and_fill, gpu) && !pthread_join(thread, NULL));
    CHECK(cuCtxSynchronize());
    FINISH(target);
}

CASE(extra, memory_freed_in_order_goes_back, "extra special") {
    CUdeviceptr address;
    CHECK(cuMemAllocAsync(&address, BUDGET / 2, gpu->stream));
    pause_stream(gpu->stream, 300);
    CHECK(cuMemFreeAsync(address, gpu->stream));
    for (int i = 0; i < 1000 && driver_counter("live_device_bytes") >= BUDGET / 2; i++) usleep(10000);
    REQUIRE(driver_counter("live_device_bytes") < BUDGET / 2);
}

CASE(extra, export_with_no_descriptor_to_spare, "extra special") {
    CUipcMemHandle handle;
    struct rlimit limit;
    Tensor it = filled(PIECE);
    CHECK(cuCtxSynchronize());
    int spare = dup(STDERR_FILENO);
    REQUIRE(!close(spare) && !getrlimit(RLIMIT_NOFILE, &limit));
    REQUIRE(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){spare + 1, limit.rlim_max}));
    CHECK(cuIpcGetMemHandle(&handle, it.address));
    clock_t began = clock();
    usleep(1000000);
    REQUIRE(clock() - began < CLOCKS_PER_SEC / 20);
    REQUIRE(!setrlimit(RLIMIT_NOFILE, &limit));
    FINISH(it);
}

static void oversubscribe_from_the_start(void) {
    release(tensor(2 * BUDGET));
    oversubscribe(launch_mix, gpu->stream);
}

/* As a Python extension whose global objects use the GPU. No other thread can use the loader. */
CASE(extra, paging_in_a_constructor, "extra special") {
    char address[32];
    sprintf(address, "%p", oversubscribe_from_the_start);
    setenv("CONSTRUCTOR_CALLS", address, 1);
    REQUIRE(dlopen(getenv("STAND_IN_CONSTRUCTOR"), RTLD_NOW));
}

/* The driver has copied the image, so the library that held it may go. */
CASE(extra, image_from_a_closed_library, "extra special") {
    void *library = dlopen(getenv("STAND_IN_IMAGE"), RTLD_NOW);
    CHECK(cuModuleUnload(gpu->module));
    char *image = dlsym(library, "image"), *page = image - (uintptr_t)image % 4096;
    CHECK(cuModuleLoadData(&gpu->module, image));
    REQUIRE(!dlclose(library));
    REQUIRE(mmap(page, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == page);
    oversubscribe(launch_mix, gpu->stream);
}

CASE(extra, nobody_reads_standard_error, "extra special") {
    int ends[2];
    signal(SIGPIPE, SIG_DFL);
    REQUIRE(!pipe(ends) && !close(ends[0]) && dup2(ends[1], STDERR_FILENO) >= 0);
    crowd_out(gpu->stream);
}

static void exit_at_once(__attribute__((unused)) int signal) { exit(42); }

CASE(extra, exit_from_a_signal_handler, "extra special") {
    release(tensor(PIECE));
    signal(SIGINT, exit_at_once);
    CHECK(raise_in_next_create(SIGINT));
    tensor(BUDGET);
}
