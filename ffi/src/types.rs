//! Argument types that C spells differently from Rust.

use std::ffi::{CStr, c_char, c_int};

/// A C `bool`. LLVM passes it as one bit and leaves the others undefined.
#[repr(transparent)]
pub struct Flag(u8);

impl Flag {
    pub(crate) fn is_set(&self) -> bool {
        self.0 & 1 != 0
    }
}

/// HPVM's target. Its values differ between releases, and compilers only ever pass the GPU's.
#[repr(transparent)]
pub struct Target(c_int);

/// # Safety
/// `text` must be null, or a C string that outlives the result.
pub(crate) unsafe fn text<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}
