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

int cudnnCreate(void **handle) { return BLAS_VERSION; }
