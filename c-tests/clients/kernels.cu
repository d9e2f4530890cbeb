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

// These count in rows of 1024 words, so that no argument happens to be an offset.
#define ROW 1024

// Two-dimensional arrays that are indexed from 1, as translated Fortran has them.
KERNEL mix_one_based(u32 *target, const u32 *first, const u32 *second, u64 rows) {
    mix_operands({target + ROW + 1, first + ROW + 1, second + ROW + 1, rows * ROW});
}

KERNEL mix_before_ends(u32 *target, const u32 *first, const u32 *second, u64 rows) {
    u64 count = rows * ROW;
    mix_operands({target - count, first - count, second - count, count});
}

KERNEL mix_at_offsets(u32 *base, long long target, int first, u64 rows) {
    mix_operands({base + target, base + first, base + target, rows * ROW});
}

KERNEL mix_offset_table(u32 *base, const long long *offsets, u64 rows) {
    mix_operands({base + offsets[0], base + offsets[1], base + offsets[2], rows * ROW});
}

#pragma pack(push, 1)
struct Unaligned {
    char tag[3];
    Operands operands;
};
#pragma pack(pop)

KERNEL mix_unaligned(Unaligned it) { mix_operands(it.operands); }

KERNEL mix_unaligned_table(const Unaligned *it) { mix_operands(it->operands); }

static __device__ u32 *untagged(const u32 *pointer) { return (u32 *)((u64)pointer & 0xfffffffffffc); }

static __device__ void mix_untagged(Operands it) {
    mix_operands({untagged(it.target), untagged(it.first), untagged(it.second), it.count});
}

KERNEL mix_tagged(Operands it) { mix_untagged(it); }

KERNEL mix_tagged_table(const Operands *table) { mix_untagged(*table); }

// A case puts an address in the place of this number, in a copy of the text.
KERNEL mix_compiled_in(u64 rows) {
    u32 *it;
    asm volatile("mov.u64 %0, 111111111111111;" : "=l"(it));
    mix_operands({it, it, it, rows * ROW});
}

KERNEL write_table_if(Operands *table, Operands it, u32 is_time) {
    EACH(i, is_time) *table = it;
}

// Nothing can see through these two, whose pointers have every bit flipped.
KERNEL mix_unseen(u64 target, u64 first, u64 second, u64 count) {
    mix_operands({(u32 *)~target, (u32 *)~first, (u32 *)~second, count});
}

KERNEL fill_unseen(u64 target, u64 count, u32 seed) { EACH(i, count) ((u32 *)~target)[i] = (u32)i * 2654435761u + seed; }
KERNEL fill_unseen_sparse(u64 target, u64 count, u32 seed) { EACH(i, count) ((u32 *)~target)[i] = i % 2 ? 0 : (u32)i * 2654435761u + seed; }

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
