//! Memory that stays with the driver, but that kernels can read addresses from.

use std::ffi::c_void;

use crate::driver::{Context, Result};
use crate::interpose::{Call, Real};
use crate::paged::{self, Foreign};
use crate::work::span;

pub fn note(address: u64, bytes: usize, kind: Foreign) -> Result {
    paged::add_foreign(span(address, bytes), kind, Context::current()?);
    Ok(())
}

/// Passed on as it came: the host can write it at any time, so it is opaque to us.
pub unsafe fn allocate_managed(call: &Call<impl Real>, address: *mut u64, bytes: usize) -> Result {
    call.forward()?;
    // SAFETY: the driver has just written it.
    note(unsafe { *address }, bytes, Foreign::Opaque)
}

pub unsafe fn allocate_pinned(
    call: &Call<impl Real>,
    address: *mut *mut c_void,
    bytes: usize,
) -> Result {
    call.forward()?;
    // SAFETY: the driver has just written it.
    note(unsafe { *address } as u64, bytes, Foreign::Host)
}

pub fn register_pinned(call: &Call<impl Real>, address: *mut c_void, bytes: usize) -> Result {
    call.forward()?;
    note(address as u64, bytes, Foreign::Host)
}

pub fn release_pinned(call: &Call<impl Real>, address: *mut c_void) -> Result {
    // First, so that no other thread reads it once it is gone.
    paged::remove_foreign(address as u64);
    call.forward()
}
