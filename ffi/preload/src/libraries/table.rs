//! The cuBLAS and cuDNN functions that we stand in for.

use super::gemm::{Element::*, Layout};

functions! {
    // Name, number of arguments, and where a GEMM's operands are among them.
    cublasHgemm 14 Some(Layout::plain(Bytes(2)));
    cublasSgemm_v2 14 Some(Layout::plain(Bytes(4)));
    cublasDgemm_v2 14 Some(Layout::plain(Bytes(8)));
    cublasCgemm_v2 14 Some(Layout::plain(Bytes(8)));
    cublasZgemm_v2 14 Some(Layout::plain(Bytes(16)));
    cublasSgemmEx 17 Some(Layout::plain(Named));
    cublasGemmEx 19 Some(Layout::plain(Named));
    cublasHgemmStridedBatched 18 Some(Layout::strided(Bytes(2)));
    cublasSgemmStridedBatched 18 Some(Layout::strided(Bytes(4)));
    cublasDgemmStridedBatched 18 Some(Layout::strided(Bytes(8)));
    cublasCgemmStridedBatched 18 Some(Layout::strided(Bytes(8)));
    cublasZgemmStridedBatched 18 Some(Layout::strided(Bytes(16)));
    cublasGemmStridedBatchedEx 23 Some(Layout::strided(Named));
    cublasLtMatmul 16 None;
    cudnnCreate 1 None;
    cudnnBackendExecute 3 None;
    cudnnConvolutionForward 13 None;
    cudnnConvolutionBackwardData 13 None;
    cudnnConvolutionBackwardFilter 13 None;
}
