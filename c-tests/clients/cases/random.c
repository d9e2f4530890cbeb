/* A random program from the seed in CLIENT_SEED: it mixes what the other topics test one at a time.
 * Its streams are ordered only as far as its data needs. With CLIENT_UNSEEN it also uses pointers that
 * nothing can see, and so may end in an illegal address. */
#include "client.h"

enum { TENSORS = 14, STREAMS = 3, STEPS = 150 };

typedef enum { PLAIN, POOLED, MAPPED, REPORTED } Origin;

static struct Slot {
    Tensor tensor;
    Origin origin;
    size_t mapped_bytes;
    /* Recorded after its last use. */
    CUevent used;
} slots[TENSORS], table;

/* Reported tensors are carved from this, each slot's from a part of its own. */
enum { PART = 5 * MIB + 512 };
static CUdeviceptr segment;
static void (*created)(CUdeviceptr, size_t), (*dropped)(CUdeviceptr);

static CUstream streams[STREAMS], stream;
static struct Slot *held[4];
static int held_count;

static size_t below(size_t limit) { return random() % limit; }

/* Orders the step's stream after the slot's last use. */
static Tensor take(struct Slot *slot) {
    CHECK(cuStreamWaitEvent(stream, slot->used, 0));
    held[held_count++] = slot;
    return slot->tensor;
}

static void end_step(void) {
    while (held_count) CHECK(cuEventRecord(held[--held_count]->used, stream));
}

static void create(struct Slot *slot) {
    size_t bytes = below(4) ? MIB + below(6 * MIB) / 4 * 4 : 4096 + below(MIB) / 4 * 4;
    CUdeviceptr address;
    slot->origin = segment && below(2) ? REPORTED : below(3);
    if (slot->origin == REPORTED) {
        bytes = bytes > 4 * MIB ? 4 * MIB : bytes;
        address = segment + (slot - slots) * PART + 512 * below(MIB / 512);
        if (created) created(address, bytes);
    }
    if (slot->origin == PLAIN) CHECK(cuMemAlloc_v2(&address, bytes));
    if (slot->origin == POOLED) CHECK(cuMemAllocAsync(&address, bytes, stream));
    if (slot->origin == MAPPED) {
        slot->mapped_bytes = (bytes / (2 * MIB) + 1) * 2 * MIB;
        CHECK(cuMemRelease(map_new(address = reserve(slot->mapped_bytes), slot->mapped_bytes, on_device(0))));
    }
    slot->tensor = tensor_at(address, bytes);
    fill(take(slot), stream);
}

static void destroy(struct Slot *slot) {
    Tensor it = take(slot);
    if (slot->origin == PLAIN) CHECK(cuMemFree_v2(it.address));
    if (slot->origin == POOLED) CHECK(cuMemFreeAsync(it.address, stream));
    if (slot->origin == MAPPED) {
        CHECK(cuStreamSynchronize(stream));
        CHECK(cuMemUnmap(it.address, slot->mapped_bytes));
        CHECK(cuMemAddressFree(it.address, slot->mapped_bytes));
    }
    if (slot->origin == REPORTED && dropped) dropped(it.address);
    free(it.expected);
}

/* Parts of one size from three different tensors. */
static void pick(Tensor parts[3]) {
    size_t first = below(TENSORS), stride = 1 + below(TENSORS / 2 - 1), count = -1;
    for (int i = 0; i < 3; i++) {
        parts[i] = take(&slots[(first + i * stride) % TENSORS]);
        if (parts[i].count < count) count = parts[i].count;
    }
    count = 1 + below(count);
    for (int i = 0; i < 3; i++) parts[i] = slice(parts[i], 4 * below(parts[i].count - count + 1), 4 * count);
}

static void mix_in_a_graph(Operands *it) {
    CUgraph graph;
    CUgraphExec executable;
    CHECK(cuStreamBeginCapture_v2(gpu->side, CU_STREAM_CAPTURE_MODE_GLOBAL));
    launch_mix(it, gpu->side);
    CHECK(cuStreamEndCapture(gpu->side, &graph));
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cuGraphLaunch(executable, stream));
    CHECK(cuGraphExecDestroy(executable));
    CHECK(cuGraphDestroy(graph));
}

static void mix_somehow(Tensor parts[3]) {
    Operands it = operands(parts[0], parts[1], parts[2]);
    CUdeviceptr entry = table.tensor.address + sizeof it * below(4);
    int way = below(8);
    if (way < 3) take(&table);
    if (way == 0) CHECK(cuMemcpyHtoDAsync_v2(entry, &it, sizeof it, stream));
    if (way == 1) LAUNCH(kernel("write_table"), stream, &entry, &it.target, &it.first, &it.second, &it.count);
    if (way <= 1) LAUNCH(kernel("mix_table"), stream, &entry, &(uint64_t){1});
    if (way == 2) {
        LAUNCH(kernel("write_variable"), stream, &it.target, &it.first, &it.second, &it.count);
        CHECK(cuLaunchKernel(kernel("mix_variable"), GRID, stream, NULL, NULL));
    }
    if (way == 3) mix_in_a_graph(&it);
    if (way > 3) launch_mix(&it, stream);
    expect_mix(parts[0], parts[1], parts[2]);
}

/* Mostly on pages that are likely to be mapped, so that a run gets far. */
static void use_unseen_pointers(void) {
    struct Slot *slot = &slots[below(TENSORS)];
    Tensor parts[3];
    if (below(24) == 0) {
        pick(parts);
        return mix_unseen(parts[0], parts[1], parts[2], stream);
    }
    destroy(slot);
    /* Only its first word is ever named, until the next check. */
    slot->origin = PLAIN;
    Tensor fresh = slot->tensor = tensor(MIB / 4 + below(MIB / 4) / 4 * 4), half = slice(fresh, 0, fresh.count / 2 * 4);
    CHECK(cuMemsetD32Async(fresh.address, 0, 1, stream));
    fill_unseen(fresh, stream);
    mix_unseen(half, slice(fresh, 4 * half.count, 4 * half.count), half, stream);
    if (below(4)) CHECK(cuStreamSynchronize(stream));
}

static void step(void) {
    if (getenv("CLIENT_UNSEEN") && below(12) == 0) return use_unseen_pointers();
    Tensor parts[3];
    struct Slot *slot = &slots[below(TENSORS)];
    int action = below(16);
    if (action == 0) pause_stream(stream, below(8));
    if (action == 1) VERIFY(take(slot), stream);
    if (action == 2 || action == 3) destroy(slot), create(slot);
    if (action < 4) return;
    pick(parts);
    size_t bytes = 4 * parts[0].count;
    if (action == 4) CHECK(cuMemcpyDtoDAsync_v2(parts[0].address, parts[1].address, bytes, stream));
    if (action == 5) CHECK(cuMemcpyHtoDAsync_v2(parts[0].address, parts[1].expected, bytes, stream));
    if (action <= 5) memcpy(parts[0].expected, parts[1].expected, bytes);
    if (action == 6) CHECK(cuMemsetD8Async(parts[0].address, 9, bytes, stream)), memset(parts[0].expected, 9, bytes);
    if (action > 6) mix_somehow(parts);
}

CASE(random, program, "pages") {
    srandom(getenv("CLIENT_SEED") ? atoi(getenv("CLIENT_SEED")) : 0);
    stream = streams[0] = gpu->stream;
    streams[1] = NULL;
    streams[2] = CU_STREAM_PER_THREAD;
    created = dlsym(RTLD_DEFAULT, "fromFrameworkMalloc");
    dropped = dlsym(RTLD_DEFAULT, "fromFrameworkFree");
    if (below(3)) CHECK(cuMemAlloc_v2(&segment, TENSORS * PART));
    table.tensor = tensor(4 * sizeof(Operands));
    CHECK(cuEventCreate(&table.used, CU_EVENT_DISABLE_TIMING));
    for (int i = 0; i < TENSORS; i++) {
        CHECK(cuEventCreate(&slots[i].used, CU_EVENT_DISABLE_TIMING));
        create(&slots[i]);
        end_step();
    }
    for (int i = 0; i < STEPS; i++) {
        stream = streams[below(STREAMS)];
        step();
        end_step();
    }
    for (int i = 0; i < TENSORS; i++) {
        VERIFY(take(&slots[i]), stream);
        destroy(&slots[i]);
        end_step();
        CHECK(cuEventDestroy_v2(slots[i].used));
    }
    CHECK(cuEventDestroy_v2(table.used));
    release(table.tensor);
    CHECK(cuMemFree_v2(segment));
}
