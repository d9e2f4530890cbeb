//! The program's own virtual memory calls.

use std::ffi::c_void;

use cuda_sys_shim::cuda::*;
use ulms_core::arena::GRANULE;

use super::call::{Call, Real};
use super::{memory, required};
use crate::blocks::span;
use crate::driver::{Context, Result};
use crate::origins::is_for_communication;
use crate::paged::{self, mappings};

type Handle = CUmemGenericAllocationHandle;

/// The current context, if the request is well formed and one that we serve. The driver gets the rest.
fn served(bytes: usize, flags: u64) -> Result<Option<Context>> {
    let is_plain = bytes > 0 && (bytes as u64).is_multiple_of(GRANULE) && flags == 0;
    Ok(memory::served_context()?.filter(|_| is_plain && !is_for_communication()))
}

pub unsafe fn reserve(
    call: &Call<impl Real>,
    address: *mut u64,
    bytes: usize,
    alignment: usize,
    flags: u64,
) -> Result {
    let is_valid = !address.is_null() && (alignment == 0 || alignment.is_power_of_two());
    let context = served(bytes, flags)?.filter(|_| is_valid);
    let Some(start) =
        context.and_then(|context| mappings::reserve(context, bytes as u64, alignment as u64))
    else {
        return call.forward();
    };
    // SAFETY: the program's output, which is not null.
    unsafe { *address = start };
    Ok(())
}

pub fn unreserve(call: &Call<impl Real>, address: u64, bytes: usize) -> Result {
    if paged::owns(address) {
        mappings::unreserve(span(address, bytes))
    } else {
        call.forward()
    }
}

pub unsafe fn create(
    call: &Call<impl Real>,
    handle: *mut Handle,
    bytes: usize,
    properties: *const CUmemAllocationProp,
    flags: u64,
) -> Result {
    // SAFETY: the program's structure.
    let on_device = unsafe { properties.as_ref() }.filter(|properties| {
        properties.type_ == CU_MEM_ALLOCATION_TYPE_PINNED
            && properties.location.type_ == CU_MEM_LOCATION_TYPE_DEVICE
    });
    let Some(properties) = on_device else {
        return call.forward();
    };
    let is_ours = properties.allocFlags.compressionType == 0
        && properties.allocFlags.usage == 0
        && served(bytes, flags)?
            .is_some_and(|context| context.device() == Ok(properties.location.id));
    if !is_ours {
        return paged::with_room(properties.location.id, bytes as u64, || call.forward());
    }
    // SAFETY: the program's output.
    let handle = unsafe { required(handle) }?;
    *handle = mappings::create(bytes as u64, properties)?;
    Ok(())
}

pub fn release(call: &Call<impl Real>, handle: Handle) -> Result {
    if mappings::is_ours(handle) {
        mappings::release(handle)
    } else {
        call.forward()
    }
}

pub fn map(address: u64, bytes: usize, offset: usize, handle: Handle, flags: u64) -> Result {
    mappings::map(span(address, bytes), offset, handle, flags)
}

pub fn unmap(call: &Call<impl Real>, address: u64, bytes: usize) -> Result {
    mappings::unmap(span(address, bytes), || call.forward())
}

pub unsafe fn set_access(
    call: &Call<impl Real>,
    address: u64,
    bytes: usize,
    access: *const CUmemAccessDesc,
    count: usize,
) -> Result {
    if !paged::owns(address) {
        return call.forward();
    }
    // SAFETY: the program's array.
    mappings::set_access(span(address, bytes), unsafe {
        super::listed(access, count)
    })
}

pub unsafe fn get_access(
    call: &Call<impl Real>,
    flags: *mut u64,
    location: *const CUmemLocation,
    address: u64,
) -> Result {
    let Some(memory) = paged::describe(address) else {
        return call.forward();
    };
    // SAFETY: the program's structure and output.
    let (flags, location) = unsafe {
        (
            required(flags)?,
            location.as_ref().ok_or(CUDA_ERROR_INVALID_VALUE)?,
        )
    };
    let is_open = location.type_ == CU_MEM_LOCATION_TYPE_DEVICE
        && paged::is_open_to(memory.device, location.id);
    *flags = if is_open {
        CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    } else {
        CU_MEM_ACCESS_FLAGS_PROT_NONE
    }
    .0
    .into();
    Ok(())
}

pub unsafe fn retain(call: &Call<impl Real>, handle: *mut Handle, address: *mut c_void) -> Result {
    // SAFETY: the program's output.
    unsafe { required(handle) }?;
    match mappings::retain(address as u64) {
        // SAFETY: checked above.
        Some(retained) => unsafe { *handle = retained },
        // The driver would give out one of our frames, where a plain allocation has no handle.
        None if paged::describe(address as u64).is_some() => return Err(CUDA_ERROR_INVALID_VALUE),
        None => call.forward()?,
    }
    Ok(())
}

pub unsafe fn properties(
    call: &Call<impl Real>,
    properties: *mut CUmemAllocationProp,
    handle: Handle,
) -> Result {
    if !mappings::is_ours(handle) {
        return call.forward();
    }
    // SAFETY: the program's output.
    *unsafe { required(properties) }? = mappings::properties(handle)?;
    Ok(())
}

/// Makes a call that needs physical memory behind the handle.
pub fn with_real(handle: Handle, call: impl FnOnce(Handle) -> CUresult) -> Result {
    call(mappings::make_real(handle)?).check()
}
