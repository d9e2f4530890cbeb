/* Jobs with no budget of their own, on a card that they fill. */
#include "client.h"

static size_t free_memory(void) {
    size_t free, total;
    CHECK(cuMemGetInfo_v2(&free, &total));
    return free;
}

static struct { Tensor tensors[64]; int count; } all;

static void fill_the_card(void) {
    for (size_t left = free_memory() / PIECE; left > 0; left--) {
        REQUIRE(all.count < 64);
        all.tensors[all.count++] = filled(PIECE);
    }
    CHECK(cuCtxSynchronize());
}

static void use_and_free_all(void) {
    train(all.tensors, all.count, 1, launch_mix, gpu->stream);
    while (all.count > 0) release(all.tensors[--all.count]);
}

CASE(card, full, "special") {
    fill_the_card();
    use_and_free_all();
}

/* The driver takes memory for each module. */
CASE(card, modules_on_a_full_card, "special") {
    CUmodule module;
    fill_the_card();
    for (int i = 0; i < 6; i++) CHECK(cuModuleLoadData(&module, kernels_ptx));
    use_and_free_all();
}

/* And for the stacks of `pause_for`. */
CASE(card, stacks_on_a_full_card, "special") {
    fill_the_card();
    pause_stream(gpu->stream, 0);
    use_and_free_all();
}

CASE(card, stacks_while_paging, "special") {
    fill_the_card();
    crowd_out(gpu->stream);
    pause_stream(gpu->stream, 0);
    use_and_free_all();
}

CASE(card, stacks_larger_than_the_card, "special") {
    fill_the_card();
    void *arguments[] = {&(uint64_t){0}};
    EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cuLaunchKernel(kernel("pause_for"), GRID, gpu->stream, arguments, NULL));
    use_and_free_all();
}

CASE(card, network_buffer_on_a_full_card, "special") {
    CUdeviceptr (*allocate)(size_t) = dlsym(dlopen(getenv("STAND_IN_NCCL"), RTLD_NOW), "allocate_for_the_network");
    fill_the_card();
    CUdeviceptr buffer = allocate(5 * PIECE);
    REQUIRE(buffer);
    use_and_free_all();
    CHECK(cuMemFree_v2(buffer));
}
