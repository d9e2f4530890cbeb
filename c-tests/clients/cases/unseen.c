/* Kernels whose pointers nothing can see. They are right while their pages are mapped, and fault
 * otherwise. */
#include "client.h"

#include "../../unified/blas.h"

/* The fresh block shares a page with one that is in use, and no launch ever names it. */
CASE(unseen, write_to_a_mapped_page_is_kept, "pages alone") {
    crowd_out(gpu->stream);
    Tensor used = filled(4096), spacer = tensor(MIB / 2), fresh = tensor(MIB / 4);
    fill_unseen(fresh, gpu->stream);
    CHECK(cuStreamSynchronize(gpu->stream));
    crowd_out(gpu->stream);
    FINISH(fresh);
    FINISH(used);
    release(spacer);
}

/* The reader is still queued when its input has long been dropped, and the page has left and come back. */
CASE(unseen, input_dropped_while_its_reader_waits, "special") {
    void (*created)(CUdeviceptr, size_t) = dlsym(RTLD_DEFAULT, "fromFrameworkMalloc");
    void (*dropped)(CUdeviceptr) = dlsym(RTLD_DEFAULT, "fromFrameworkFree");
    Tensor segment = tensor(PIECE), input = slice(segment, 0, MIB), output = slice(segment, 2 * MIB, MIB);
    created(input.address, MIB), created(output.address, MIB);
    fill(input, gpu->stream), fill(output, gpu->stream);
    for (int i = 0; i < 3; i++) crowd_out(gpu->stream), pause_stream(gpu->stream, 0), mix_unseen(slice(input, 0, 0), input, input, gpu->stream);
    CHECK(cuStreamSynchronize(gpu->stream));
    pause_stream(gpu->side, 2000);
    mix_unseen(output, input, output, gpu->side);
    dropped(input.address);
    for (int i = 0; i < 80; i++) CHECK(cuMemsetD8Async(output.address + MIB, 0, 4, gpu->stream));
    for (size_t i = 0; i < 3 * 12; i++) CHECK(cuMemcpyDtoDAsync_v2(gpu->ballast[i % 12], gpu->ballast[i % 12], 4, gpu->stream));
    CHECK(cuMemsetD8Async(output.address + MIB, 0, 4, gpu->stream));
    order(gpu->side, gpu->stream);
    VERIFY(output, gpu->stream);
    release(segment);
}

CASE(unseen, evicted_operands, "special") {
    Tensor target = filled(PIECE), source = filled(PIECE);
    for (int round = 0; round < 4; round++) {
        fill(target, gpu->stream), fill(source, gpu->stream);
        if (round == 3) crowd_out(gpu->stream);
        if (round > 0) mix_unseen(target, source, target, gpu->stream);
        CHECK(cuStreamSynchronize(gpu->stream));
        if (round == 0) crowd_out(gpu->stream);
    }
    FINISH(target);
    FINISH(source);
}

static Tensor first, second;

/* Like cuBLAS's own, this kernel finds the second matrix of each batch by a stride. */
static void multiply(const void *a, const void *b, const void *c) {
    (void)a, (void)b, (void)c;
    mix_unseen(first, second, first, gpu->stream);
}

CASE(unseen, batch_that_strides_into_another_block, "special") {
    void *blas = dlopen(getenv("STAND_IN_BLAS"), RTLD_NOW | RTLD_GLOBAL);
    __typeof__(cublasGemmStridedBatchedEx) *gemm = dlsym(RTLD_DEFAULT, "cublasGemmStridedBatchedEx");
    __typeof__(cublasLtMatmul) *matmul = dlsym(RTLD_DEFAULT, "cublasLtMatmul");
    second = filled(PIECE);
    Tensor base = filled(PIECE);
    first = filled(PIECE);
    void *start = (void *)base.address;
    Layout read = {R_16F, 2, (int64_t)(second.address - base.address) / 2};
    Layout written = {R_32F, 2, (int64_t)(first.address - base.address) / 4};
    for (int round = 0; blas && round < 4; round++) {
        crowd_out(gpu->stream);
        if (round % 2) matmul(multiply, NULL, NULL, start, &read, start, &read, NULL, start, &written, start, &written, NULL, NULL, 0, NULL);
        else gemm(multiply, 0, 0, 8, 8, 8, NULL, start, R_16F, 8, read.stride, start, R_16F, 8, 0, NULL, start, R_32F, 8, written.stride, 2, 0, 0);
    }
    FINISH(first);
    FINISH(second);
    FINISH(base);
}
