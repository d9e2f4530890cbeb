//! The private table through which CUDA 11 runtimes load modules. No header describes it.

use std::ffi::{c_char, c_void};

use cuda_sys_shim::cuda::*;

use super::{give, take, text};
use crate::driver::Export;
use crate::valid;

pub const TABLE: &[Export] = &[describe!(cuGetExportTable, 3000)];

const RUNTIMES_ID: [u8; 16] = 0x6bd5fb6c_5bf4_e74a_8987_d93912fd9df9_u128.to_be_bytes();

/// How `nvcc` registers an image.
#[derive(Clone, Copy)]
#[repr(C)]
struct Wrapper {
    magic_and_version: u64,
    image: *const c_char,
}

/// Its size, and then entries 1 to 9. It is read-only once the library is loaded.
#[repr(C)]
struct RuntimesTable {
    bytes: usize,
    first: unsafe extern "C" fn(*mut CUmodule, *const Wrapper) -> CUresult,
    others: [usize; 4],
    sixth: unsafe extern "C" fn(*mut CUmodule, *const Wrapper) -> CUresult,
    seventh: usize,
    eighth: unsafe extern "C" fn(*const c_char, *mut CUmodule) -> CUresult,
    ninth: usize,
}

static RUNTIMES_TABLE: RuntimesTable = RuntimesTable {
    bytes: size_of::<RuntimesTable>(),
    first: load_wrapped,
    others: [0; 4],
    sixth: load_wrapped,
    seventh: 0,
    eighth: load_bare,
    ninth: 0,
};

export!(cuGetExportTable(table: *mut *const c_void, id: *const [u8; 16]) 3000, |_, table, id| {
    valid([RUNTIMES_ID, *b"a stranger's one"].contains(&take(id)?))?;
    give(table, || Ok((&raw const RUNTIMES_TABLE).cast()))
});

unsafe extern "C" fn load_wrapped(module: *mut CUmodule, wrapper: *const Wrapper) -> CUresult {
    // SAFETY: the caller passes a wrapper and a place for the module.
    unsafe { take(wrapper).map_or_else(|error| error, |it| load_bare(it.image, module)) }
}

unsafe extern "C" fn load_bare(image: *const c_char, module: *mut CUmodule) -> CUresult {
    // SAFETY: the caller passes PTX and a place for the module.
    describe!(load_bare, 3000).enter(format_args!(""), &|call| unsafe {
        give(module, || call.load_module(text(image)?))
    })
}
