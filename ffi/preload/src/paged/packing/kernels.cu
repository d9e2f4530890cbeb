// Packs a page into a staging buffer, and unpacks it again. core/src/packing/format.rs states the
// format. One warp handles one block. The file is also valid C, which is how the tests run it.
//
// After a change: c-tests/clients/regenerate-ptx.py ffi/preload/src/paged/packing/kernels.cu

typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE static __device__ __forceinline__
#define ALL_LANES 0xffffffffu
#define LANE (threadIdx.x % 32)

enum {
    WARPS = 4,
    ROWS = 16,               // A row is one 16-byte unit for each lane.
    BLOCK_UNITS = 32 * ROWS,
    BLOCK_BYTES = 16 * BLOCK_UNITS,
    SAMPLED_ROWS = 4,
    ESCAPE = 14,             // The rank of every exponent that the header does not list.
    LENGTH_BITS = 12,
    LENGTHS_AT = 5 * 32,
    STREAMS_AT = LENGTHS_AT + 32 * LENGTH_BITS,
    HASHES = 4,
};
enum { FLOAT32, BFLOAT16, FLOAT16, BYTE };
enum { UNDECIDED, GO, STOP };

// In host memory.
typedef struct {
    u32 withdrawn, entered, done, packed_bytes;
    u64 fingerprint[HASHES];
} Mailbox;

// The last sixteenth of a staging buffer. Each kernel leaves the counters at zero.
typedef struct {
    u32 arrived, verdict, departed, units;
    u64 fingerprint[HASHES];
    uint4 key[1];
} Tail;

typedef struct {
    uint4 packed[BLOCK_UNITS + 1];
    u32 table[256];
} Scratch;

typedef struct {
    u32 kind, flags_zeros, has_sign, heads, low_bit, run_bits;
} Header;

INLINE u32 width_of(u32 kind) { return kind == FLOAT32 ? 32 : kind == BYTE ? 8 : 16; }
INLINE u32 exponent_bits_of(u32 kind) { return kind == FLOAT16 ? 5 : kind == BYTE ? 0 : 8; }
INLINE u32 mantissa_bits_of(u32 kind) { return width_of(kind) - 1 - exponent_bits_of(kind); }
INLINE u32 elements_in_unit(u32 kind) { return 128 / width_of(kind); }
INLINE u32 ones(u32 count) { return (1u << count) - 1; }

INLINE u32 element_of(uint4 unit, u32 index, u32 kind) {
    u32 bit = index * width_of(kind);
    u32 word = bit < 32 ? unit.x : bit < 64 ? unit.y : bit < 96 ? unit.z : unit.w;
    return kind == FLOAT32 ? word : word >> bit % 32 & ones(width_of(kind) % 32);
}

INLINE u32 exponent_of(u32 element, u32 kind) {
    return element >> mantissa_bits_of(kind) & ones(exponent_bits_of(kind));
}

INLINE u32 warp_sum(u32 value) {
    for (u32 step = 16; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

INLINE u32 warp_or(u32 value) {
    for (u32 step = 16; step; step /= 2) value |= __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

INLINE u32 sum_of_lower_lanes(u32 value) {
    u32 sum = value;
    for (u32 step = 1; step < 32; step *= 2) {
        u32 lower = __shfl_up_sync(ALL_LANES, sum, step);
        if (LANE >= step) sum += lower;
    }
    return sum - value;
}

// The host may withdraw a kernel that has not started. Each side writes its flag and then reads the
// other's, so they cannot both miss. The first thread block decides for all.
INLINE int enter(Tail *tail, volatile Mailbox *mailbox) {
    volatile u32 *verdict = &tail->verdict;
    int go = 0;
    if (threadIdx.x == 0) {
        if (atomicAdd(&tail->arrived, 1) == 0) {
            mailbox->entered = 1;
            __threadfence_system();
            *verdict = mailbox->withdrawn ? STOP : GO;
        }
        while (*verdict == UNDECIDED) __nanosleep(100);
        go = *verdict == GO;
    }
    return __syncthreads_or(go);
}

// The last thread block reports.
INLINE void leave(Tail *tail, volatile Mailbox *mailbox, u32 directory_bytes) {
    __syncthreads();
    if (threadIdx.x != 0) return;
    __threadfence();
    if (atomicAdd(&tail->departed, 1) != gridDim.x - 1) return;
    __threadfence();
    volatile Tail *totals = tail;
    u64 fingerprint[HASHES];
    for (u32 hash = 0; hash < HASHES; hash++) fingerprint[hash] = totals->fingerprint[hash];
    u32 units = totals->units, verdict = totals->verdict;
    for (u32 hash = 0; hash < HASHES; hash++) {
        mailbox->fingerprint[hash] = fingerprint[hash];
        totals->fingerprint[hash] = 0;
    }
    mailbox->packed_bytes = directory_bytes + 16 * units;
    mailbox->done = verdict == GO;
    totals->arrived = totals->verdict = totals->departed = totals->units = 0;
}

INLINE u64 nh(uint4 data, uint4 key) {
    return (u64)(data.x + key.x) * (data.y + key.y) + (u64)(data.z + key.z) * (data.w + key.w);
}

// UMAC's NH hash under four shifts of the key: of the block, and then of the blocks' hashes.
INLINE void add_to_fingerprint(const uint4 *block, u32 number, Tail *tail) {
    const uint4 *key = tail->key + LANE;
    u64 sums[HASHES] = {0};
#pragma unroll 8
    for (u32 row = 0; row < ROWS; row++) {
        uint4 unit = __ldg(block + 32 * row);
        for (u32 hash = 0; hash < HASHES; hash++)
            sums[hash] += nh(unit, __ldg(key + 32 * (row + hash)));
    }
    for (u32 step = 16; step; step /= 2)
        for (u32 hash = 0; hash < HASHES; hash++)
            sums[hash] += __shfl_xor_sync(ALL_LANES, sums[hash], step);
    if (LANE >= HASHES) return;
    key = tail->key + 32 * (ROWS + HASHES - 1) + 2 * (number + LANE);
    u64 sum = 0;
    for (u32 half = 0; half < 2; half++) {
        u64 a = sums[2 * half], b = sums[2 * half + 1];
        sum += nh(make_uint4((u32)a, (u32)(a >> 32), (u32)b, (u32)(b >> 32)), __ldg(key + half));
    }
    atomicAdd(&tail->fingerprint[LANE], sum);
}

// Narrows the stored bits to those that some element has set.
INLINE void fit_bits(Header *header, u32 used, u32 kind) {
    u32 mantissa = used & ones(mantissa_bits_of(kind));
    header->has_sign = used >> (width_of(kind) - 1);
    header->low_bit = mantissa ? __ffs(mantissa) - 1 : 0;
    header->run_bits = 32 - __clz(mantissa >> header->low_bit);
}

// What a sample says of one kind. Each lane stands for the commonest of eight exponents.
typedef struct {
    u32 bits, kind, flags_zeros, exponent, count;
} Estimate;

INLINE void consider(Estimate *best, const uint4 *sample, u32 *counts, u32 kind) {
    u32 bins = 1 << exponent_bits_of(kind), used = 0, coded = 0;
    u32 elements = 32 * SAMPLED_ROWS * elements_in_unit(kind);
    for (u32 bin = 0; bin < bins; bin += 32) counts[bin + LANE] = 0;
    __syncwarp();
#pragma unroll
    for (u32 row = 0; row < SAMPLED_ROWS; row++)
#pragma unroll
        for (u32 index = 0; index < elements_in_unit(kind); index++) {
            u32 element = element_of(sample[row], index, kind);
            used |= element;
            coded += element != 0;
            if (kind != BYTE && element) atomicAdd(&counts[exponent_of(element, kind)], 1);
        }
    __syncwarp();
    coded = warp_sum(coded);
    Header header;
    fit_bits(&header, warp_or(used), kind);
    u32 plain_bits = header.has_sign + header.run_bits;
    Estimate estimate = {0, kind, 0, LANE, 0};
    if (kind != BYTE) {
        u32 all = 0;
        for (u32 bin = 0; bin < bins; bin += 32) {
            u32 count = counts[bin + LANE];
            all += count;
            if (count > estimate.count) estimate.count = count, estimate.exponent = bin + LANE;
        }
        float each = __log2f((float)(coded + 1)) - __log2f((float)(estimate.count + 1));
        u32 escaped_bits = (all - estimate.count) * (exponent_bits_of(kind) + 4);
        estimate.bits = warp_sum((u32)(estimate.count * fmaxf(each, 1.0f)) + escaped_bits);
    }
    u32 unflagged_bits = (elements - coded) * (plain_bits + 2 * exponent_bits_of(kind));
    estimate.flags_zeros = unflagged_bits > elements;
    estimate.bits += coded * plain_bits + (estimate.flags_zeros ? elements : unflagged_bits);
    if (estimate.bits < best->bits) *best = estimate;
    __syncwarp();
}

// A rank's code, with its length in the top byte.
INLINE u32 code_of(u32 rank, u32 heads) {
    u32 length = 31 - __clz(heads), half = 1 << length, short_codes = 2 * half - heads;
    u32 code = rank < heads ? rank : heads - 1;
    if (code >= half) code += short_codes;
    length += code >= short_codes;
    if (rank >= heads - 1) {
        length += rank - heads + 2;
        code |= 1 << (length - 1);
    }
    return code | length << 24;
}

// Ranks the exponents, lists them in the header, and fills the table with each one's code.
INLINE void choose_codes(Header *header, Estimate estimate, Scratch *scratch) {
    u32 order = estimate.count * 32 + LANE, rank = 0;
    for (u32 lane = 0; lane < 32; lane++) rank += __shfl_sync(ALL_LANES, order, lane) > order;
    if (rank < ESCAPE) ((unsigned char *)scratch->packed)[4 + rank] = estimate.exponent;
    if (rank > ESCAPE) rank = ESCAPE;
    u32 least = ~0u;
#pragma unroll
    for (u32 heads = 2; heads <= 12; heads += heads < 8 ? 1 : 2) {
        u32 cost = warp_sum(estimate.count * (code_of(rank, heads) >> 24)) * 16 + heads;
        if (cost < least) least = cost;
    }
    header->heads = least % 16;
    u32 escape = code_of(ESCAPE, header->heads), own = code_of(rank, header->heads);
    for (u32 exponent = LANE; exponent < 256; exponent += 32) {
        u32 code = escape + (exponent << (escape >> 24)) + (exponent_bits_of(header->kind) << 24);
        if (exponent == estimate.exponent && rank < ESCAPE) code = own;
        if (header->kind == BYTE) code = 0;
        if (header->flags_zeros) code = (code & 0xff000000) + (1 << 24) + (code & 0xffffff) * 2 + 1;
        scratch->table[exponent] = code;
    }
    __syncwarp();
}

// Stores only the words that it completes; the bits left over are merged in afterwards.
typedef struct {
    u32 *next, pending, pending_bits;
} Writer;

INLINE void put(Writer *writer, u32 value, u32 bits) {
    u32 word = writer->pending | value << writer->pending_bits;
    u32 carry = __funnelshift_l(value, 0, writer->pending_bits);
    writer->pending = word;
    writer->pending_bits += bits;
    if (writer->pending_bits >= 32) {
        *writer->next++ = word;
        writer->pending = carry;
        writer->pending_bits -= 32;
    }
}

// Returns the block's size in units, which is BLOCK_UNITS if it is better left as it is.
INLINE u32 encode(const uint4 *block, Header header, Scratch *scratch, u32 kind) {
    u32 used = 0, length = 0, coded = 0;
#pragma unroll 4
    for (u32 row = 0; row < ROWS; row++) {
        uint4 unit = __ldg(block + 32 * row);
        used |= unit.x | unit.y | unit.z | unit.w;
#pragma unroll
        for (u32 index = 0; index < elements_in_unit(kind); index++) {
            u32 element = element_of(unit, index, kind);
            int is_coded = element || !header.flags_zeros;
            length += is_coded ? scratch->table[exponent_of(element, kind)] >> 24 : 1;
            coded += is_coded;
        }
    }
    used = warp_or(used);
    if (!used) return 0;
    for (u32 width = 16; width >= width_of(kind); width /= 2)
        used = (used | used >> width) & ones(width);
    fit_bits(&header, used, kind);
    u32 plain_bits = header.has_sign + header.run_bits;
    length += coded * plain_bits;
    u32 start = STREAMS_AT + sum_of_lower_lanes(length);
    u32 end = __shfl_sync(ALL_LANES, start + length, 31), units = (end + 127) / 128;
    if (warp_or(length >> LENGTH_BITS) || units >= BLOCK_UNITS) return BLOCK_UNITS;

    u32 *words = (u32 *)scratch->packed;
    if (LANE < LENGTH_BITS) words[LENGTHS_AT / 32 + LANE] = 0;
    if (LANE < 4) words[end / 32 + LANE] = 0;
    words[0] = kind | header.flags_zeros << 2 | header.has_sign << 3 | header.heads << 4 |
               header.low_bit << 8 | header.run_bits << 16;
    __syncwarp();
    Writer writer = {words + start / 32, 0, start % 32};
    u32 run_mask = ones(header.run_bits), sign = 1 << header.run_bits;
    uint4 next = __ldg(block);
#pragma unroll 1
    for (u32 row = 0; row < ROWS; row++) {
        uint4 unit = next;
        next = __ldg(block + 32 * ((row + 1) % ROWS));
        u32 codes[16];
#pragma unroll
        for (u32 index = 0; index < elements_in_unit(kind); index++)
            codes[index] = scratch->table[exponent_of(element_of(unit, index, kind), kind)];
#pragma unroll
        for (u32 index = 0; index < elements_in_unit(kind); index++) {
            u32 element = element_of(unit, index, kind);
            int is_coded = element || !header.flags_zeros;
            u32 code = is_coded ? codes[index] & 0xffffff : 0, code_bits = codes[index] >> 24;
            u32 plain = element >> header.low_bit & run_mask;
            if (element >> (width_of(kind) - 1)) plain |= sign;
            if (kind == FLOAT32) {
                put(&writer, code, is_coded ? code_bits : 1);
                put(&writer, plain, is_coded ? plain_bits : 0);
            } else {
                put(&writer, code | plain << code_bits, is_coded ? code_bits + plain_bits : 1);
            }
        }
    }
    __syncwarp();
    atomicOr(writer.next, writer.pending);
    u32 at = LENGTHS_AT + LENGTH_BITS * LANE;
    atomicOr(words + at / 32, length << at % 32);
    atomicOr(words + at / 32 + 1, __funnelshift_l(length, 0, at % 32));
    __syncwarp();
    return units;
}

INLINE u32 pack_block(const uint4 *block, Scratch *scratch) {
    uint4 sample[SAMPLED_ROWS];
#pragma unroll
    for (u32 row = 0; row < SAMPLED_ROWS; row++)
        sample[row] = __ldg(block + 32 * row * ((ROWS - 1) / (SAMPLED_ROWS - 1)));
    Estimate best = {~0u, 0, 0, 0, 0};
    consider(&best, sample, scratch->table, FLOAT32);
    consider(&best, sample, scratch->table, BFLOAT16);
    consider(&best, sample, scratch->table, FLOAT16);
    consider(&best, sample, scratch->table, BYTE);
    Header header = {best.kind, best.flags_zeros, 0, 0, 0, 0};
    choose_codes(&header, best, scratch);
    switch (best.kind) {
    case FLOAT32: return encode(block, header, scratch, FLOAT32);
    case BFLOAT16: return encode(block, header, scratch, BFLOAT16);
    case FLOAT16: return encode(block, header, scratch, FLOAT16);
    default: return encode(block, header, scratch, BYTE);
    }
}

INLINE u32 peek(const u32 *words, u32 at) {
    return __funnelshift_r(words[at / 32], words[at / 32 + 1], at);
}

INLINE void decode(uint4 *block, const u32 *words, u32 kind) {
    u32 first = words[0];
    Header header = {kind, first >> 2 & 1, first >> 3 & 1, first >> 4 & 15, first >> 8 & 31,
                     first >> 16};
    u32 plain_bits = header.has_sign + header.run_bits, run_mask = ones(header.run_bits);
    u32 head_bits = 31 - __clz(header.heads), short_codes = (2 << head_bits) - header.heads;
    u32 length = peek(words, LENGTHS_AT + LENGTH_BITS * LANE) & ones(LENGTH_BITS);
    u32 at = STREAMS_AT + sum_of_lower_lanes(length);
#pragma unroll 1
    for (u32 row = 0; row < ROWS; row++) {
        u32 unit[4] = {0};
#pragma unroll
        for (u32 index = 0; index < elements_in_unit(kind); index++) {
            u32 bits = peek(words, at), taken = header.flags_zeros, exponent = 0;
            int is_coded = bits & 1 || !header.flags_zeros;
            if (kind != BYTE) {
                u32 rank = bits >> taken & ones(head_bits);
                taken += head_bits;
                if (rank >= short_codes) rank += (bits >> taken++ & 1) * ((1 << head_bits) - short_codes);
                if (rank == header.heads - 1) {
                    u32 tail = __ffs(bits >> taken);
                    rank += tail - 1;
                    taken += tail;
                }
                exponent = ((const unsigned char *)words)[4 + rank % 16];
                if (rank == ESCAPE) {
                    exponent = bits >> taken & ones(exponent_bits_of(kind));
                    taken += exponent_bits_of(kind);
                }
            }
            if (!is_coded) taken = 1;
            u32 plain = kind == FLOAT32 ? peek(words, at + taken) : bits >> taken;
            u32 element = (plain & run_mask) << header.low_bit | exponent << mantissa_bits_of(kind) |
                          (plain >> header.run_bits & header.has_sign) << (width_of(kind) - 1);
            at += is_coded ? taken + plain_bits : 1;
            u32 bit = index * width_of(kind);
            unit[bit / 32] |= (is_coded ? element : 0) << bit % 32;
        }
        block[32 * row] = make_uint4(unit[0], unit[1], unit[2], unit[3]);
    }
}

// The grid has one thread block for every WARPS blocks of the page.
#define BLOCKS (gridDim.x * WARPS)
#define BLOCK_NUMBER (blockIdx.x * WARPS + threadIdx.x / 32)
#define CAPACITY_UNITS (BLOCKS * BLOCK_UNITS / 16 * 15)
#define HOLDS_DATA(sectors) ((sectors) >> BLOCK_NUMBER / (BLOCKS / 64) & 1)

#ifdef __cplusplus
#define KERNEL extern "C" __global__
#endif

// A page that would overflow the buffer is only measured and fingerprinted.
KERNEL void ulms_pack(const uint4 *page, uint4 *staging, u64 sectors, Mailbox *mailbox) {
    __shared__ Scratch scratches[WARPS];
    Scratch *scratch = &scratches[threadIdx.x / 32];
    Tail *tail = (Tail *)(staging + CAPACITY_UNITS);
    if (enter(tail, mailbox)) {
        const uint4 *block = page + BLOCK_NUMBER * BLOCK_UNITS + LANE;
        u32 units = 0, offset = 0;
        if (HOLDS_DATA(sectors)) {
            add_to_fingerprint(block, BLOCK_NUMBER, tail);
            units = pack_block(block, scratch);
        }
        if (LANE == 0) {
            offset = BLOCKS / 4 + atomicAdd(&tail->units, units);
            ((u32 *)staging)[BLOCK_NUMBER] = offset << 10 | units;
        }
        offset = __shfl_sync(ALL_LANES, offset, 0);
        if (offset + units <= CAPACITY_UNITS)
#pragma unroll 4
            for (u32 unit = LANE; unit < units; unit += 32)
                staging[offset + unit] =
                    units == BLOCK_UNITS ? __ldg(block + unit - LANE) : scratch->packed[unit];
    }
    leave(tail, mailbox, 4 * BLOCKS);
}

KERNEL void ulms_unpack(uint4 *page, uint4 *staging, u64 sectors, Mailbox *mailbox) {
    __shared__ uint4 copies[WARPS][BLOCK_UNITS + 1];
    uint4 *copy = copies[threadIdx.x / 32];
    Tail *tail = (Tail *)(staging + CAPACITY_UNITS);
    // The staging buffer is ours whatever the host decides, so reading it need not wait.
    u32 entry = __ldg((const u32 *)staging + BLOCK_NUMBER), units = entry % 1024;
    if (HOLDS_DATA(sectors))
#pragma unroll 8
        for (u32 unit = LANE; unit < units; unit += 32) copy[unit] = __ldg(staging + entry / 1024 + unit);
    if (enter(tail, mailbox) && HOLDS_DATA(sectors)) {
        uint4 *block = page + BLOCK_NUMBER * BLOCK_UNITS + LANE;
        const u32 *words = (const u32 *)copy;
        if (units == 0 || units == BLOCK_UNITS)
            for (u32 row = 0; row < ROWS; row++)
                block[32 * row] = units ? copy[32 * row + LANE] : make_uint4(0, 0, 0, 0);
        else if (words[0] % 4 == FLOAT32) decode(block, words, FLOAT32);
        else if (words[0] % 4 == BFLOAT16) decode(block, words, BFLOAT16);
        else if (words[0] % 4 == FLOAT16) decode(block, words, FLOAT16);
        else decode(block, words, BYTE);
    }
    leave(tail, mailbox, 0);
}
