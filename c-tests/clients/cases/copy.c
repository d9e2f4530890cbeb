/* Every copy and fill, each on memory that has just been pushed off the device, and each covering
 * only part of it, so that the rest has to survive. */
#include "client.h"

enum { SIZE = 2 * PIECE, FROM = 1028, TO = 2 * MIB + 4, BYTES = 3 * MIB };
enum { PITCH = 4096, WIDTH = 1000, ROWS = 300, LAYER_ROWS = 400, LAYERS = 4 };

static Tensor source, target;

static void begin(void) {
    source = filled(SIZE);
    target = filled(SIZE);
    crowd_out(gpu->stream);
    CHECK(cuCtxSynchronize());
}

/* Checks one call's effect, and sets the stage for the next. */
static void next(void) {
    CHECK(cuCtxSynchronize());
    VERIFY(target, gpu->stream);
    fill(target, gpu->stream);
    crowd_out(gpu->stream);
    CHECK(cuCtxSynchronize());
}

static void end(void) {
    FINISH(source);
    FINISH(target);
}

static char *model(Tensor tensor, size_t offset) { return (char *)tensor.expected + offset; }

static void copied(CUresult status, size_t width, int rows, int layers) {
    CHECK(status);
    for (int layer = 0; layer < layers; layer++)
        for (int row = 0; row < rows; row++) {
            size_t offset = (layer * LAYER_ROWS + row) * PITCH;
            memcpy(model(target, TO + offset), model(source, FROM + offset), width);
        }
    next();
}

/* The value's bytes are all 0x5a, whatever its width. */
static void set(CUresult status, size_t width, int rows) {
    CHECK(status);
    for (int row = 0; row < rows; row++) memset(model(target, TO + row * PITCH), 0x5a, width);
    next();
}

CASE(copy, between_device_addresses, "pages") {
    begin();
    CUdeviceptr to = target.address + TO, from = source.address + FROM;
    copied(cuMemcpy(to, from, BYTES), BYTES, 1, 1);
    copied(cuMemcpyAsync(to, from, BYTES, gpu->side), BYTES, 1, 1);
    copied(cuMemcpyDtoD_v2(to, from, BYTES), BYTES, 1, 1);
    copied(cuMemcpyDtoDAsync_v2(to, from, BYTES, gpu->side), BYTES, 1, 1);
    copied(cuMemcpyPeer(to, gpu->context, from, gpu->context, BYTES), BYTES, 1, 1);
    copied(cuMemcpyPeerAsync(to, gpu->context, from, gpu->context, BYTES, gpu->side), BYTES, 1, 1);
    if (cuMemcpyBatchAsync_v2) {
        CUmemcpyAttributes attributes = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
        CUdeviceptr targets[] = {to, to + MIB}, sources[] = {from, from + MIB};
        size_t sizes[] = {MIB, BYTES - MIB}, first = 0;
        copied(cuMemcpyBatchAsync_v2(targets, sources, sizes, 2, &attributes, &first, 1, gpu->side), BYTES, 1, 1);
    }
    end();
}

CASE(copy, to_and_from_the_host, "pages") {
    begin();
    char *staging = pinned(SIZE);
    CHECK(cuMemcpyDtoHAsync_v2(staging, source.address, SIZE, gpu->side));
    crowd_out(gpu->stream);
    CHECK(cuStreamSynchronize(gpu->side));
    COMPARE(source, (uint32_t *)staging);
    copied(cuMemcpyHtoDAsync_v2(target.address + TO, staging + FROM, BYTES, gpu->side), BYTES, 1, 1);
    copied(cuMemcpyHtoDAsync_v2(target.address + TO, model(source, FROM), BYTES, gpu->side), BYTES, 1, 1);
    copied(cuMemcpyHtoD_v2(target.address + TO, model(source, FROM), BYTES), BYTES, 1, 1);
    copied(cuMemcpy(target.address + TO, (CUdeviceptr)model(source, FROM), 3), 3, 1, 1);
    CHECK(cuMemcpyDtoH_v2(staging, target.address, SIZE));
    COMPARE(target, (uint32_t *)staging);
    CHECK(cuMemFreeHost(staging));
    end();
}

CASE(copy, rectangles_and_boxes, "pages") {
    begin();
    CUDA_MEMCPY2D flat = {
        .src = {.xInBytes = FROM, .memoryType = CU_MEMORYTYPE_DEVICE, .device = source.address, .pitch = PITCH},
        .dst = {.xInBytes = TO % PITCH, .y = TO / PITCH, .memoryType = CU_MEMORYTYPE_DEVICE, .device = target.address, .pitch = PITCH},
        .widthInBytes = WIDTH,
        .height = 3 * ROWS,
    };
    copied(cuMemcpy2D_v2(&flat), WIDTH, 3 * ROWS, 1);
    copied(cuMemcpy2DUnaligned_v2(&flat), WIDTH, 3 * ROWS, 1);
    copied(cuMemcpy2DAsync_v2(&flat, gpu->side), WIDTH, 3 * ROWS, 1);
    CUDA_MEMCPY3D box = {
        .src = {.xInBytes = FROM, .memoryType = CU_MEMORYTYPE_DEVICE, .device = source.address, .pitch = PITCH, .height = LAYER_ROWS},
        .dst = {.xInBytes = TO % PITCH, .y = TO / PITCH - LAYER_ROWS, .z = 1, .memoryType = CU_MEMORYTYPE_DEVICE,
                .device = target.address, .pitch = PITCH, .height = LAYER_ROWS},
        .widthInBytes = WIDTH,
        .height = ROWS / 2,
        .depth = LAYERS,
    };
    copied(cuMemcpy3D_v2(&box), WIDTH, ROWS / 2, LAYERS);
    copied(cuMemcpy3DAsync_v2(&box, gpu->side), WIDTH, ROWS / 2, LAYERS);
    box.src.context = box.dst.context = gpu->context;
    copied(cuMemcpy3DPeer(&box), WIDTH, ROWS / 2, LAYERS);
    copied(cuMemcpy3DPeerAsync(&box, gpu->side), WIDTH, ROWS / 2, LAYERS);
    end();
}

CASE(copy, fills, "pages") {
    begin();
    CUdeviceptr to = target.address + TO;
    set(cuMemsetD8_v2(to, 0x5a, BYTES), BYTES, 1);
    set(cuMemsetD16_v2(to, 0x5a5a, BYTES / 2), BYTES, 1);
    set(cuMemsetD32_v2(to, 0x5a5a5a5a, BYTES / 4), BYTES, 1);
    set(cuMemsetD8Async(to, 0x5a, BYTES, gpu->side), BYTES, 1);
    set(cuMemsetD16Async(to, 0x5a5a, BYTES / 2, gpu->side), BYTES, 1);
    set(cuMemsetD32Async(to, 0x5a5a5a5a, BYTES / 4, gpu->side), BYTES, 1);
    CHECK(cuStreamWriteValue64_v2(gpu->side, to + 4, 0x5a5a5a5a5a5a5a5a, 0));
    memset(model(target, TO + 4), 0x5a, 8);
    next();
    end();
}

/* The rows span a whole page, which is still not overwritten whole. */
CASE(copy, fills_of_rows, "pages") {
    begin();
    CUdeviceptr to = target.address + TO;
    int rows = (SIZE - TO) / PITCH + 1;
    set(cuMemsetD2D8_v2(to, PITCH, 0x5a, WIDTH, rows), WIDTH, rows);
    set(cuMemsetD2D16_v2(to, PITCH, 0x5a5a, WIDTH / 2, rows), WIDTH, rows);
    set(cuMemsetD2D32_v2(to, PITCH, 0x5a5a5a5a, WIDTH / 4, rows), WIDTH, rows);
    set(cuMemsetD2D8Async(to, PITCH, 0x5a, WIDTH, rows, gpu->side), WIDTH, rows);
    set(cuMemsetD2D16Async(to, PITCH, 0x5a5a, WIDTH / 2, rows, gpu->side), WIDTH, rows);
    set(cuMemsetD2D32Async(to, PITCH, 0x5a5a5a5a, WIDTH / 4, rows, gpu->side), WIDTH, rows);
    end();
}

CASE(copy, larger_than_the_budget, "pages") {
    size_t bytes = BUDGET + PIECE;
    source = tensor(bytes);
    target = tensor(bytes);
    expect_fill(source, 1);
    CHECK(cuMemcpyHtoDAsync_v2(source.address, source.expected, bytes, gpu->stream));
    CHECK(cuMemsetD8Async(target.address, 0, bytes, gpu->stream));
    CHECK(cuMemcpyDtoDAsync_v2(target.address, source.address, bytes, gpu->stream));
    expect_fill(target, 1);
    end();
}

/* The driver refuses it, so the target's old contents are still wanted. */
CASE(copy, refused_copy_changes_nothing, "pages") {
    begin();
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemcpyDtoDAsync_v2(target.address, 0, SIZE, gpu->side));
    CHECK(cuMemcpyDtoDAsync_v2(target.address, source.address, 0, gpu->side));
    next();
    end();
}
