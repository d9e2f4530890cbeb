/* The pointers that real kernels use, other than plain ones into their blocks.
 *
 * Each case reads one tensor and writes another after both have been pushed out. It does so with
 * allocations, and with a framework's tensors; both have live neighbours directly beside them. */
#include "client.h"

enum { ROW = 1024, BYTES = 6 * MIB, PARTS = 5, ROUNDS = 4 };

static Tensor parts[PARTS], target, source, table;
static uint64_t rows = BYTES / 4 / ROW;
static int round_now;

static void run_rounds(void (*queue_mix)(void)) {
    for (round_now = 0; round_now < ROUNDS; round_now++) {
        target = parts[round_now % 2 ? 1 : 3];
        source = parts[round_now % 2 ? 3 : 1];
        crowd_out(gpu->stream);
        queue_mix();
        expect_mix(target, source, target);
    }
    crowd_out(gpu->stream);
    for (int i = 0; i < PARTS; i++) VERIFY(parts[i], gpu->stream);
}

static void in_both_layouts(void (*queue_mix)(void)) {
    void (*created)(CUdeviceptr, size_t) = dlsym(RTLD_DEFAULT, "fromFrameworkMalloc");
    table = filled(4096);
    for (int i = 0; i < PARTS; i++) parts[i] = filled(BYTES);
    run_rounds(queue_mix);
    for (int i = 0; i < PARTS; i++) release(parts[i]);

    Tensor segment = tensor(PARTS * BYTES);
    for (int i = 0; i < PARTS; i++) {
        parts[i] = slice(segment, i * BYTES, BYTES);
        if (created) created(parts[i].address, BYTES);
        fill(parts[i], gpu->stream);
    }
    run_rounds(queue_mix);
    release(segment);
    release(table);
}

#define KIND(name) \
    static void name(void); \
    CASE(pointers, name, "pages hidden") { in_both_layouts(name); } \
    static void name(void)

static void upload(const void *bytes, size_t size) { CHECK(cuMemcpyHtoDAsync_v2(table.address, bytes, size, gpu->stream)); }

static void mix_moved_by(const char *name, int64_t bytes) {
    CUdeviceptr to = target.address + bytes, from = source.address + bytes;
    LAUNCH(kernel(name), gpu->stream, &to, &from, &to, &rows);
}

KIND(a_row_before_the_block) { mix_moved_by("mix_one_based", -4 * (ROW + 1)); }
KIND(at_the_end_of_the_block) { mix_moved_by("mix_before_ends", BYTES); }

static int64_t words_to(Tensor it) { return (int64_t)(it.address - parts[2].address) / 4; }

KIND(offsets_as_arguments) {
    LAUNCH(kernel("mix_at_offsets"), gpu->stream, &parts[2].address, &(int64_t){words_to(target)}, &(int){words_to(source)}, &rows);
}

KIND(offsets_in_an_upload) {
    upload((int64_t[]){words_to(target), words_to(source), words_to(target)}, 24);
    LAUNCH(kernel("mix_offset_table"), gpu->stream, &parts[2].address, &table.address, &rows);
}

KIND(offsets_written_by_a_kernel) {
    int64_t to = words_to(target), from = words_to(source);
    LAUNCH(kernel("write_table"), gpu->stream, &table.address, &to, &from, &to, &to);
    LAUNCH(kernel("mix_offset_table"), gpu->stream, &parts[2].address, &table.address, &rows);
}

typedef struct __attribute__((packed)) {
    char tag[3];
    Operands operands;
} Unaligned;

KIND(unaligned_arguments) {
    LAUNCH(kernel("mix_unaligned"), gpu->stream, &(Unaligned){"ab", operands(target, source, target)});
}

KIND(unaligned_table) {
    upload(&(Unaligned){"ab", operands(target, source, target)}, sizeof(Unaligned));
    LAUNCH(kernel("mix_unaligned_table"), gpu->stream, &table.address);
}

static Operands tagged(void) {
    uint64_t high = 0xbeefull << 48, low = 3;
    return (Operands){target.address | high, source.address | 1ull << 63 | low, target.address | high | low, target.count};
}

KIND(tagged_arguments) {
    Operands it = tagged();
    LAUNCH(kernel("mix_tagged"), gpu->stream, &it);
}

KIND(tagged_table) {
    Operands it = tagged();
    upload(&it, sizeof it);
    LAUNCH(kernel("mix_tagged_table"), gpu->stream, &table.address);
}

CASE(pointers, compiled_into_the_kernel, "pages hidden") {
    CUmodule module;
    CUfunction function;
    char *text = strdup(kernels_ptx), digits[16];
    target = filled(BYTES);
    snprintf(digits, sizeof digits, "%-15lu", target.address);
    memcpy(strstr(text, "111111111111111"), digits, 15);
    CHECK(cuModuleLoadData(&module, text));
    CHECK(cuModuleGetFunction(&function, module, "mix_compiled_in"));
    for (int round = 0; round < ROUNDS; round++) {
        crowd_out(gpu->stream);
        LAUNCH(function, gpu->stream, &rows);
        expect_mix(target, target, target);
    }
    FINISH(target);
    CHECK(cuModuleUnload(module));
    free(text);
}

__asm__(".pushsection .rodata\nheap_ptx: .incbin \"heap.ptx\"\n.byte 0\n.popsection");
extern const char heap_ptx[];

/* The reader is in another module, which has no heap of its own. */
CASE(pointers, object_on_the_heap, "pages hidden alone") {
    CUmodule module;
    CUfunction make, delete;
    CHECK(cuModuleLoadData(&module, heap_ptx));
    CHECK(cuModuleGetFunction(&make, module, "make_object"));
    CHECK(cuModuleGetFunction(&delete, module, "delete_object"));
    table = tensor(8), target = filled(BYTES), source = filled(BYTES);
    Operands it = operands(target, source, target);
    LAUNCH(make, gpu->stream, &table.address, &it);
    for (int round = 0; round < ROUNDS; round++) {
        crowd_out(gpu->stream);
        LAUNCH(kernel("mix_chain"), gpu->stream, &table.address);
        expect_mix(target, source, target);
    }
    LAUNCH(delete, gpu->stream, &table.address);
    FINISH(target);
    FINISH(source);
    release(table);
    CHECK(cuModuleUnload(module));
}

/* The writer gets the same blocks every time, and the reader has only ever found the table empty. */
CASE(pointers, table_written_late, "pages hidden") {
    table = tensor(PIECE), target = filled(BYTES), source = filled(BYTES);
    Operands it = operands(target, source, target);
    CHECK(cuMemsetD8Async(table.address, 0, PIECE, gpu->stream));
    crowd_out(gpu->stream);
    for (uint32_t round = 0; round < 12; round++) {
        LAUNCH(kernel("write_table_if"), gpu->stream, &table.address, &it, &(uint32_t){round == 11});
        if (round == 11) crowd_out(gpu->stream);
        LAUNCH(kernel("mix_table"), gpu->stream, &table.address, &(uint64_t){1});
    }
    expect_mix(target, source, target);
    FINISH(target);
    FINISH(source);
    release(table);
}

CASE(pointers, target_carved_after_its_table, "pages hidden") {
    void (*created)(CUdeviceptr, size_t) = dlsym(RTLD_DEFAULT, "fromFrameworkMalloc");
    Tensor segment = filled(5 * PIECE);
    for (int i = 0; i < PARTS; i++) parts[i] = slice(segment, i * PIECE, PIECE);
    table = tensor(sizeof(Operands));
    crowd_out(gpu->stream);
    Operands it = operands(parts[0], parts[2], parts[4]);
    upload(&it, sizeof it);
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; created && round == ROUNDS - 1 && i < PARTS; i++) created(parts[i].address, PIECE);
        crowd_out(gpu->stream);
        LAUNCH(kernel("mix_table"), gpu->stream, &table.address, &(uint64_t){1});
        expect_mix(parts[0], parts[2], parts[4]);
    }
    FINISH(segment);
    release(table);
}

/* The pause stands for a kernel that spins until the host is ready. */
CASE(pointers, pinned_table_filled_after_the_launch, "pages hidden alone") {
    Operands *entry = memset(pinned(4096), 0, 4096);
    target = filled(BYTES), source = filled(BYTES);
    for (int round = 0; round < ROUNDS; round++) {
        crowd_out(gpu->stream);
        CHECK(cuStreamSynchronize(gpu->stream));
        pause_stream(gpu->stream, round == ROUNDS - 1 ? 1500 : 0);
        LAUNCH(kernel("mix_table"), gpu->stream, &entry, &(uint64_t){1});
    }
    *entry = operands(target, source, target);
    expect_mix(target, source, target);
    FINISH(target);
    FINISH(source);
    CHECK(cuMemFreeHost(entry));
}

/* `CUstreamMemOpAtomicReductionParams`, which CUDA 13.1 added. */
CASE(pointers, stream_operation_that_reduces, "pages alone") {
    enum { REDUCTION = 8, ADD = 0, UNSIGNED_32 = 14 };
    target = filled(BYTES);
    crowd_out(gpu->stream);
    struct {
        int operation, flags, reduction, type;
        uint64_t address, value, unused[2];
    } add = {REDUCTION, 0, ADD, UNSIGNED_32, target.address + BYTES - 4, 5, {0}};
    CUresult status = cuStreamBatchMemOp_v2(gpu->stream, 1, &add, 0);
    if (status != CUDA_SUCCESS && !driver_counter("calls")) exit(EXIT_SKIPPED);
    CHECK(status);
    target.expected[target.count - 1] += 5;
    FINISH(target);
}
