/* Device memory with a model on the host, against which every word is checked. */
#include "client.h"

#include <malloc.h>
#include <stdatomic.h>

/* Reusing freed host memory saves most of the run's page faults. */
__attribute__((constructor)) static void keep_heap(void) {
    mallopt(M_MMAP_THRESHOLD, 32 * MIB);
    mallopt(M_TRIM_THRESHOLD, 1024 * MIB);
}

Tensor tensor_at(CUdeviceptr address, size_t bytes) {
    return (Tensor){address, bytes / 4, malloc(bytes)};
}

Tensor tensor(size_t bytes) {
    CUdeviceptr address;
    CHECK(api.allocate(&address, bytes));
    return tensor_at(address, bytes);
}

Tensor filled(size_t bytes) {
    Tensor made = tensor(bytes);
    fill(made, gpu->stream);
    return made;
}

Tensor slice(Tensor whole, size_t offset, size_t bytes) {
    REQUIRE(offset + bytes <= 4 * whole.count);
    return (Tensor){whole.address + offset, bytes / 4, whole.expected + offset / 4};
}

void release(Tensor tensor) {
    CHECK(api.free(tensor.address));
    free(tensor.expected);
}

Operands operands(Tensor target, Tensor first, Tensor second) {
    return (Operands){target.address, first.address, second.address, target.count};
}

void expect_fill(Tensor target, uint32_t seed) {
    for (uint64_t i = 0; i < target.count; i++) target.expected[i] = (uint32_t)i * 2654435761u + seed;
    for (uint64_t i = IS_SPARSE ? 1 : target.count; i < target.count; i += 2) target.expected[i] = 0;
}

void expect_mix(Tensor target, Tensor first, Tensor second) {
    for (uint64_t i = 0; i < target.count; i++)
        target.expected[i] = (first.expected[i] << 5 | first.expected[i] >> 27) * 3 + second.expected[i];
}

static void fill_with(const char *name, uint64_t pointer, Tensor target, CUstream stream) {
    static atomic_uint fills;
    uint32_t seed = ++fills * 7919;
    LAUNCH(kernel(name), stream, &pointer, &target.count, &seed);
    expect_fill(target, seed);
}

void fill(Tensor target, CUstream stream) { fill_with("fill", target.address, target, stream); }

void fill_unseen(Tensor target, CUstream stream) { fill_with("fill_unseen", ~target.address, target, stream); }

void mix_unseen(Tensor target, Tensor first, Tensor second, CUstream stream) {
    uint64_t flipped[] = {~target.address, ~first.address, ~second.address};
    LAUNCH(kernel("mix_unseen"), stream, &flipped[0], &flipped[1], &flipped[2], &target.count);
    expect_mix(target, first, second);
}

void launch_mix(Operands *it, CUstream stream) {
    LAUNCH(kernel("mix"), stream, &it->target, &it->first, &it->second, &it->count);
}

static void mix_with(Mixer *mixer, Tensor target, Tensor first, Tensor second, CUstream stream) {
    Operands it = operands(target, first, second);
    mixer(&it, stream);
    expect_mix(target, first, second);
}

void mix(Tensor target, Tensor first, Tensor second, CUstream stream) {
    mix_with(launch_mix, target, first, second, stream);
}

void compare(Tensor tensor, const uint32_t *found, const char *file, int line) {
    if (!memcmp(found, tensor.expected, 4 * tensor.count)) return;
    size_t i = 0;
    while (found[i] == tensor.expected[i]) i++;
    char text[128];
    snprintf(text, sizeof text, "word %zu of %#lx is %#x, not %#x", i, tensor.address, found[i], tensor.expected[i]);
    require(false, text, file, line);
}

void verify(Tensor tensor, CUstream stream, const char *file, int line) {
    uint32_t *found = malloc(4 * tensor.count);
    expect_status(CUDA_SUCCESS, api.download(found, tensor.address, 4 * tensor.count, stream), "download", file, line);
    expect_status(CUDA_SUCCESS, api.synchronize(stream), "synchronize", file, line);
    compare(tensor, found, file, line);
    free(found);
}

void train(const Tensor *tensors, int count, int rounds, Mixer *mixer, CUstream stream) {
    for (int i = 0; i < count; i++) fill(tensors[i], stream);
    for (int i = 0; i < rounds * count; i++)
        mix_with(mixer, tensors[i % count], tensors[(i + 1) % count], tensors[(i + count / 2) % count], stream);
    for (int i = 0; i < count; i++) VERIFY(tensors[i], stream);
}

void oversubscribe(Mixer *mixer, CUstream stream) {
    Tensor tensors[12];
    for (int i = 0; i < 12; i++) tensors[i] = tensor(PIECE);
    train(tensors, 12, 1, mixer, stream);
    for (int i = 0; i < 12; i++) release(tensors[i]);
}
