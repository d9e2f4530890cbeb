//! The cuBLAS and cuDNN functions that we stand in for.

use super::function::{Function, serve};
use super::gemm::{Element::*, Layout};
use super::operands::Operands::*;

macro_rules! functions {
    ($($name:ident $arguments:literal $operands:expr;)*) => {
        pub(super) static FUNCTIONS: &[&Function] = &[$(&$name::FUNCTION),*];

        $(#[allow(non_snake_case)]
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            pub static FUNCTION: Function = Function {
                name: match std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                },
                arguments: $arguments,
                operands: $operands,
                targets: ulms_core::block_map::BlockMap::new(),
            };

            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name() {
                std::arch::naked_asm!(
                    ".cfi_startproc",
                    "push r9", "push r8", "push rcx", "push rdx", "push rsi", "push rdi",
                    "mov rdi, rsp",
                    "lea rsi, [rip + {function}]",
                    "sub rsp, 8",
                    ".cfi_adjust_cfa_offset 56",
                    "call {serve}",
                    "add rsp, 56",
                    ".cfi_adjust_cfa_offset -56",
                    "ret",
                    ".cfi_endproc",
                    function = sym FUNCTION,
                    serve = sym serve,
                )
            }
        })*
    };
}

functions! {
    // Name, number of arguments, and where its operands are among them.
    cublasHgemm 14 Gemm(Layout::plain(Bytes(2)));
    cublasSgemm_v2 14 Gemm(Layout::plain(Bytes(4)));
    cublasDgemm_v2 14 Gemm(Layout::plain(Bytes(8)));
    cublasCgemm_v2 14 Gemm(Layout::plain(Bytes(8)));
    cublasZgemm_v2 14 Gemm(Layout::plain(Bytes(16)));
    cublasSgemmEx 17 Gemm(Layout::plain(Named));
    cublasGemmEx 19 Gemm(Layout::plain(Named));
    cublasHgemmStridedBatched 18 Gemm(Layout::strided(Bytes(2)));
    cublasSgemmStridedBatched 18 Gemm(Layout::strided(Bytes(4)));
    cublasDgemmStridedBatched 18 Gemm(Layout::strided(Bytes(8)));
    cublasCgemmStridedBatched 18 Gemm(Layout::strided(Bytes(8)));
    cublasZgemmStridedBatched 18 Gemm(Layout::strided(Bytes(16)));
    cublasGemmStridedBatchedEx 23 Gemm(Layout::strided(Named));
    cublasCgemm3mStridedBatched 18 Gemm(Layout::strided(Bytes(8)));
    cublasSgemvStridedBatched 16 Gemv(4, 4);
    cublasDgemvStridedBatched 16 Gemv(8, 8);
    cublasCgemvStridedBatched 16 Gemv(8, 8);
    cublasZgemvStridedBatched 16 Gemv(16, 16);
    cublasHSHgemvStridedBatched 16 Gemv(2, 2);
    cublasHSSgemvStridedBatched 16 Gemv(2, 4);
    cublasTSTgemvStridedBatched 16 Gemv(2, 2);
    cublasTSSgemvStridedBatched 16 Gemv(2, 4);
    cublasHgemmStridedBatched_64 18 Gemm(Layout::strided(Bytes(2)));
    cublasSgemmStridedBatched_64 18 Gemm(Layout::strided(Bytes(4)));
    cublasDgemmStridedBatched_64 18 Gemm(Layout::strided(Bytes(8)));
    cublasCgemmStridedBatched_64 18 Gemm(Layout::strided(Bytes(8)));
    cublasZgemmStridedBatched_64 18 Gemm(Layout::strided(Bytes(16)));
    cublasGemmStridedBatchedEx_64 23 Gemm(Layout::strided(Named));
    cublasCgemm3mStridedBatched_64 18 Gemm(Layout::strided(Bytes(8)));
    cublasSgemvStridedBatched_64 16 Gemv(4, 4);
    cublasDgemvStridedBatched_64 16 Gemv(8, 8);
    cublasCgemvStridedBatched_64 16 Gemv(8, 8);
    cublasZgemvStridedBatched_64 16 Gemv(16, 16);
    cublasHSHgemvStridedBatched_64 16 Gemv(2, 2);
    cublasHSSgemvStridedBatched_64 16 Gemv(2, 4);
    cublasTSTgemvStridedBatched_64 16 Gemv(2, 2);
    cublasTSSgemvStridedBatched_64 16 Gemv(2, 4);
    cublasLtMatmul 16 Described;
    cudnnCreate 1 Unknown;
    cudnnBackendExecute 3 Unknown;
    cudnnConvolutionForward 13 Unknown;
    cudnnConvolutionBackwardData 13 Unknown;
    cudnnConvolutionBackwardFilter 13 Unknown;
}
