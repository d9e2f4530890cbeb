//! Plain allocations, and what the program is told of free memory.

use cuda_sys_shim::cuda::*;

use super::call::{Call, Real};
use super::required;
use crate::blocks::span;
use crate::driver::{Context, Result};
use crate::framework::caches;
use crate::framework::placement::is_placing_a_model;
use crate::origins::is_for_communication;
use crate::{paged, recorder, unified};

/// What the driver aligns rows to on every current card; more than any texture needs.
const PITCH_ALIGNMENT: usize = 512;

/// The current owner of memory, if the engine serves its device. A failure to find out is the call's error,
/// since memory that went to the driver by accident could hold tables that nobody reads.
pub fn served_context() -> Result<Option<Context>> {
    current_if(paged::serves)
}

/// Whether either engine serves the context's plain and stream-ordered allocations.
pub fn is_ours(context: Context) -> Result<bool> {
    Ok(unified::is_chosen() || paged::serves(context)?)
}

fn current_if(is_served: fn(Context) -> Result<bool>) -> Result<Option<Context>> {
    match Context::current() {
        Err(CUDA_ERROR_INVALID_CONTEXT) => Ok(None),
        context => {
            let owner = context?.owner_of_memory();
            Ok(is_served(owner)?.then_some(owner))
        }
    }
}

fn allocate_in_engine(context: Context, bytes: usize) -> Result<u64> {
    if unified::is_chosen() {
        unified::allocate(context, bytes)
    } else {
        caches::allocate(context, bytes as u64)
    }
}

pub unsafe fn allocate(call: &Call<impl Real>, address: *mut u64, bytes: usize) -> Result {
    let Some(context) = current_if(is_ours)?.filter(|_| bytes > 0) else {
        return call.forward();
    };
    // SAFETY: the program's output.
    unsafe { required(address) }?;
    if is_for_communication() {
        // SAFETY: the program's output.
        return unsafe { allocate_unpaged(call, address, bytes) };
    }
    let start = allocate_in_engine(context, bytes)?;
    // SAFETY: checked above.
    unsafe { *address = start };
    Ok(())
}

/// Leaves an allocation to the driver, and takes it out of the budget.
pub unsafe fn allocate_unpaged(call: &Call<impl Real>, address: *mut u64, bytes: usize) -> Result {
    let Some(context) = served_context()? else {
        return call.forward();
    };
    paged::allocate_unpaged(context, bytes as u64, || {
        // SAFETY: the driver has written the address by then.
        call.forward().map(|()| span(unsafe { *address }, bytes))
    })
}

pub unsafe fn allocate_pitched(
    call: &Call<impl Real>,
    address: *mut u64,
    pitch: *mut usize,
    width: usize,
    height: usize,
    element_bytes: u32,
) -> Result {
    let is_valid = width > 0 && height > 0 && matches!(element_bytes, 4 | 8 | 16);
    let Some(context) = current_if(is_ours)?.filter(|_| is_valid) else {
        return call.forward();
    };
    // SAFETY: the program's outputs.
    let (address, pitch) = unsafe { (required(address)?, required(pitch)?) };
    let row = width
        .checked_next_multiple_of(PITCH_ALIGNMENT)
        .ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
    *address = allocate_in_engine(context, row.saturating_mul(height))?;
    *pitch = row;
    Ok(())
}

pub fn free(call: &Call<impl Real>, address: u64) -> Result {
    if paged::owns(address) {
        return recorder::in_driver(|| paged::free(address));
    }
    paged::remove_foreign(address);
    unified::free(address).unwrap_or_else(|| call.forward())
}

/// For a call in which the driver takes memory of its own: frames make way until it succeeds.
pub fn insistent(call: &Call<impl Real>) -> Call<impl Real> {
    let real = || paged::until_accepted(call.real(), |call| call());
    Call::new(real, call.stream(std::ptr::null_mut()))
}

/// The device's own total stays the card's, since PyTorch sizes its address reservations by that.
pub unsafe fn report(call: &Call<impl Real>, free: *mut usize, total: *mut usize) -> Result {
    call.forward()?;
    if let Some(context) = served_context()? {
        let figures = paged::figures(context, is_placing_a_model())?;
        for (output, figure) in [(free, figures.free), (total, figures.total)] {
            // SAFETY: null, or just written by the driver.
            if let Some(output) = unsafe { output.as_mut() } {
                *output = figure as usize;
            }
        }
    }
    Ok(())
}
