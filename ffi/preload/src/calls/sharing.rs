//! Memory that is reached by something other than an address in a launch: textures, other devices
//! and other processes. It is kept where it is.

use cuda_sys_shim::cuda::*;

use super::call::{Call, Real};
use super::required;
use crate::blocks::span;
use crate::driver::{Context, Result};
use crate::paged::{self, Anchor, imports, ipc};

/// Keeps the range still until it is freed, since no call ends this kind of use.
pub fn register(call: &Call<impl Real>, address: u64, bytes: usize) -> Result {
    paged::anchor(Anchor::UntilFreed, span(address, bytes))?;
    call.forward()
}

/// The one attribute that can be set is the first step of giving memory to a network card.
pub fn prepare_for_other_devices(call: &Call<impl Real>, address: u64) -> Result {
    match paged::describe(address) {
        // The driver does not support the attribute on mapped memory.
        Some(memory) => paged::anchor(Anchor::UntilFreed, memory.range),
        None => call.forward(),
    }
}

pub unsafe fn create_texture(
    call: &Call<impl Real>,
    texture: *mut CUtexObject,
    resource: *const CUDA_RESOURCE_DESC,
) -> Result {
    // SAFETY: the program's structure, whose type names the member of the union that is in use.
    let range = unsafe {
        match resource
            .as_ref()
            .map(|resource| (resource.resType, &resource.res))
        {
            Some((CU_RESOURCE_TYPE_LINEAR, of)) => span(of.linear.devPtr, of.linear.sizeInBytes),
            Some((CU_RESOURCE_TYPE_PITCH2D, of)) => span(
                of.pitch2D.devPtr,
                of.pitch2D.pitchInBytes.saturating_mul(of.pitch2D.height),
            ),
            _ => return call.forward(),
        }
    };
    // The driver wants the memory mapped before there is a texture to name the anchor after.
    let unnamed = Anchor::Call(texture as usize);
    let status = paged::anchor(unnamed, range.clone()).and_then(|()| call.forward());
    // SAFETY: the driver has just written the handle.
    let status = status.and_then(|()| paged::anchor(Anchor::Texture(unsafe { *texture }), range));
    paged::unanchor(unnamed);
    status
}

pub fn destroy_texture(call: &Call<impl Real>, texture: CUtexObject) -> Result {
    call.forward()?;
    paged::unanchor(Anchor::Texture(texture));
    Ok(())
}

pub unsafe fn export(call: &Call<impl Real>, handle: *mut CUipcMemHandle, address: u64) -> Result {
    let Some(memory) = paged::describe(address) else {
        return call.forward();
    };
    // SAFETY: the program's output.
    let handle = unsafe { required(handle) }?;
    *handle = ipc::export(&memory)?;
    Ok(())
}

pub unsafe fn import(call: &Call<impl Real>, address: *mut u64, handle: &CUipcMemHandle) -> Result {
    let Some(export) = ipc::Export::from_handle(handle) else {
        // SAFETY: the program's output.
        return unsafe { super::foreign::import(call, address) };
    };
    // SAFETY: the program's output.
    let address = unsafe { required(address) }?;
    *address = ipc::import(&export, Context::current()?.owner_of_memory())?;
    Ok(())
}

pub fn close_import(call: &Call<impl Real>, address: u64) -> Result {
    imports::close(address).unwrap_or_else(|| {
        paged::remove_foreign(address);
        call.forward()
    })
}
