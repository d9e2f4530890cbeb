// Runs the packing kernels' own source on the CPU. Each thread of a thread block is a coroutine, and
// they take turns at every barrier and shuffle.
//
// Usage: on_cpu PAGE_FILE KEY_FILE SECTORS PACKED_FILE. It packs the page, checks that the way over
// the shelf and unpacking restore it, writes the packed bytes, and prints their number and the fingerprint.

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef struct { unsigned x, y, z, w; } uint4;
typedef struct { unsigned arrived, round; } Barrier;
enum { THREADS = 128, STACK_BYTES = 1 << 16 };

static struct { unsigned x; } threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, threads[THREADS];
static Barrier block_barrier, warp_barriers[THREADS / 32];

static void wait_at(Barrier *barrier, unsigned count) {
    unsigned round = barrier->round;
    if (++barrier->arrived == count) *barrier = (Barrier){0, round + 1};
    while (barrier->round == round) swapcontext(&threads[threadIdx.x], &scheduler);
}

static void __syncthreads(void) { wait_at(&block_barrier, THREADS); }
static void __syncwarp(void) { wait_at(&warp_barriers[threadIdx.x / 32], 32); }

static int __syncthreads_or(int value) {
    static int values[THREADS];
    values[threadIdx.x] = value;
    __syncthreads();
    for (unsigned thread = 0; thread < THREADS; thread++) value |= values[thread];
    return value;
}

// Returns what each lane of the warp has passed.
static const unsigned long long *exchange(unsigned long long value) {
    static unsigned long long values[2][THREADS];
    unsigned turn = warp_barriers[threadIdx.x / 32].round % 2;
    values[turn][threadIdx.x] = value;
    __syncwarp();
    return values[turn] + threadIdx.x / 32 * 32;
}

static unsigned ballot(unsigned value) {
    const unsigned long long *values = exchange(value);
    unsigned votes = 0;
    for (unsigned lane = 0; lane < 32; lane++) votes |= (unsigned)(values[lane] != 0) << lane;
    return votes;
}

static unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    unsigned long long both = (unsigned long long)high << 32 | low;
    unsigned word = 0;
    for (unsigned byte = 0; byte < 4; byte++) word |= (both >> 8 * (choices >> 4 * byte & 7) & 0xff) << 8 * byte;
    return word;
}

static unsigned blend(unsigned mask, unsigned where_set, unsigned elsewhere) {
    return (mask & where_set) | (~mask & elsewhere);
}

static unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
static unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
static uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return (uint4){x, y, z, w}; }

#define __device__
#define __forceinline__ inline
#define __shared__ static
#define KERNEL static
#define __shfl_sync(mask, value, lane) ((__typeof__(value))exchange(value)[(lane) % 32])
#define __shfl_xor_sync(mask, value, step) __shfl_sync(mask, value, threadIdx.x ^ (step))
#define __shfl_up_sync(mask, value, step) __shfl_sync(mask, value, threadIdx.x - (step))
#define __funnelshift_l(low, high, by) ((u32)(((u64)(high) << 32 | (low)) << (by) % 32 >> 32))
#define __funnelshift_r(low, high, by) ((u32)(((u64)(high) << 32 | (low)) >> (by) % 32))
#define __any_sync(mask, value) (ballot(value) != 0)
#define __ballot_sync(mask, value) ballot(value)
#define __ldg(pointer) (*(pointer))
#define __nanosleep(time) abort()
#define __popc __builtin_popcount
#define __stcs(pointer, value) (*(pointer) = (value))
#define __threadfence()
#define __threadfence_system()
#define add_and_release __sync_fetch_and_add
#define atomicAdd __sync_fetch_and_add
#define atomicOr __sync_fetch_and_or
#pragma GCC diagnostic ignored "-Wunknown-pragmas"
#include "../../ffi/preload/src/paged/packing/kernels.cu"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

enum { PAGE_BYTES = 2 << 20, CAPACITY = PAGE_BYTES / 16 * 15, SECTOR_BYTES = PAGE_BYTES / 64 };
static uint4 page[PAGE_BYTES / 16], restored[PAGE_BYTES / 16], staging[PAGE_BYTES / 16];
static Mailbox mailbox;
static u64 sectors, packed_bytes;
static unsigned running;

static void pack(void) { ulms_pack(page, staging, sectors, &mailbox), running--; }
static void unpack(void) { ulms_unpack(restored, staging, sectors, &mailbox), running--; }

// The second piece comes first on the shelf.
static void move_pieces(u64 is_out) {
    static uint4 shelf[PAGE_BYTES / 16];
    u64 first_bytes = packed_bytes / 48 * 16, second_bytes = packed_bytes - first_bytes;
    Tail *tail = (Tail *)(staging + CAPACITY / 16);
    ulms_shelve(staging, shelf + second_bytes / 16 + 1, first_bytes, shelf, second_bytes, is_out, tail, &mailbox);
    running--;
}
static void shelve(void) { move_pieces(1); }
static void unshelve(void) { move_pieces(0); }

static void run_block(void (*kernel)(void)) {
    static char stacks[THREADS][STACK_BYTES];
    static int has_ended[THREADS];
    for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) {
        getcontext(&threads[threadIdx.x]);
        threads[threadIdx.x].uc_stack = (stack_t){.ss_sp = stacks[threadIdx.x], .ss_size = STACK_BYTES};
        threads[threadIdx.x].uc_link = &scheduler;
        makecontext(&threads[threadIdx.x], kernel, 0);
        has_ended[threadIdx.x] = 0;
    }
    for (running = THREADS, threadIdx.x = 0; running; threadIdx.x = (threadIdx.x + 1) % THREADS) {
        unsigned before = running;
        if (!has_ended[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
        has_ended[threadIdx.x] |= running < before;
    }
}

static void launch(void (*kernel)(void), u32 withdrawn) {
    mailbox = (Mailbox){.withdrawn = withdrawn};
    gridDim.x = PAGE_BYTES / BLOCK_BYTES / WARPS;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block(kernel);
    CHECK(mailbox.entered && mailbox.done == !withdrawn);
}

static void load(const char *path, void *to, size_t most) {
    FILE *file = fopen(path, "rb");
    CHECK(file && fread(to, 1, most, file) && !fclose(file));
}

int main(int count, char **arguments) {
    CHECK(count == 5);
    load(arguments[1], page, PAGE_BYTES);
    load(arguments[2], (char *)staging + CAPACITY + offsetof(Tail, key), PAGE_BYTES / 32);
    sectors = strtoull(arguments[3], NULL, 0);
    launch(pack, 0);
    Mailbox report = mailbox;
    printf("%u", report.packed_bytes);
    for (unsigned hash = 0; hash < HASHES; hash++) printf(" %llu", report.fingerprint[hash]);
    if (report.packed_bytes > CAPACITY) return 0;

    packed_bytes = report.packed_bytes;
    launch(shelve, 0);
    memset(staging, 0, CAPACITY);
    launch(shelve, 1);
    launch(unshelve, 0);

    memset(restored, 0xa5, PAGE_BYTES);
    launch(unpack, 1);
    CHECK(restored[0].x == 0xa5a5a5a5 && !memcmp(restored, restored + 1, PAGE_BYTES - 16));
    launch(unpack, 0);
    for (unsigned sector = 0; sector < 64; sector++) {
        unsigned at = sector * SECTOR_BYTES / 16;
        CHECK(sectors >> sector & 1 ? !memcmp(restored + at, page + at, SECTOR_BYTES)
                                    : restored[at].x == 0xa5a5a5a5);
    }
    FILE *file = fopen(arguments[4], "wb");
    CHECK(file && fwrite(staging, report.packed_bytes, 1, file) && !fclose(file));
}
