/* Every launch call, kind of handle and way of passing arguments. */
#include "client.h"

#define PARAMETERS(it) (void *[]){&it->target, &it->first, &it->second, &it->count}

static void extended(Operands *it, CUstream stream) {
    CUlaunchConfig config = {.grid = {16, 1, 1}, .block = {256, 1, 1}, .hStream = stream};
    CHECK(cuLaunchKernelEx(&config, kernel("mix"), PARAMETERS(it), NULL));
}

static void cooperative(Operands *it, CUstream stream) {
    CHECK(cuLaunchCooperativeKernel(kernel("mix"), GRID, stream, PARAMETERS(it)));
}

static void in_one_buffer(Operands *it, CUstream stream) {
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_SIZE, &(size_t){sizeof *it}, CU_LAUNCH_PARAM_BUFFER_POINTER, it, NULL};
    CHECK(cuLaunchKernel(kernel("mix"), GRID, stream, NULL, extra));
}

static void in_a_struct(Operands *it, CUstream stream) {
    struct { uint32_t tag, padding; Operands operands; } packed = {1, 0, *it};
    LAUNCH(kernel("mix_packed"), stream, &packed);
}

static CUfunction chosen;

static void by_chosen_handle(Operands *it, CUstream stream) {
    CHECK(cuLaunchKernel(chosen, GRID, stream, PARAMETERS(it), NULL));
}

CASE(launch, extended, "pages") { oversubscribe(extended, gpu->stream); }
CASE(launch, cooperative, "pages") { oversubscribe(cooperative, gpu->stream); }
CASE(launch, argument_buffer, "pages") { oversubscribe(in_one_buffer, gpu->stream); }
CASE(launch, struct_argument, "pages") { oversubscribe(in_a_struct, gpu->stream); }

CASE(launch, library_kernel, "pages") {
    CUlibrary library;
    CUkernel handle;
    CHECK(cuLibraryLoadData(&library, kernels_ptx, NULL, NULL, 0, NULL, NULL, 0));
    CHECK(cuLibraryGetKernel(&handle, library, "mix"));
    chosen = (CUfunction)handle;
    oversubscribe(by_chosen_handle, gpu->stream);
    CHECK(cuKernelGetFunction(&chosen, handle));
    oversubscribe(by_chosen_handle, gpu->stream);
    CHECK(cuLibraryUnload(library));
}

/* A new function may get the handle of an unloaded one that had other parameters. */
CASE(launch, reused_function_handle, "pages") {
    CUmodule module;
    CUfunction function;
    Tensor target = filled(PIECE);
    crowd_out(gpu->stream);
    CHECK(cuModuleLoadData(&module, ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry pause_for() { ret; }\n"));
    CHECK(cuModuleGetFunction(&function, module, "pause_for"));
    for (int i = 0; i < 8; i++) CHECK(cuLaunchKernel(function, GRID, gpu->stream, NULL, NULL));
    CHECK(cuStreamSynchronize(gpu->stream));
    CHECK(cuModuleUnload(module));
    CHECK(cuModuleLoadData(&module, kernels_ptx));
    CHECK(cuModuleGetFunction(&function, module, IS_SPARSE ? "fill_sparse" : "fill"));
    LAUNCH(function, gpu->stream, &target.address, &target.count, &(uint32_t){5});
    expect_fill(target, 5);
    FINISH(target);
    CHECK(cuModuleUnload(module));
}

/* Nothing reports the parts, and none of them starts on a page. */
CASE(launch, interior_pointers, "pages") {
    Tensor whole = filled(20 * MIB), parts[6];
    for (int i = 0; i < 6; i++) parts[i] = slice(whole, 260 + i * (3 * MIB + 4), 3 * MIB);
    crowd_out(gpu->stream);
    train(parts, 6, 1, launch_mix, gpu->stream);
    crowd_out(gpu->stream);
    FINISH(whole);
}

CASE(launch, pointer_past_the_end, "pages") {
    Tensor tensors[] = {filled(PIECE), filled(PIECE), filled(PIECE + 512)};
    for (int i = 0; i < 3; i++) {
        crowd_out(gpu->stream);
        CUdeviceptr end = tensors[i].address + 4 * tensors[i].count;
        LAUNCH(kernel("fill_before"), gpu->stream, &end, &tensors[i].count, &i);
        expect_fill(tensors[i], i);
    }
    for (int i = 0; i < 3; i++) FINISH(tensors[i]);
}

CASE(launch, pointer_before_the_start, "pages") {
    Tensor tensors[] = {filled(PIECE), filled(PIECE), filled(1000), filled(PIECE - 512), filled(PIECE)};
    for (int i = 0; i < 5; i++) {
        crowd_out(gpu->stream);
        LAUNCH(kernel("fill_after"), gpu->stream, &(CUdeviceptr){tensors[i].address - 4}, &tensors[i].count, &i);
        expect_fill(tensors[i], i);
    }
    for (int i = 0; i < 5; i++) FINISH(tensors[i]);
}

CASE(launch, larger_than_the_budget, "pages") {
    Tensor large = filled(BUDGET + 8 * MIB), small = filled(PIECE);
    mix(large, large, large, gpu->stream);
    crowd_out(gpu->stream);
    mix(small, slice(large, BUDGET, PIECE), small, gpu->stream);
    FINISH(small);
    FINISH(large);
}

CASE(launch, operands_larger_than_the_budget, "pages") {
    Tensor tensors[] = {tensor(14 * MIB), tensor(14 * MIB), tensor(14 * MIB), tensor(14 * MIB)};
    train(tensors, 4, 1, launch_mix, gpu->stream);
    for (int i = 0; i < 4; i++) release(tensors[i]);
}

CASE(launch, refused_launch_changes_nothing, "pages") {
    Tensor target = filled(PIECE);
    crowd_out(gpu->stream);
    void *parameters[] = {&target.address, &target.count, &(uint32_t){0}};
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuLaunchKernel(kernel("fill"), 0, 1, 1, 1, 1, 1, 0, gpu->stream, parameters, NULL));
    REQUIRE(cuLaunchKernel(NULL, GRID, gpu->stream, parameters, NULL) != CUDA_SUCCESS);
    crowd_out(gpu->stream);
    FINISH(target);
}

CASE(launch, costs_nothing_while_the_job_fits, "alone") {
    Tensor tensors[] = {tensor(MIB / 16), tensor(MIB / 16), tensor(MIB / 16), tensor(MIB / 16)};
    train(tensors, 4, 4, launch_mix, gpu->stream);
    chosen = kernel("mix");
    Operands it = operands(tensors[0], tensors[1], tensors[0]);
    uint64_t before = driver_counter("calls");
    for (int i = 0; i < 200; i++) {
        by_chosen_handle(&it, gpu->stream);
        expect_mix(tensors[0], tensors[1], tensors[0]);
    }
    REQUIRE(driver_counter("calls") - before <= 200);
    for (int i = 0; i < 4; i++) FINISH(tensors[i]);
}
