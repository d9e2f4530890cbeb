//! The memory tracker: which host objects exist, and whether the host or the device has their data.

mod residence;
mod table;

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use crate::opencl::DeviceCopy;
use crate::{Error, Result, stdout};
use residence::Hint;
use table::Entry;

pub(crate) type Object = residence::Residence<DeviceCopy>;
pub(crate) type Held<'a> = residence::Held<'a, DeviceCopy>;

/// 2^15 hints of 8 bytes are 256 KiB, of which only the pages in use become resident.
const HINT_BITS: u32 = 15;
static HINTS: [Hint; 1 << HINT_BITS] = [const { Hint(AtomicUsize::new(0)) }; 1 << HINT_BITS];

/// A number of `bits` bits. Fibonacci hashing spreads evenly spaced addresses evenly.
#[inline]
fn spread(address: usize, bits: u32) -> usize {
    address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - bits)
}

#[inline]
fn hint(address: usize) -> &'static Hint {
    &HINTS[spread(address, HINT_BITS)]
}

/// Starts tracking an object on the host. Does nothing if `host` is tracked already.
pub fn track(host: *mut c_void, size: usize) -> Result {
    table::insert(host.expose_provenance(), size);
    Ok(())
}

/// Stops tracking an object, and discards its data on the device.
pub fn untrack(host: *mut c_void) -> Result {
    match table::remove(host.addr()) {
        Some(Entry::HostOnly { .. }) => {}
        Some(Entry::Shared(object)) => hold(&object)?.untrack(),
        None => warn_of_unknown(host),
    }
    Ok(())
}

#[cold]
fn warn_of_unknown(host: *mut c_void) {
    // C++ streams print the null pointer as a bare zero.
    let id = if host.is_null() {
        "0".into()
    } else {
        format!("{host:p}")
    };
    stdout::print(format!(
        "WARNING: Trying to remove ID {id} not present in the MemTracker Table\n"
    ));
}

/// Makes the object at `host` current there, and returns `host`.
///
/// # Safety
/// If the object is on the device, `host` must be writable for `size` bytes and for as many of its
/// tracked bytes as kernels were given.
pub unsafe fn request(host: *mut c_void, size: usize) -> Result<*mut c_void> {
    let entry = table::request(host.addr()).ok_or_else(|| not_tracked(host.addr()))?;
    if let Entry::Shared(object) = entry {
        // A short request still brings everything back, or the rest would be lost with the copy.
        let limit = size.max(object.size);
        // SAFETY: the caller's promise.
        hold(&object)?.bring_to_host(|copy| unsafe { copy.download(host.cast(), limit) })?;
    }
    Ok(host)
}

/// [`request`], if the object is known to be on the host. It takes one load.
#[inline]
pub fn request_quickly(host: *mut c_void) -> Option<*mut c_void> {
    hint(host.addr()).vouches_for(host.addr()).then_some(host)
}

pub(crate) fn find(address: usize) -> Result<Arc<Object>> {
    table::share(address).ok_or_else(|| not_tracked(address))
}

pub(crate) fn hold(object: &Object) -> Result<Held<'_>> {
    object.hold().ok_or_else(|| not_tracked(object.address))
}

fn not_tracked(address: usize) -> Error {
    Error::new(format!("{address:#x} is not the start of a tracked object"))
        .worded("Requesting memory not present in Table")
}
