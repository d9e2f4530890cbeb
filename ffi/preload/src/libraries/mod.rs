//! Calls of cuBLAS and cuDNN: each is named in the log and the trace, and passed on unchanged.
//!
//! Every argument of the functions in the [`table`] is an integer or a pointer, and each returns a
//! status, so one body serves them all and no signature is spelled out.

mod function;
mod gemm;
mod operands;
mod table;

use std::ffi::{CStr, c_void};

/// Whether `name` is in the table although no library in `caller`'s reach defines it.
pub fn is_only_ours(name: &CStr, caller: *const c_void) -> bool {
    name.to_bytes().starts_with(b"cu")
        && (table::FUNCTIONS.iter()).any(|it| it.name == name && it.look_up(caller).is_none())
}
