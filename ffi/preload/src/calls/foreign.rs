//! Memory that stays with the driver, but that kernels can read addresses from.

use std::ffi::c_void;
use std::ops::Range;

use cuda_sys_shim::cuda::*;

use super::call::{Call, Real};
use crate::blocks::span;
use crate::driver::{Context, Result, insist, output};
use crate::paged::{self, Foreign};

/// The context is asked for first, so that nothing can fail once the driver has given the memory.
fn acquire(call: &Call<impl Real>, kind: Foreign, range: impl FnOnce() -> Range<u64>) -> Result {
    let context = Context::current()?.owner_of_memory();
    call.forward()?;
    let range = range();
    if kind == Foreign::Host
        && let Some(alias) = device_alias(range.start)
    {
        let bytes = (range.end - range.start) as usize;
        paged::add_foreign(span(alias, bytes), Foreign::Unbounded, context);
    }
    paged::add_foreign(range, kind, context);
    Ok(())
}

/// Where kernels see pinned memory, if not where the host does. Write-combined memory is like that.
fn device_alias(host: u64) -> Option<u64> {
    // SAFETY: the driver only looks the address up, and `output` supplies the other pointer.
    let ask = || output(|alias| unsafe { cuMemHostGetDevicePointer_v2(alias, host as _, 0) });
    insist(ask).ok().filter(|&alias| alias != host)
}

/// Passed on as it came: the host can write it at any time, so work that is given it is unbounded.
pub unsafe fn allocate_managed(call: &Call<impl Real>, address: *mut u64, bytes: usize) -> Result {
    acquire(call, Foreign::Unbounded, || {
        // SAFETY: the driver has written it by then.
        span(unsafe { *address }, bytes)
    })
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

pub fn register_pinned(
    call: &Call<impl Real>,
    address: *mut c_void,
    bytes: usize,
    flags: u32,
) -> Result {
    // Reading another device's registers can change them.
    let kind = match flags & CU_MEMHOSTREGISTER_IOMEMORY {
        0 => Foreign::Host,
        _ => Foreign::Unbounded,
    };
    acquire(call, kind, || span(address as u64, bytes))
}

pub fn release_pinned(call: &Call<impl Real>, address: *mut c_void) -> Result {
    // First, so that no other thread reads it once it is gone.
    paged::remove_foreign(address as u64);
    if let Some(alias) = device_alias(address as u64) {
        paged::remove_foreign(alias);
    }
    call.forward()
}

/// Device memory from another process or another API.
pub unsafe fn import(call: &Call<impl Real>, address: *mut u64) -> Result {
    acquire(call, Foreign::Device, || {
        // SAFETY: the driver has written it by then.
        let (address, mut start) = (unsafe { *address }, 0);
        // SAFETY: both outputs are locals.
        let bytes = output(|bytes| unsafe { cuMemGetAddressRange_v2(&mut start, bytes, address) });
        bytes.map_or(0..0, |bytes| address..span(start, bytes).end)
    })
}
