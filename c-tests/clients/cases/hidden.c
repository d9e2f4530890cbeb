/* Kernels that reach memory through pointers that their arguments do not show.
 *
 * Each case builds its table while everything fits, and uses it after its targets have been pushed
 * out, both in a quiet moment and while another stream keeps pages moving. */
#include "client.h"
#include "table_case.h"

static void use(CUfunction function, void **parameters) {
    for (int round = 0; round < 3; round++) {
        crowd_out(gpu->stream);
        if (round > 0) pause_stream(gpu->stream, 10);
        CHECK(cuLaunchKernel(function, GRID, gpu->stream, parameters, NULL));
        expect_mix(target, source, target);
        if (round > 0) crowd_out(gpu->side);
    }
    FINISH(target);
    FINISH(source);
}

static void use_table(CUdeviceptr table) { use(kernel("mix_table"), (void *[]){&table, &(uint64_t){1}}); }

static void upload(CUdeviceptr table, const void *bytes, size_t size) {
    CHECK(cuMemcpyHtoDAsync_v2(table, bytes, size, gpu->stream));
}

static void write_by_kernel(CUdeviceptr table) {
    LAUNCH(kernel("write_table"), gpu->stream, &table, &entry.target, &entry.first, &entry.second, &entry.count);
}

static CUdeviceptr variable(const char *name) {
    CUdeviceptr address;
    CHECK(cuModuleGetGlobal_v2(&address, NULL, gpu->module, name));
    return address;
}

CASE(hidden, uploaded_table, "pages hidden") {
    Tensor table = tensor(sizeof entry);
    begin();
    upload(table.address, &entry, sizeof entry);
    use_table(table.address);
    release(table);
}

/* The host writes the staging buffer after it has queued the copy. */
CASE(hidden, table_uploaded_from_a_later_write, "pages hidden") {
    Tensor table = tensor(sizeof entry);
    struct { Operands entry; volatile uint32_t ready; } *staging = memset(pinned(64), 0, 64);
    begin();
    CHECK(cuStreamWaitValue32_v2(gpu->stream, (CUdeviceptr)&staging->ready, 1, CU_STREAM_WAIT_VALUE_EQ));
    upload(table.address, staging, sizeof entry);
    staging->entry = entry;
    __atomic_store_n(&staging->ready, 1, __ATOMIC_RELEASE);
    use_table(table.address);
    release(table);
    CHECK(cuMemFreeHost(staging));
}

CASE(hidden, table_written_by_a_kernel, "pages hidden") {
    Tensor table = tensor(sizeof entry);
    begin();
    write_by_kernel(table.address);
    use_table(table.address);
    release(table);
}

CASE(hidden, table_written_while_paging, "pages hidden") {
    Tensor table = tensor(sizeof entry);
    begin();
    crowd_out(gpu->stream);
    write_by_kernel(table.address);
    use_table(table.address);
    release(table);
}

CASE(hidden, table_written_by_stream_operations, "pages hidden") {
    Tensor table = tensor(sizeof entry);
    begin();
    uint64_t words[] = {entry.target, entry.first, entry.second, entry.count};
    for (int i = 0; i < 4; i++) CHECK(cuStreamWriteValue64_v2(gpu->stream, table.address + 8 * i, words[i], 0));
    use_table(table.address);
    release(table);
}

CASE(hidden, table_copied_deep_into_a_large_block, "pages hidden") {
    Tensor first = tensor(sizeof entry), large = filled(3 * PIECE);
    CUdeviceptr table = large.address + 2 * PIECE - 16;
    begin();
    write_by_kernel(first.address);
    crowd_out(gpu->stream);
    CHECK(cuMemcpyDtoDAsync_v2(table, first.address, sizeof entry, gpu->stream));
    CHECK(cuStreamSynchronize(gpu->stream));
    release(first);
    use_table(table);
    release(large);
}

CASE(hidden, table_of_tables, "pages hidden") {
    Tensor link = tensor(PIECE), table = tensor(PIECE);
    begin();
    write_by_kernel(table.address);
    upload(link.address, &table.address, 8);
    use(kernel("mix_chain"), (void *[]){&link.address});
    release(link);
    release(table);
}

/* For many launches, with paging going on, nothing shows that this kernel follows pointers. */
static void look_harmless(CUdeviceptr table) {
    for (int i = 0; i < 24; i++) {
        if (i % 12 == 0) crowd_out(gpu->stream);
        LAUNCH(kernel("mix_table"), gpu->stream, &table, &(uint64_t){1});
    }
    CHECK(cuStreamSynchronize(gpu->stream));
}

static void empty_at_first(bool on_device) {
    Tensor table = tensor(PIECE);
    begin();
    CHECK(cuMemsetD8Async(table.address, 0, PIECE, gpu->stream));
    look_harmless(table.address);
    on_device ? write_by_kernel(table.address) : upload(table.address, &entry, sizeof entry);
    use_table(table.address);
    release(table);
}

CASE(hidden, table_empty_until_an_upload, "pages hidden") { empty_at_first(false); }
CASE(hidden, table_empty_until_a_kernel, "pages hidden") { empty_at_first(true); }

CASE(hidden, table_pointed_elsewhere, "pages hidden") {
    Tensor table = tensor(sizeof entry), spare[2];
    for (int i = 0; i < 2; i++) {
        begin();
        write_by_kernel(table.address);
        use_table(table.address);
        /* Takes the freed addresses, so that the next entry has new ones. */
        spare[i] = filled(2 * PIECE);
    }
    FINISH(spare[0]);
    FINISH(spare[1]);
    release(table);
}

CASE(hidden, table_larger_than_the_budget, "pages hidden") {
    Tensor table = tensor(12 * sizeof entry), targets[12];
    Operands entries[12];
    source = filled(PIECE);
    for (int i = 0; i < 12; i++) {
        targets[i] = filled(PIECE);
        entries[i] = operands(targets[i], source, targets[i]);
    }
    upload(table.address, entries, sizeof entries);
    LAUNCH(kernel("mix_table"), gpu->stream, &table.address, &(uint64_t){12});
    for (int i = 0; i < 12; i++) {
        expect_mix(targets[i], source, targets[i]);
        FINISH(targets[i]);
    }
    FINISH(source);
    release(table);
}

/* The kernel that moves the table has only ever been seen to move plain numbers. */
CASE(hidden, table_copied_by_an_ordinary_kernel, "pages hidden") {
    Tensor original = filled(4096), zeros = tensor(4096), table = tensor(4096);
    Operands copying = operands(table, zeros, original);
    begin();
    CHECK(cuMemsetD8Async(zeros.address, 0, 4096, gpu->stream));
    crowd_out(gpu->stream);
    for (int i = 0; i < 24; i++) launch_mix(&copying, gpu->stream);
    write_by_kernel(original.address);
    launch_mix(&copying, gpu->stream);
    CHECK(cuMemsetD8Async(original.address, 0, 4096, gpu->stream));
    use_table(table.address);
    release(original);
    release(zeros);
    release(table);
}

/* The writer is given the same blocks every time, and copies nothing at first. The reader's first
 * table is new to it, and its second comes after one that it has followed. */
CASE(hidden, table_from_a_conditional_writer, "pages hidden") {
    Tensor original = tensor(4096), zeros = tensor(4096), table = tensor(4096);
    Operands copying = operands(table, zeros, original), idle = copying;
    idle.count = 0;
    CHECK(cuMemsetD8Async(zeros.address, 0, 4096, gpu->stream));
    for (int round = 0; round < 2; round++) {
        begin();
        crowd_out(gpu->stream);
        CHECK(cuMemsetD8Async(table.address, 0, 4096, gpu->stream));
        upload(original.address, &entry, sizeof entry);
        for (int i = 0; i < 24; i++) launch_mix(&idle, gpu->stream);
        launch_mix(&copying, gpu->stream);
        use_table(table.address);
    }
    release(original);
    release(zeros);
    release(table);
}

/* As an integer `arange`, which is given an address only when it builds a table. */
CASE(hidden, writer_given_numbers_at_first, "pages hidden") {
    Tensor table = tensor(sizeof entry);
    crowd_out(gpu->stream);
    for (uint64_t i = 0; i < 24; i++) LAUNCH(kernel("write_table"), gpu->stream, &table.address, &i, &i, &i, &i);
    begin();
    write_by_kernel(table.address);
    use_table(table.address);
    release(table);
}

/* No one transfer carries a whole address. */
CASE(hidden, table_written_in_halves, "pages hidden") {
    for (int by_fill = 0; by_fill < 2; by_fill++) {
        Tensor table = filled(sizeof entry);
        uint32_t halves[8];
        begin();
        crowd_out(gpu->stream);
        memcpy(halves, &entry, sizeof entry);
        for (int i = 0; i < 8; i++) {
            CUdeviceptr at = table.address + 4 * i;
            by_fill ? CHECK(cuMemsetD32Async(at, halves[i], 1, gpu->stream)) : upload(at, &halves[i], 4);
        }
        use_table(table.address);
        release(table);
    }
}

CASE(hidden, table_in_a_large_upload, "pages hidden") {
    Tensor large = tensor(PIECE);
    begin();
    crowd_out(gpu->stream);
    expect_fill(large, 0);
    memcpy((char *)large.expected + PIECE - sizeof entry, &entry, sizeof entry);
    upload(large.address, large.expected, PIECE);
    use_table(large.address + PIECE - sizeof entry);
    FINISH(large);
}

/* The table is written before there is any memory at its addresses. */
CASE(hidden, table_older_than_its_targets, "pages hidden") {
    Tensor table = tensor(sizeof entry), late = tensor_at(reserve(PIECE), PIECE);
    crowd_out(gpu->stream);
    entry = operands(late, late, late);
    upload(table.address, &entry, sizeof entry);
    CUmemHandle handle = map_new(late.address, PIECE, on_device(0));
    fill(late, gpu->stream);
    crowd_out(gpu->stream);
    LAUNCH(kernel("mix_table"), gpu->stream, &table.address, &(uint64_t){1});
    expect_mix(late, late, late);
    VERIFY(late, gpu->stream);
    unmap_and_release(late.address, PIECE, handle);
    CHECK(cuMemAddressFree(late.address, PIECE));
    free(late.expected);
    release(table);
}

/* When the reader is launched, the table is still empty. */
static void fill_pinned_table_late(void (*queue_writer)(Operands *)) {
    Operands *table = pinned(4096);
    begin();
    crowd_out(gpu->stream);
    for (int round = 0; round < 4; round++) {
        CHECK(cuStreamSynchronize(gpu->stream));
        memset(table, 0, 4096);
        pause_stream(gpu->stream, 20);
        queue_writer(table);
        crowd_out(gpu->side);
        LAUNCH(kernel("mix_table"), gpu->stream, &table, &(uint64_t){1});
        expect_mix(target, source, target);
    }
    FINISH(target);
    FINISH(source);
    CHECK(cuMemFreeHost(table));
}

static void store_entry(void *table) { *(Operands *)table = entry; }
static void by_host_function(Operands *table) { CHECK(cuLaunchHostFunc(gpu->stream, store_entry, table)); }
static void by_kernel(Operands *table) { write_by_kernel((CUdeviceptr)table); }
static void by_download(Operands *table) {
    upload(variable("device_operands"), &entry, sizeof entry);
    CHECK(cuMemcpyDtoHAsync_v2(table, variable("device_operands"), sizeof entry, gpu->stream));
}

CASE(hidden, pinned_table_from_a_host_function, "pages hidden alone") { fill_pinned_table_late(by_host_function); }
CASE(hidden, pinned_table_from_a_kernel, "pages hidden") { fill_pinned_table_late(by_kernel); }
CASE(hidden, pinned_table_from_a_download, "pages hidden") { fill_pinned_table_late(by_download); }

CASE(hidden, pinned_table, "pages hidden") {
    Operands *table = memset(pinned(4096), 0, 4096);
    begin();
    look_harmless((CUdeviceptr)table);
    *table = entry;
    use_table((CUdeviceptr)table);
    CHECK(cuMemFreeHost(table));
}

CASE(hidden, registered_table, "pages hidden") {
    Operands *table = memset(aligned_alloc(4096, 4096), 0, 4096);
    CUdeviceptr address;
    begin();
    *table = entry;
    CHECK(cuMemHostRegister_v2(table, 4096, CU_MEMHOST_DEVICEMAP));
    CHECK(cuMemHostGetDevicePointer_v2(&address, table, 0));
    use_table(address);
    CHECK(cuMemHostUnregister(table));
    free(table);
}

CASE(hidden, device_variable, "pages hidden") {
    begin();
    upload(variable("device_operands"), &entry, sizeof entry);
    use(kernel("mix_variable"), NULL);
}

CASE(hidden, constant_variable, "pages hidden") {
    begin();
    upload(variable("constant_operands"), &entry, sizeof entry);
    use(kernel("mix_constant"), NULL);
}

/* The host never asks for this variable's address. */
CASE(hidden, variable_written_by_a_kernel, "pages hidden") {
    begin();
    LAUNCH(kernel("write_variable"), gpu->stream, &entry.target, &entry.first, &entry.second, &entry.count);
    use(kernel("mix_variable"), NULL);
}

CASE(hidden, library_variable_written_while_paging, "pages hidden") {
    CUlibrary library;
    CUkernel writer, reader;
    CHECK(cuLibraryLoadData(&library, kernels_ptx, NULL, NULL, 0, NULL, NULL, 0));
    CHECK(cuLibraryGetKernel(&writer, library, "write_variable"));
    CHECK(cuLibraryGetKernel(&reader, library, "mix_variable"));
    begin();
    crowd_out(gpu->stream);
    for (int i = 0; i < 24; i++) CHECK(cuLaunchKernel((CUfunction)reader, GRID, gpu->stream, NULL, NULL));
    LAUNCH((CUfunction)writer, gpu->stream, &entry.target, &entry.first, &entry.second, &entry.count);
    use((CUfunction)reader, NULL);
    CHECK(cuLibraryUnload(library));
}

CASE(hidden, texture_object, "pages") {
    CUtexObject texture;
    begin();
    CUDA_RESOURCE_DESC resource = {CU_RESOURCE_TYPE_LINEAR, source.address, CU_AD_FORMAT_UNSIGNED_INT32, 1, PIECE, {0}};
    CHECK(cuTexObjectCreate(&texture, &resource, &(CUDA_TEXTURE_DESC){.flags = CU_TRSF_READ_AS_INTEGER}, NULL));
    use(kernel("mix_texture"), (void *[]){&entry.target, &texture, &entry.second, &entry.count});
    CHECK(cuTexObjectDestroy(texture));
}

CASE(hidden, table_in_a_graph, "pages hidden") {
    CUgraph graph;
    CUgraphExec executable;
    Tensor table = tensor(sizeof entry);
    begin();
    write_by_kernel(table.address);
    CHECK(cuStreamBeginCapture_v2(gpu->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    LAUNCH(kernel("mix_table"), gpu->stream, &table.address, &(uint64_t){1});
    CHECK(cuStreamEndCapture(gpu->stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    for (int round = 0; round < 3; round++) {
        crowd_out(gpu->stream);
        CHECK(cuGraphLaunch(executable, gpu->stream));
        expect_mix(target, source, target);
        crowd_out(gpu->side);
    }
    FINISH(target);
    FINISH(source);
    CHECK(cuGraphExecDestroy(executable));
    CHECK(cuGraphDestroy(graph));
    release(table);
}

/* As PyTorch captures a batched operation: each replay uploads whatever the host has staged. */
CASE(hidden, table_uploaded_by_a_graph, "pages hidden") {
    CUgraph graph;
    CUgraphExec executable;
    Operands *staging = memset(pinned(4096), 0, 4096);
    Tensor table = tensor(sizeof entry);
    crowd_out(gpu->stream);
    CHECK(cuStreamBeginCapture_v2(gpu->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    upload(table.address, staging, sizeof entry);
    LAUNCH(kernel("mix_table"), gpu->stream, &table.address, &(uint64_t){1});
    CHECK(cuStreamEndCapture(gpu->stream, &graph));
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    for (int i = 0; i < 24; i++) CHECK(cuGraphLaunch(executable, gpu->stream));
    CHECK(cuStreamSynchronize(gpu->stream));
    begin();
    crowd_out(gpu->stream);
    *staging = entry;
    CHECK(cuGraphLaunch(executable, gpu->stream));
    expect_mix(target, source, target);
    use_table(table.address);
    CHECK(cuGraphExecDestroy(executable));
    CHECK(cuGraphDestroy(graph));
    CHECK(cuMemFreeHost(staging));
    release(table);
}
