// Packs a page into a staging buffer, and unpacks it again. core/src/packing/format.rs states the
// format. One warp handles one block, which it holds in registers as bit planes, so that each
// instruction of a lane works on 32 elements. The file is also valid C, which is how the tests run it.
//
// After a change: c-tests/clients/regenerate-ptx.py ffi/preload/src/paged/packing/kernels.cu 70

typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE static __device__ __forceinline__
#define ALL 0xffffffffu
#define LANE (threadIdx.x % 32)
#define WARP (threadIdx.x / 32)
// Arrays stay in registers only while every index is a constant.
#define EACH(index, count) _Pragma("unroll") for (u32 index = 0; index < (count); index++)

enum {
    WARPS = 4,
    ROWS = 8,                // A row is one 16-byte unit for each lane.
    BLOCK_UNITS = 32 * ROWS,
    BLOCK_BYTES = 16 * BLOCK_UNITS,
    SPARE_UNITS = 1,         // Room for the headers of a block that does not shrink.
    ELEMENTS = 32 * 32,      // In each half of a block.
    SIGN = 15,
    SHORT_CODE = 16,         // Its two planes follow the half's own.
    PLANES = 18,
    TOP_STEP = 7,            // The highest step above the base that has a short code.
    HASHES = 4,
    PAIRS = WARPS / 2,       // A first-level hash covers two blocks.
    FIRST_KEY_UNITS = 2 * BLOCK_UNITS + 32 * (HASHES - 1),
};
enum { BASE_AT = 16, EXPONENT_BITS_AT = 24, FLAGS_AT = 28, SIGNS_AT = 30 };
enum { NO_FLAGS, OWN_FLAGS, SAME_FLAGS };
enum { UNDECIDED, GO, STOP };

// In host memory. The host reads the results only once the kernel has ended.
typedef struct {
    u32 withdrawn, entered, done, packed_bytes;
    u64 fingerprint[HASHES];
} Mailbox;

// The last sixteenth of a staging buffer. Each kernel leaves the counters at zero.
typedef struct {
    u32 arrived, verdict;
    u64 departed;            // The high half counts thread blocks, and the low half their units.
    u64 fingerprint[HASHES];
    u64 padding[10];         // It makes the key begin a cache line.
    uint4 key[1];
} Tail;

#ifdef __CUDACC__
// With eight thread blocks on each multiprocessor, an H100 runs all of a 16 MiB page at once.
#define KERNEL extern "C" __global__ __launch_bounds__(32 * WARPS, 8)

// Unlike a fence, this leaves the key in the first-level cache.
INLINE u64 add_and_release(u64 *counter, u64 amount) {
    u64 before;
    asm volatile("atom.release.gpu.add.u64 %0, [%1], %2;" : "=l"(before) : "l"(counter), "l"(amount) : "memory");
    return before;
}

// Written in C, this takes two instructions when the mask is a constant.
INLINE u32 blend(u32 mask, u32 where_set, u32 elsewhere) {
    u32 bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(bits) : "r"(mask), "r"(where_set), "r"(elsewhere));
    return bits;
}
#endif

INLINE u32 ones(u32 count) { return (1u << count) - 1; }

INLINE void split_unit(u32 *words, uint4 unit) {
    words[0] = unit.x, words[1] = unit.y, words[2] = unit.z, words[3] = unit.w;
}

INLINE uint4 unit_of(const u32 *words) { return make_uint4(words[0], words[1], words[2], words[3]); }

// Shows the compiler that all lanes agree on a value, so that branches on it cost less.
INLINE u32 uniform(u32 value) { return __shfl_sync(ALL, value, 0); }

INLINE u32 warp_or(u32 value) {
    EACH(step, 5) value |= __shfl_xor_sync(ALL, value, 1 << step);
    return uniform(value);
}

typedef struct {
    u32 before, total;
} Sums;

// The sums over the lower lanes, and over all.
INLINE Sums warp_sums(u32 value) {
    u32 sum = value;
    EACH(step, 5) {
        u32 lower = __shfl_up_sync(ALL, sum, 1 << step);
        if (LANE >= 1u << step) sum += lower;
    }
    Sums sums = {sum - value, __shfl_sync(ALL, sum, 31)};
    return sums;
}

INLINE u32 verdict_so_far(volatile Tail *tail) { return threadIdx.x == 0 ? tail->verdict : UNDECIDED; }

// The host may withdraw a kernel that has not started. Each side writes its flag and then reads the
// other's, so they cannot both miss. The first thread block decides for all.
INLINE int enter(Tail *tail, volatile Mailbox *mailbox, u32 verdict) {
    if (threadIdx.x == 0 && verdict == UNDECIDED) {
        if (atomicAdd(&tail->arrived, 1) == 0) {
            mailbox->entered = 1;
            __threadfence_system();
            *(volatile u32 *)&tail->verdict = mailbox->withdrawn ? STOP : GO;
        }
        while ((verdict = verdict_so_far(tail)) == UNDECIDED) __nanosleep(100);
    }
    return __syncthreads_or(verdict == GO);
}

// One thread calls this once its thread block is done with the counters, and the last one reports.
// Returns the units of those that left earlier.
INLINE u32 leave(Tail *tail, volatile Mailbox *mailbox, u32 units, u32 directory_units) {
    u64 earlier = add_and_release(&tail->departed, 1ull << 32 | units);
    if (earlier >> 32 == gridDim.x - 1) {
        __threadfence();
        volatile Tail *totals = tail;
        u64 fingerprint[HASHES];
        EACH(hash, HASHES) fingerprint[hash] = totals->fingerprint[hash];
        u32 verdict = totals->verdict;
        EACH(hash, HASHES) {
            mailbox->fingerprint[hash] = fingerprint[hash];
            totals->fingerprint[hash] = 0;
        }
        mailbox->packed_bytes = 16 * (directory_units + (u32)earlier + units);
        mailbox->done = verdict == GO;
        totals->arrived = totals->verdict = 0;
        totals->departed = 0;
    }
    return (u32)earlier;
}

INLINE u64 nh(u64 sum, uint4 data, uint4 key) {
    return sum + (u64)(data.x + key.x) * (data.y + key.y) + (u64)(data.z + key.z) * (data.w + key.w);
}

// Sums `low` over a pair of lanes in the lower one, and `high` in the other.
INLINE u64 share_sums(u64 low, u64 high, u32 distance) {
    return (LANE & distance ? high : low) + __shfl_xor_sync(ALL, LANE & distance ? low : high, distance);
}

// The fingerprint is UMAC's NH hash under four shifts of the key: of pairs of blocks, and then of
// their hashes. This is a block's share of the first level.
INLINE void hash_block(u64 *hashes, const u32 *words, const Tail *tail) {
    const uint4 *key = tail->key + WARP % 2 * BLOCK_UNITS + LANE;
    u64 sums[HASHES] = {0};
    EACH(row, ROWS) EACH(hash, HASHES)
        sums[hash] = nh(sums[hash], unit_of(words + 4 * row), __ldg(key + 32 * (row + hash)));
    u64 sum = share_sums(share_sums(sums[0], sums[1], 1), share_sums(sums[2], sums[3], 1), 2);
    EACH(step, 3) sum += __shfl_xor_sync(ALL, sum, HASHES << step);
    if (LANE < HASHES) hashes[LANE] = sum;
}

// The second level, for a thread block. A lane takes half of a pair's hashes under one shift.
INLINE void add_to_fingerprint(u64 (*hashes)[HASHES], Tail *tail) {
    u32 shift = LANE % HASHES, half = LANE / HASHES % 2, pair = LANE / HASHES / 2 % PAIRS;
    u64 parts[2] = {0};
    EACH(block, 2) EACH(part, 2) parts[part] += hashes[2 * pair + block][2 * half + part];
    const uint4 *key = tail->key + FIRST_KEY_UNITS + 2 * (blockIdx.x * PAIRS + pair + shift) + half;
    u64 sum = nh(0, make_uint4(parts[0], parts[0] >> 32, parts[1], parts[1] >> 32), __ldg(key));
    for (u32 step = HASHES; step < 2 * PAIRS * HASHES; step *= 2) sum += __shfl_xor_sync(ALL, sum, step);
    if (LANE < HASHES) atomicAdd(&tail->fingerprint[LANE], sum);
}

// Turns 32 words into their 32 bit planes, or back.
INLINE void transpose(u32 *words) {
    EACH(step, 5) EACH(low, 32) {
        u32 width = 16 >> step, mask = ALL / ((1 << width) + 1), high = low | width;
        if (low == high) continue;
        u32 a = words[low], b = words[high];
        words[low] = width >= 8 ? __byte_perm(a, b, width == 8 ? 0x6240 : 0x5410) : blend(mask, a, b << width);
        words[high] = width >= 8 ? __byte_perm(a, b, width == 8 ? 0x7351 : 0x7632) : blend(mask, a >> width, b);
    }
}

// Adds a number to each of the 32 numbers that the planes hold.
INLINE void add_to_planes(u32 *sums, const u32 *planes, u32 count, u32 number) {
    u32 carry = 0;
    EACH(bit, count) {
        u32 plane = planes[bit], addend = (int)(number << (31 - bit)) >> 31;
        sums[bit] = plane ^ addend ^ carry;
        carry = (plane & addend) | (carry & (plane | addend));
    }
}

// Some of a half's elements. To close the gaps between a lane's, those in `moves[n]` move down by
// 2^n places, for each n in turn.
typedef struct {
    u32 mask, moves[5];
    Sums counts;
} Selection;

INLINE Selection selection_of(u32 mask, Sums counts) {
    Selection selection = {mask, {0}, counts};
    u32 gaps = ~mask << 1;
    EACH(step, 5) {
        // The gaps that still count are 2^step apart, so a product starts their running parity.
        u32 parity = gaps * ones(1 << step);
        EACH(later, 5) if (later >= step) parity ^= parity << (1 << later);
        selection.moves[step] = parity;
        gaps &= ~parity;
    }
    return selection;
}

// A place in a packed block, in bits. It is the same in every lane.
typedef struct {
    u32 *words, at;
} Cursor;

// The words must have started as zeros.
INLINE void put_bits(u32 *words, u32 at, u32 bits) {
    atomicOr(words + at / 32, bits << at % 32);
    atomicOr(words + at / 32 + 1, __funnelshift_l(bits, 0, at));
}

INLINE u32 bits_at(const u32 *words, u32 at) {
    return __funnelshift_r(words[at / 32], words[at / 32 + 1], at);
}

INLINE void put_plane(Cursor *cursor, const Selection *selection, u32 plane) {
    plane &= selection->mask;
    EACH(step, 5) {
        u32 moving = plane & selection->moves[step];
        plane = (plane ^ moving) | moving >> (1 << step);
    }
    put_bits(cursor->words, cursor->at + selection->counts.before, plane);
    cursor->at += selection->counts.total;
}

INLINE u32 take_plane(Cursor *cursor, const Selection *selection) {
    u32 plane = bits_at(cursor->words, cursor->at + selection->counts.before);
    cursor->at += selection->counts.total;
    EACH(step, 5) plane = blend(selection->moves[4 - step], plane << (16 >> step), plane);
    return plane & selection->mask;
}

// Passes over the header, which begins a word, and returns it.
INLINE u32 *pass_header(Cursor *cursor) {
    u32 word = (cursor->at + 31) / 32;
    cursor->at = 32 * (word + 1);
    return cursor->words + word;
}

// Passes over planes of all elements, and returns the lane's word in the first.
INLINE u32 *pass_whole_planes(Cursor *cursor, u32 count) {
    u32 *word = cursor->words + cursor->at / 32 + LANE;
    cursor->at += ELEMENTS * count;
    return word;
}

// The exponents that have no short code, and those among them that have no long one either.
typedef struct {
    u32 far, escaped;
    Sums far_counts, escaped_counts;
} Misses;

INLINE Misses count_misses(u32 far, u32 escaped) {
    Sums both = warp_sums(__popc(far) | __popc(escaped) << 16);
    Misses misses = {far, escaped, {both.before & 0xffff, both.total & 0xffff}, {both.before >> 16, both.total >> 16}};
    return misses;
}

// A half's exponents, if they are taken to have so many bits.
typedef struct {
    u32 bits, base, short_code[2], long_code[3], cost;
    int saving;
    Misses misses;
} Exponents;

INLINE u32 exponent_mask(u32 bits) { return ones(bits) << (SIGN - bits); }

// The elements that are stored: all of them, or those that are flagged.
typedef struct {
    u32 flags, mask;
    Sums counts;
} Presence;

INLINE Presence presence_of_all(void) {
    Presence presence = {NO_FLAGS, ALL, {32 * LANE, ELEMENTS}};
    return presence;
}

INLINE Presence presence_of(u32 mask) {
    Presence presence = {OWN_FLAGS, mask, warp_sums(__popc(mask))};
    return presence;
}

INLINE Exponents code_exponents(const u32 *planes, u32 bits, u32 top, u32 used, const Presence *presence) {
    Exponents coded;
    coded.bits = bits;
    coded.base = ((top >> (8 - bits)) - TOP_STEP) & ones(bits);
    u32 step[8] = {0};
    add_to_planes(step, planes + SIGN - bits, bits, -coded.base);
    u32 below_16 = ~(step[4] | step[5] | step[6] | step[7]);
    u32 from_4_to_7 = below_16 & ~step[3] & step[2];
    u32 escaped = ~below_16 | (step[3] & (step[2] | step[1]));
    EACH(bit, 2) coded.short_code[bit] = step[bit] & from_4_to_7;
    coded.long_code[0] = step[0] | escaped;
    coded.long_code[1] = (step[1] | step[3]) & ~escaped;
    coded.long_code[2] = step[2] | step[3] | escaped;
    u32 far = ~(coded.short_code[0] | coded.short_code[1]);
    coded.misses = count_misses(far & presence->mask, escaped & presence->mask);
    coded.cost = 2 * presence->counts.total + 3 * coded.misses.far_counts.total + bits * coded.misses.escaped_counts.total;
    coded.saving = __popc(used & exponent_mask(bits)) * presence->counts.total - coded.cost;
    return coded;
}

INLINE void put_misses(Cursor *cursor, const Exponents *coded, const u32 *planes) {
    const Misses *misses = &coded->misses;
    Selection far = selection_of(misses->far, misses->far_counts);
    EACH(bit, 3) put_plane(cursor, &far, coded->long_code[bit]);
    u32 at = cursor->at + coded->bits * misses->escaped_counts.before;
    for (u32 left = misses->escaped; left; left &= left - 1, at += coded->bits) {
        u32 exponent = 0;
        EACH(bit, 8) if (planes[SIGN - 8 + bit] & left & -left) exponent |= 1 << bit;
        put_bits(cursor->words, at, exponent >> (8 - coded->bits));
    }
    cursor->at += coded->bits * misses->escaped_counts.total;
    __syncwarp();
}

// Fills in the exponent's planes, which must be zero.
INLINE void take_exponents(Cursor *cursor, u32 *planes, u32 bits, u32 base, u32 present) {
    u32 near = planes[SHORT_CODE] | planes[SHORT_CODE + 1], code[3];
    Selection far = selection_of(present & ~near, warp_sums(__popc(present & ~near)));
    EACH(bit, 3) code[bit] = take_plane(cursor, &far);
    u32 escaped = code[2] & ~code[1] & code[0], exponent[8];
    u32 step[8] = {planes[SHORT_CODE] | code[0], planes[SHORT_CODE + 1] | (code[1] & ~code[2]),
                   near | (code[2] & ~code[1]), code[2] & code[1]};
    add_to_planes(exponent, step, 8, base);
    EACH(bit, 8) exponent[bit] &= present & ~escaped;
    Sums counts = warp_sums(__popc(escaped));
    u32 at = cursor->at + bits * counts.before;
    for (u32 left = escaped; left; left &= left - 1, at += bits) {
        u32 value = bits_at(cursor->words, at);
        EACH(bit, 8) if (value >> bit & 1) exponent[bit] |= left & -left;
    }
    cursor->at += bits * counts.total;
    __syncwarp();
    if (bits == 8) {
        EACH(bit, 8) planes[SIGN - 8 + bit] = exponent[bit];
    } else {
        EACH(bit, 5) planes[SIGN - 5 + bit] = exponent[bit];
    }
}

// Flags and codes are used only where they save bits, so a half outgrows its planes by its header
// at most. `used` has the planes with any bit set, and `presence` is that of the half before.
INLINE void encode_half(Cursor *cursor, u32 *planes, u32 used, u32 top, Presence *presence) {
    u32 *header = pass_header(cursor), nonzero = 0, has_all_signs = 0;
    EACH(bit, SIGN) nonzero |= planes[bit];
    if (presence->flags != NO_FLAGS && !__any_sync(ALL, (nonzero | planes[SIGN]) & ~presence->mask)) {
        presence->flags = SAME_FLAGS;
    } else {
        *presence = presence_of_all();
        if (__any_sync(ALL, ~nonzero)) {
            Presence flagged = presence_of(nonzero);
            if ((ELEMENTS - flagged.counts.total) * __popc(used & ones(SIGN)) > ELEMENTS) {
                *presence = flagged;
                *pass_whole_planes(cursor, 1) = nonzero;
                has_all_signs = __any_sync(ALL, planes[SIGN] & ~nonzero) != 0;
                if (has_all_signs) *pass_whole_planes(cursor, 1) = planes[SIGN];
            }
        }
    }

    Exponents coded = code_exponents(planes, 8, top, used, presence);
    // A narrower exponent takes 2 bits or more, and leaves 3 more planes to store.
    if (coded.cost > 5 * presence->counts.total) {
        Exponents narrow = code_exponents(planes, 5, top, used, presence);
        if (narrow.saving > coded.saving) coded = narrow;
    }
    if (coded.saving <= 0) coded.bits = 0;
    u32 stored = used & ~exponent_mask(coded.bits) & ~(has_all_signs << SIGN);
    if (LANE == 0)
        *header = stored | coded.base << BASE_AT | coded.bits << EXPONENT_BITS_AT |
                  presence->flags << FLAGS_AT | has_all_signs << SIGNS_AT;
    if (coded.bits) stored |= 3 << SHORT_CODE;
    EACH(bit, 2) planes[SHORT_CODE + bit] = coded.short_code[bit];

    if (presence->flags == NO_FLAGS) {
        u32 *word = pass_whole_planes(cursor, __popc(stored));
        EACH(bit, PLANES) if (stored >> bit & 1) *word = planes[bit], word += 32;
    } else {
        Selection present = selection_of(presence->mask, presence->counts);
        EACH(bit, PLANES) if (stored >> bit & 1) put_plane(cursor, &present, planes[bit]);
    }
    if (coded.bits) put_misses(cursor, &coded, planes);
}

INLINE void decode_half(Cursor *cursor, u32 *planes, Presence *presence) {
    u32 header = uniform(*pass_header(cursor));
    u32 flags = header >> FLAGS_AT & 3, bits = header >> EXPONENT_BITS_AT & 15;
    u32 stored = (header & 0xffff) | (bits ? 3 << SHORT_CODE : 0);
    EACH(bit, PLANES) planes[bit] = 0;
    if (flags == NO_FLAGS) {
        *presence = presence_of_all();
        const u32 *word = pass_whole_planes(cursor, __popc(stored));
        EACH(bit, PLANES) if (stored >> bit & 1) planes[bit] = *word, word += 32;
    } else {
        if (flags == OWN_FLAGS) *presence = presence_of(*pass_whole_planes(cursor, 1));
        if (header >> SIGNS_AT & 1) planes[SIGN] = *pass_whole_planes(cursor, 1);
        Selection present = selection_of(presence->mask, presence->counts);
        EACH(bit, PLANES) if (stored >> bit & 1) planes[bit] = take_plane(cursor, &present);
    }
    if (bits) take_exponents(cursor, planes, bits, header >> BASE_AT & 0xff, presence->mask);
}

// The highest of the three commonest exponents, as 8 bits. For bell-shaped data that is the median
// of the largest of four elements, which outliers do not move.
INLINE u32 top_exponent(const u32 *words) {
    u32 largest = 0, least = ALL, top = 0;
    EACH(sample, 4) {
        largest = max(largest, words[9 * sample] << 1);
        least = min(least, words[9 * sample] << 1);
    }
    // Further samples make up for zeros.
    EACH(sample, 3) if (!least) largest = max(largest, words[9 * sample + 4] << 1);
    largest >>= 24;
    u32 half = __popc(__ballot_sync(ALL, largest)) / 2;
    EACH(step, 8) {
        u32 higher = top | 128 >> step;
        if ((u32)__popc(__ballot_sync(ALL, largest >= higher)) > half) top = higher;
    }
    return top;
}

// Returns the block's size in units, which is BLOCK_UNITS if it is better left as it is.
INLINE u32 encode(uint4 *packed, u32 *words, u32 used) {
    u32 top = top_exponent(words), planes[PLANES];
    transpose(words);
    // To free registers, the low half waits just beyond the reach of the high one.
    uint4 zeros = {0}, *waiting = packed + BLOCK_UNITS / 2 + SPARE_UNITS + LANE;
    EACH(row, ROWS / 2) packed[32 * row + LANE] = zeros, waiting[32 * row] = unit_of(words + 4 * row);
    if (LANE < SPARE_UNITS) packed[BLOCK_UNITS / 2 + LANE] = zeros;
    EACH(bit, 16) planes[bit] = words[16 + bit];
    Cursor cursor = {(u32 *)packed, 0};
    Presence presence = presence_of_all();
#pragma unroll
    for (u32 half = 0; half < 2; half++, used <<= 16) {
        if (half) EACH(row, ROWS / 2) split_unit(planes + 4 * row, waiting[32 * row]), waiting[32 * row] = zeros;
        __syncwarp();
        encode_half(&cursor, planes, used >> 16, top, &presence);
    }
    return min((cursor.at + 127) / 128, (u32)BLOCK_UNITS);
}

INLINE void decode(uint4 *block, uint4 *packed) {
    u32 words[32], planes[PLANES] = {0};
    Cursor cursor = {(u32 *)packed, 0};
    Presence presence = presence_of_all();
#pragma unroll 1
    for (u32 half = 0; half < 2; half++) {
        EACH(bit, 16) words[16 + bit] = planes[bit];
        decode_half(&cursor, planes, &presence);
    }
    EACH(bit, 16) words[bit] = planes[bit];
    transpose(words);
    EACH(row, ROWS) block[32 * row] = unit_of(words + 4 * row);
}

// A warp copies up to a block. All loads come first, so that they wait together. What is about to
// leave the GPU is not worth its place in the cache.
INLINE void copy_units(uint4 *to, const uint4 *from, u32 units, int is_leaving) {
    uint4 rows[ROWS];
    EACH(row, ROWS) if (32 * row + LANE < units) rows[row] = from[32 * row + LANE];
    EACH(row, ROWS) if (32 * row + LANE < units) {
        if (is_leaving) __stcs(to + 32 * row + LANE, rows[row]);
        else to[32 * row + LANE] = rows[row];
    }
}

// The grid has one thread block for every WARPS blocks of the page, and none spans two sectors.
#define BLOCKS (gridDim.x * WARPS)
#define BLOCK_NUMBER (blockIdx.x * WARPS + WARP)
#define DIRECTORY_UNITS (BLOCKS / 4)
#define CAPACITY_UNITS (BLOCKS * (BLOCK_UNITS / 16 * 15))
#define HOLDS_DATA(sectors) ((sectors) >> blockIdx.x / (gridDim.x / 64) & 1)

// A page that would overflow the buffer is only measured and fingerprinted.
KERNEL void ulms_pack(const uint4 *page, uint4 *staging, u64 sectors, Mailbox *mailbox) {
    __shared__ uint4 packed[WARPS][BLOCK_UNITS + SPARE_UNITS];
    __shared__ u64 hashes[WARPS][HASHES];
    __shared__ u32 sizes[WARPS], offsets[WARPS];
    Tail *tail = (Tail *)(staging + CAPACITY_UNITS);
    const uint4 *block = page + BLOCK_NUMBER * BLOCK_UNITS;
    u32 units = 0, holds_data = HOLDS_DATA(sectors);
    int go = enter(tail, mailbox, verdict_so_far(tail));
    if (go && holds_data) {
        u32 words[32], used = 0;
        EACH(row, ROWS) split_unit(words + 4 * row, __ldg(block + 32 * row + LANE));
        // This needs every row, so the compiler cannot put off any load until the hash wants it.
        EACH(word, 32) used |= words[word];
        used = warp_or(used);
        hash_block(hashes[WARP], words, tail);
        __syncthreads();
        if (uniform(WARP) == WARPS - 1) add_to_fingerprint(hashes, tail);
        if (used) units = encode(packed[WARP], words, used);
    }
    if (LANE == 0) sizes[WARP] = units;
    __syncthreads();
    if (threadIdx.x == 0) {
        u32 total = 0;
        EACH(warp, WARPS) total += sizes[warp];
        u32 offset = DIRECTORY_UNITS + leave(tail, mailbox, total, DIRECTORY_UNITS);
        EACH(warp, WARPS) offsets[warp] = offset, offset += sizes[warp];
    }
    __syncthreads();
    u32 offset = offsets[WARP];
    if (go && LANE == 0) ((u32 *)staging)[BLOCK_NUMBER] = offset << 9 | units;
    if (offset + units > CAPACITY_UNITS) return;
    if (units == BLOCK_UNITS) copy_units(staging + offset, block, BLOCK_UNITS, 1);
    else copy_units(staging + offset, packed[WARP], units, 1);
}

KERNEL void ulms_unpack(uint4 *page, uint4 *staging, u64 sectors, Mailbox *mailbox) {
    __shared__ uint4 packed[WARPS][BLOCK_UNITS];
    Tail *tail = (Tail *)(staging + CAPACITY_UNITS);
    uint4 *block = page + BLOCK_NUMBER * BLOCK_UNITS;
    // The staging buffer is ours whatever the host decides, so reading it need not wait.
    u32 verdict = verdict_so_far(tail), entry = __ldg((const u32 *)staging + BLOCK_NUMBER);
    u32 units = uniform(entry % 512), holds_data = HOLDS_DATA(sectors);
    if (holds_data) copy_units(packed[WARP], staging + entry / 512, units, 0);
    int go = enter(tail, mailbox, verdict);
    if (threadIdx.x == 0) leave(tail, mailbox, 0, 0);
    if (!go || !holds_data) return;
    __syncwarp();
    if (units == BLOCK_UNITS) copy_units(block, packed[WARP], BLOCK_UNITS, 0);
    else if (units) decode(block + LANE, packed[WARP]);
    else EACH(row, ROWS) block[32 * row + LANE] = make_uint4(0, 0, 0, 0);
}

// Copies a packed page from the buffer to its two pieces on the shelf, or back. The driver's own
// copy would do, but could not be withdrawn.
KERNEL void ulms_shelve(uint4 *staging, uint4 *first, u64 first_bytes, uint4 *second, u64 second_bytes,
                        u64 is_out, Tail *tail, Mailbox *mailbox) {
    u32 split = first_bytes / 16, units = split + second_bytes / 16, threads = gridDim.x * 32 * WARPS;
    if (enter(tail, mailbox, verdict_so_far(tail)))
        for (u32 unit = blockIdx.x * 32 * WARPS + threadIdx.x; unit < units; unit += threads) {
            uint4 *shelved = unit < split ? first + unit : second + (unit - split);
            *(is_out ? shelved : staging + unit) = *(is_out ? staging + unit : shelved);
        }
    if (threadIdx.x == 0) leave(tail, mailbox, 0, 0);
}
