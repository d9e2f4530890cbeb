/* A stand-in for cuBLAS and cuDNN. Its "handle" is the function that does the multiplying, and
 * each call returns the library's version, so that a test can tell which copy it reached. */
#pragma once

#include <stddef.h>

#ifndef BLAS_VERSION
#define BLAS_VERSION 12
#endif

enum { R_32F = 0, R_16F = 2, LAST_BUT_ONE = 68, LAST = 99 };
typedef void Multiply(const void *a, const void *b, const void *c);

int cublasSgemm_v2(Multiply *handle, int transa, int transb, int m, int n, int k, const float *alpha, const float *a,
                   int lda, const float *b, int ldb, const float *beta, float *c, int ldc);
int cublasGemmStridedBatchedEx(Multiply *handle, int transa, int transb, int m, int n, int k, const void *alpha,
                               const void *a, int a_type, int lda, long long a_stride, const void *b, int b_type,
                               int ldb, long long b_stride, const void *beta, void *c, int c_type, int ldc,
                               long long c_stride, int batch, int compute_type, int algorithm);

/* What a `cublasLtMatrixLayout_t` points to here. */
typedef struct { int type, batch; long long stride; } Layout;
int cublasLtMatrixLayoutGetAttribute(const Layout *layout, int attribute, void *output, size_t bytes, size_t *written);
int cublasLtMatmul(Multiply *handle, void *operation, const void *alpha, const void *a, Layout *a_layout, const void *b,
                   Layout *b_layout, const void *beta, const void *c, Layout *c_layout, void *d, Layout *d_layout,
                   const void *algorithm, void *workspace, size_t workspace_bytes, void *stream);
int cudnnCreate(void **handle);
