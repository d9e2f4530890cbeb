/* Two devices, each with its own budget. */
#include "client.h"

static Gpu *first, *second;

static void begin(void) {
    need_two_devices();
    first = gpu;
    second = enter_device(1);
}

static void end(void) {
    use_gpu(second);
    leave();
    use_gpu(first);
}

static void *oversubscribe_second(void *unused) {
    use_gpu(second);
    oversubscribe(launch_mix, gpu->stream);
    return unused;
}

CASE(device, side_by_side, "pages") {
    pthread_t thread;
    begin();
    REQUIRE(!pthread_create(&thread, NULL, oversubscribe_second, NULL));
    use_gpu(first);
    oversubscribe(launch_mix, gpu->stream);
    REQUIRE(!pthread_join(thread, NULL));
    end();
}

CASE(device, copy_between, "pages") {
    int ordinal;
    begin();
    Tensor far = filled(PIECE);
    crowd_out(gpu->stream);
    use_gpu(first);
    CHECK(cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, far.address));
    REQUIRE(ordinal == 1);
    Tensor near = filled(PIECE);
    crowd_out(gpu->stream);
    order(gpu->stream, gpu->side);
    CHECK(cuStreamSynchronize(second->stream));
    CHECK(cuMemcpyPeerAsync(near.address, first->context, far.address, second->context, MIB, gpu->stream));
    memcpy(near.expected, far.expected, MIB);
    FINISH(near);
    use_gpu(second);
    FINISH(far);
    end();
}

/* The first device works on the second's tensor, slowly, while the second wants its frames back. */
static void work_from_afar(Tensor far) {
    for (int round = 0; round < 2; round++) {
        use_gpu(second);
        crowd_out(gpu->stream);
        CHECK(cuStreamSynchronize(gpu->stream));
        use_gpu(first);
        Tensor near = filled(PIECE);
        if (round) crowd_out(gpu->stream);
        pause_stream(gpu->stream, 20);
        mix(far, near, far, gpu->stream);
        use_gpu(second);
        crowd_out(gpu->stream);
        use_gpu(first);
        FINISH(near);
    }
    use_gpu(second);
    VERIFY(far, gpu->stream);
}

CASE(device, peer_access, "pages alone") {
    begin();
    Tensor before = filled(PIECE);
    use_gpu(first);
    CHECK(cuCtxEnablePeerAccess(second->context, 0));
    use_gpu(second);
    Tensor after = filled(PIECE);
    work_from_afar(before);
    work_from_afar(after);
    release(before);
    release(after);
    end();
}

CASE(device, peer_access_to_a_pool, "pages alone") {
    CUmemoryPool pool;
    CUdeviceptr address;
    begin();
    CHECK(cuDeviceGetDefaultMemPool(&pool, 1));
    CHECK(cuMemPoolSetAccess(pool, &(CUmemAccessDesc){on_device(0).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
    CHECK(cuMemAllocAsync(&address, PIECE, gpu->stream));
    Tensor far = tensor_at(address, PIECE);
    fill(far, gpu->stream);
    work_from_afar(far);
    release(far);
    end();
}

CASE(device, peer_access_to_a_mapping, "pages alone") {
    begin();
    Tensor far = tensor_at(reserve(PIECE), PIECE);
    CUmemHandle handle = map_new(far.address, PIECE, on_device(1));
    allow(far.address, PIECE, 0);
    fill(far, gpu->stream);
    work_from_afar(far);
    unmap_and_release(far.address, PIECE, handle);
    CHECK(cuMemAddressFree(far.address, PIECE));
    free(far.expected);
    end();
}

CASE(device, peer_pointer_in_a_table, "pages hidden alone") {
    begin();
    Tensor far = filled(PIECE);
    Operands entry = operands(far, far, far);
    crowd_out(gpu->stream);
    CHECK(cuStreamSynchronize(gpu->stream));
    use_gpu(first);
    CHECK(cuCtxEnablePeerAccess(second->context, 0));
    Tensor table = tensor(sizeof entry);
    CHECK(cuMemcpyHtoDAsync_v2(table.address, &entry, sizeof entry, gpu->stream));
    pause_stream(gpu->stream, 20);
    LAUNCH(kernel("mix_table"), gpu->stream, &table.address, &(uint64_t){1});
    expect_mix(far, far, far);
    use_gpu(second);
    crowd_out(gpu->stream);
    CHECK(cuStreamSynchronize(first->stream));
    FINISH(far);
    use_gpu(first);
    release(table);
    end();
}
