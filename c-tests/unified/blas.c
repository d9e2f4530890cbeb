/* See blas.h. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include "blas.h"

int cublasSgemm_v2(Multiply *handle, int transa, int transb, int m, int n, int k, const float *alpha, const float *a,
                   int lda, const float *b, int ldb, const float *beta, float *c, int ldc) {
    handle(a, b, c);
    return ldc == m ? BLAS_VERSION : -1;
}

int cublasGemmStridedBatchedEx(Multiply *handle, int transa, int transb, int m, int n, int k, const void *alpha,
                               const void *a, int a_type, int lda, long long a_stride, const void *b, int b_type,
                               int ldb, long long b_stride, const void *beta, void *c, int c_type, int ldc,
                               long long c_stride, int batch, int compute_type, int algorithm) {
    handle(a, b, c);
    return compute_type == LAST_BUT_ONE && algorithm == LAST ? BLAS_VERSION : -1;
}

int cublasLtMatrixLayoutGetAttribute(const Layout *layout, int attribute, void *output, size_t bytes, size_t *written) {
    enum { TYPE = 0, BATCH_COUNT = 5, STRIDED_BATCH_OFFSET = 6, INVALID_VALUE = 7 };
    if (bytes != (attribute == STRIDED_BATCH_OFFSET ? 8 : 4)) return INVALID_VALUE;
    if (attribute == STRIDED_BATCH_OFFSET) *(long long *)output = layout->stride;
    else *(int *)output = attribute == TYPE ? layout->type : attribute == BATCH_COUNT ? layout->batch : 0;
    return *written = bytes, 0;
}

int cublasLtMatmul(Multiply *handle, void *operation, const void *alpha, const void *a, Layout *a_layout, const void *b,
                   Layout *b_layout, const void *beta, const void *c, Layout *c_layout, void *d, Layout *d_layout,
                   const void *algorithm, void *workspace, size_t workspace_bytes, void *stream) {
    handle(a, b, d);
    return BLAS_VERSION;
}

int cudnnCreate(void **handle) { return BLAS_VERSION; }
