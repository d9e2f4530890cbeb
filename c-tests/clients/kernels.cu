// The kernels of the C clients. `regenerate-ptx` compiles them to kernels.ptx, and the simulated
// driver has a native twin of each. They cover their data whatever the grid.

typedef unsigned u32;
typedef unsigned long long u64;

struct Operands {
    u32 *target;
    const u32 *first, *second;
    u64 count;
};

struct Packed {
    u32 tag;
    Operands operands;
};

struct Ranges {
    u64 count;
    struct {
        const volatile char *start;
        u64 bytes;
    } range[64];
};

#define KERNEL extern "C" __global__ void
#define EACH(i, count) \
    _Pragma("unroll 1") for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)

extern "C" {
__device__ Operands device_operands;
__constant__ Operands constant_operands;
}

static __device__ u32 mixed(u32 first, u32 second) { return (first << 5 | first >> 27) * 3 + second; }

static __device__ void mix_operands(Operands it) {
    EACH(i, it.count) it.target[i] = mixed(it.first[i], it.second[i]);
}

KERNEL fill(u32 *target, u64 count, u32 seed) { EACH(i, count) target[i] = (u32)i * 2654435761u + seed; }

// Its only pointer is one past the end of its data.
KERNEL fill_before(u32 *end, u64 count, u32 seed) { EACH(i, count) (end - count)[i] = (u32)i * 2654435761u + seed; }

// Its only pointer is one before the start of its data, as with Fortran's indexing.
KERNEL fill_after(u32 *before, u64 count, u32 seed) { EACH(i, count) before[i + 1] = (u32)i * 2654435761u + seed; }

// The same three, with zeros at the odd places so that the data can be compressed.
KERNEL fill_sparse(u32 *target, u64 count, u32 seed) { EACH(i, count) target[i] = i % 2 ? 0 : (u32)i * 2654435761u + seed; }
KERNEL fill_before_sparse(u32 *end, u64 count, u32 seed) { EACH(i, count) (end - count)[i] = i % 2 ? 0 : (u32)i * 2654435761u + seed; }
KERNEL fill_after_sparse(u32 *before, u64 count, u32 seed) { EACH(i, count) before[i + 1] = i % 2 ? 0 : (u32)i * 2654435761u + seed; }

KERNEL mix(u32 *target, const u32 *first, const u32 *second, u64 count) { mix_operands({target, first, second, count}); }

KERNEL mix_packed(Packed packed) { mix_operands(packed.operands); }

// The entries must not depend on each other.
KERNEL mix_table(const Operands *table, u64 entries) {
#pragma unroll 1
    for (u64 entry = 0; entry < entries; entry++) mix_operands(table[entry]);
}

KERNEL mix_chain(const Operands *const *link) { mix_operands(**link); }

KERNEL mix_variable() { mix_operands(device_operands); }

KERNEL mix_constant() { mix_operands(constant_operands); }

KERNEL mix_texture(u32 *target, cudaTextureObject_t first, const u32 *second, u64 count) {
    EACH(i, count) target[i] = mixed(tex1Dfetch<u32>(first, (int)i), second[i]);
}

KERNEL write_table(Operands *table, u32 *target, const u32 *first, const u32 *second, u64 count) {
    EACH(i, 1) *table = {target, first, second, count};
}

KERNEL write_variable(u32 *target, const u32 *first, const u32 *second, u64 count) {
    EACH(i, 1) device_operands = {target, first, second, count};
}

// Reads a byte from every 4 KiB of each range.
KERNEL touch(const __grid_constant__ Ranges ranges) {
#pragma unroll 1
    for (u64 index = 0; index < ranges.count; index++)
        EACH(page, (ranges.range[index].bytes + 4095) / 4096) (void)ranges.range[index].start[page * 4096];
}

static __device__ u64 nanoseconds_now() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

KERNEL pause_for(u64 nanoseconds) {
    for (u64 start = nanoseconds_now(); nanoseconds_now() - start < nanoseconds;) {}
}
