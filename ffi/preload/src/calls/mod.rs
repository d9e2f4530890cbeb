//! The bodies of the hooks. Each reads a driver call's arguments and passes plain data on.
//!
//! An `unsafe fn` here asks of its pointers exactly what `cuda.h` asks for the call that it serves.

mod call;
pub mod context;
pub mod event;
pub mod foreign;
pub mod graph;
pub mod graph_memory;
pub mod images;
pub mod kernel_attributes;
pub mod launch;
pub mod memory;
pub mod pointers;
pub mod pool;
pub mod relayed;
pub mod sharing;
pub mod stream;
pub mod transfer;
pub mod virtual_memory;

use cuda_sys_shim::cuda::CUDA_ERROR_INVALID_VALUE;

pub use call::{Call, Real};

use crate::driver::Result;

/// An output of the call; the driver refuses a null one, and so do we.
unsafe fn required<'a, T>(pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: the program passes null or a place for the result.
    unsafe { pointer.as_mut() }.ok_or(CUDA_ERROR_INVALID_VALUE)
}

/// An array that the call reads. A null one is left for the driver to refuse.
unsafe fn listed<'a, T>(items: *const T, count: usize) -> &'a [T] {
    if items.is_null() {
        &[]
    } else {
        // SAFETY: the program passes null or `count` items.
        unsafe { std::slice::from_raw_parts(items, count) }
    }
}
