//! Memory that stays with the driver, but that kernels can read addresses from.

use std::ffi::c_void;
use std::ops::Range;

use crate::driver::{Context, Result};
use crate::interpose::{Call, Real};
use crate::paged::{self, Foreign};
use crate::work::span;

/// The context is asked for first, so that nothing can fail once the driver has given the memory.
fn acquire(call: &Call<impl Real>, kind: Foreign, range: impl FnOnce() -> Range<u64>) -> Result {
    let context = Context::current()?;
    call.forward()?;
    paged::add_foreign(range(), kind, context);
    Ok(())
}

/// Passed on as it came: the host can write it at any time, so it is opaque to us.
pub unsafe fn allocate_managed(call: &Call<impl Real>, address: *mut u64, bytes: usize) -> Result {
    // SAFETY: the driver has written it by then.
    acquire(call, Foreign::Opaque, || span(unsafe { *address }, bytes))
}

pub unsafe fn allocate_pinned(
    call: &Call<impl Real>,
    address: *mut *mut c_void,
    bytes: usize,
) -> Result {
    // SAFETY: the driver has written it by then.
    let range = || span(unsafe { *address } as u64, bytes);
    acquire(call, Foreign::Host, range)
}

pub fn register_pinned(call: &Call<impl Real>, address: *mut c_void, bytes: usize) -> Result {
    acquire(call, Foreign::Host, || span(address as u64, bytes))
}

pub fn release_pinned(call: &Call<impl Real>, address: *mut c_void) -> Result {
    // First, so that no other thread reads it once it is gone.
    paged::remove_foreign(address as u64);
    call.forward()
}
