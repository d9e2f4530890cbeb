//! Generated CUDA and OpenCL declarations, loaded at run time.
//!
//! Nothing here links to a vendor's library, so building needs no toolkit and no libclang.
//! `cuda-sys-shim/regenerate` rewrites the files in `generated`.

pub mod cuda;
mod entry;
pub mod opencl;

pub use entry::{Entry, Resolver, set_resolver};
