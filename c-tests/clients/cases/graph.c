/* Graphs: captured, built, updated, and replayed after their memory has left the device. */
#include "client.h"

static Tensor target, source;

static void begin(void) {
    target = filled(PIECE);
    source = filled(PIECE);
}

static CUgraph end_capture(void) {
    CUgraph graph;
    CHECK(cuStreamEndCapture(gpu->stream, &graph));
    return graph;
}

/* The executable has to outlive its graph. */
static CUgraphExec instantiate(CUgraph graph) {
    CUgraphExec executable;
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cuGraphDestroy(graph));
    return executable;
}

static void queue_mix(Tensor to, Tensor first, Tensor second, CUstream stream) {
    Operands it = operands(to, first, second);
    launch_mix(&it, stream);
}

static CUgraph capture_mix(int mode) {
    CHECK(cuStreamBeginCapture_v2(gpu->stream, mode));
    queue_mix(target, source, target, gpu->stream);
    return end_capture();
}

/* For a graph that mixes `source` into `target` once. */
static void replay(CUgraphExec executable) {
    for (int round = 0; round < 2; round++) {
        crowd_out(gpu->stream);
        if (round) pause_stream(gpu->stream, 10);
        CHECK(cuGraphLaunch(executable, gpu->stream));
        expect_mix(target, source, target);
    }
    crowd_out(gpu->side);
    VERIFY(target, gpu->stream);
}

static void end(CUgraphExec executable) {
    replay(executable);
    CHECK(cuGraphExecDestroy(executable));
    FINISH(target);
    FINISH(source);
}

static void captured_while_paging(int mode) {
    begin();
    crowd_out(gpu->stream);
    end(instantiate(capture_mix(mode)));
}

CASE(graph, global_capture, "pages") { captured_while_paging(CU_STREAM_CAPTURE_MODE_GLOBAL); }
CASE(graph, thread_local_capture, "pages") { captured_while_paging(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL); }
CASE(graph, relaxed_capture, "pages") { captured_while_paging(CU_STREAM_CAPTURE_MODE_RELAXED); }

CASE(graph, captured_before_paging, "pages") {
    begin();
    end(instantiate(capture_mix(CU_STREAM_CAPTURE_MODE_GLOBAL)));
}

/* Paging begins, on another stream, in the middle of the capture. */
CASE(graph, paging_during_a_capture, "pages alone") {
    Tensor others[12];
    for (int i = 0; i < 12; i++) others[i] = tensor(PIECE);
    begin();
    CHECK(cuStreamBeginCapture_v2(gpu->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    queue_mix(target, source, target, gpu->stream);
    for (int i = 0; i < 12; i++) fill(others[i], gpu->side);
    CUgraph graph = end_capture();
    order(gpu->side, gpu->stream);
    end(instantiate(graph));
    for (int i = 0; i < 12; i++) FINISH(others[i]);
}

/* As PyTorch's allocator does when it needs a new segment. */
CASE(graph, allocation_during_a_capture, "pages") {
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    begin();
    crowd_out(gpu->stream);
    CHECK(cuStreamBeginCapture_v2(gpu->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK(cuThreadExchangeStreamCaptureMode(&mode));
    Tensor scratch = tensor(PIECE);
    CHECK(cuThreadExchangeStreamCaptureMode(&mode));
    CHECK(cuMemcpyDtoDAsync_v2(scratch.address, source.address, PIECE, gpu->stream));
    queue_mix(target, scratch, target, gpu->stream);
    end(instantiate(end_capture()));
    release(scratch);
}

CASE(graph, stream_ordered_allocation, "pages") {
    Tensor scratch = {0};
    begin();
    crowd_out(gpu->stream);
    CHECK(cuStreamBeginCapture_v2(gpu->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK(cuMemAllocAsync(&scratch.address, PIECE, gpu->stream));
    CHECK(cuMemcpyDtoDAsync_v2(scratch.address, source.address, PIECE, gpu->stream));
    queue_mix(target, scratch, target, gpu->stream);
    CHECK(cuMemFreeAsync(scratch.address, gpu->stream));
    end(instantiate(end_capture()));
}

CASE(graph, fork_and_join, "pages") {
    Tensor copy = filled(PIECE), zeroed = filled(PIECE);
    begin();
    crowd_out(gpu->stream);
    CHECK(cuStreamBeginCapture_v2(gpu->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    order(gpu->stream, gpu->side);
    CHECK(cuMemcpyDtoDAsync_v2(copy.address, source.address, PIECE, gpu->side));
    CHECK(cuMemsetD8Async(zeroed.address, 0, MIB, gpu->stream));
    order(gpu->side, gpu->stream);
    queue_mix(target, copy, target, gpu->stream);
    CUgraph graph = end_capture();
    VERIFY(copy, gpu->stream);
    end(instantiate(graph));
    memset(zeroed.expected, 0, MIB);
    FINISH(zeroed);
    release(copy);
}

#define MIX_NODE(it) \
    (&(CUDA_KERNEL_NODE_PARAMS){.func = kernel("mix"), .grid = {16, 1, 1}, .block = {256, 1, 1}, \
                                .kernelParams = (void *[]){&it.target, &it.first, &it.second, &it.count}})

CASE(graph, built_by_hand, "pages") {
    CUgraph graph, child;
    CUgraphNode nodes[3];
    Tensor copy = filled(PIECE), set = filled(PIECE);
    begin();
    crowd_out(gpu->stream);
    Operands it = operands(target, copy, target);
    CUDA_MEMCPY3D copying = {.src = {.memoryType = CU_MEMORYTYPE_DEVICE, .device = source.address},
                             .dst = {.memoryType = CU_MEMORYTYPE_DEVICE, .device = copy.address},
                             .widthInBytes = PIECE, .height = 1, .depth = 1};
    CHECK(cuGraphCreate(&child, 0));
    CHECK(cuGraphAddKernelNode_v2(nodes, child, NULL, 0, MIX_NODE(it)));
    CHECK(cuGraphCreate(&graph, 0));
    CHECK(cuGraphAddMemcpyNode(nodes, graph, NULL, 0, &copying, gpu->context));
    CHECK(cuGraphAddMemsetNode(nodes + 1, graph, NULL, 0, &(CUDA_MEMSET_NODE_PARAMS){set.address, 0, 7, 1, MIB, 1}, gpu->context));
    CHECK(cuGraphAddChildGraphNode(nodes + 2, graph, nodes, 2, child));
    CHECK(cuGraphDestroy(child));
    end(instantiate(graph));
    memset(set.expected, 7, MIB);
    FINISH(set);
    release(copy);
}

CASE(graph, updated_whole, "pages") {
    CUgraphExecUpdateResultInfo result;
    begin();
    CUgraphExec executable = instantiate(capture_mix(CU_STREAM_CAPTURE_MODE_GLOBAL));
    replay(executable);
    Tensor old_target = target, old_source = source;
    begin();
    CUgraph graph = capture_mix(CU_STREAM_CAPTURE_MODE_GLOBAL);
    CHECK(cuGraphExecUpdate_v2(executable, graph, &result));
    CHECK(cuGraphDestroy(graph));
    FINISH(old_source);
    end(executable);
    FINISH(old_target);
}

CASE(graph, updated_by_node, "pages") {
    CUgraph graph;
    CUgraphNode node;
    CUgraphExec executable;
    begin();
    Operands it = operands(target, source, target);
    CHECK(cuGraphCreate(&graph, 0));
    CHECK(cuGraphAddKernelNode_v2(&node, graph, NULL, 0, MIX_NODE(it)));
    CHECK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    replay(executable);
    Tensor old_source = source;
    source = filled(PIECE);
    it.first = source.address;
    CHECK(cuGraphExecKernelNodeSetParams_v2(executable, node, MIX_NODE(it)));
    end(executable);
    CHECK(cuGraphDestroy(graph));
    FINISH(old_source);
}

CASE(graph, larger_than_the_budget, "pages") {
    Tensor tensors[12];
    for (int i = 0; i < 12; i++) tensors[i] = filled(PIECE);
    CHECK(cuStreamBeginCapture_v2(gpu->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    for (int i = 0; i < 12; i++) queue_mix(tensors[i], tensors[(i + 5) % 12], tensors[i], gpu->stream);
    CUgraphExec executable = instantiate(end_capture());
    for (int round = 0; round < 2; round++) {
        CHECK(cuGraphLaunch(executable, gpu->stream));
        for (int i = 0; i < 12; i++) expect_mix(tensors[i], tensors[(i + 5) % 12], tensors[i]);
        mix(tensors[11], tensors[0], tensors[11], gpu->stream);
    }
    CHECK(cuGraphExecDestroy(executable));
    for (int i = 0; i < 12; i++) FINISH(tensors[i]);
}

CASE(graph, after_a_spoiled_capture, "pages") {
    CUgraph graph;
    begin();
    CHECK(cuStreamBeginCapture_v2(gpu->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    queue_mix(target, source, target, gpu->stream);
    EXPECT(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, cuStreamSynchronize(gpu->stream));
    EXPECT(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, cuStreamEndCapture(gpu->stream, &graph));
    end(instantiate(capture_mix(CU_STREAM_CAPTURE_MODE_GLOBAL)));
}

/* The other thread only launches, which a global capture allows. */
CASE(graph, captures_beside_a_paging_thread, "pages") {
    CUgraph graphs[20];
    begin();
    crowd_out(gpu->stream);
    pthread_t thread = start_paging_on_the_side();
    for (int i = 0; i < 20; i++) {
        mix(target, source, target, gpu->stream);
        CHECK(cuStreamBeginCapture_v2(gpu->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
        queue_mix(target, source, target, gpu->stream);
        usleep(1000);
        graphs[i] = end_capture();
    }
    REQUIRE(!pthread_join(thread, NULL));
    for (int i = 1; i < 20; i++) CHECK(cuGraphDestroy(graphs[i]));
    end(instantiate(graphs[0]));
}
