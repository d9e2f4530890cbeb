//! The start of the driver, and the ends of contexts.

use cuda_sys_shim::cuda::*;

use crate::driver::{Context, Result, output};
use crate::interpose::{Call, Real};
use crate::{kernels, modules, paged, recorder, runtime, unified};

pub fn initialize(call: &Call<impl Real>) -> Result {
    call.forward()?;
    runtime::counters();
    Ok(())
}

pub fn synchronize(call: &Call<impl Real>) -> Result {
    recorder::in_driver(|| {
        recorder::write_sync_of_all();
        call.forward()
    })
}

pub fn destroy(call: &Call<impl Real>, context: CUcontext) -> Result {
    end(Context(context), || call.forward(), || true)
}

pub fn reset_primary(call: &Call<impl Real>, device: CUdevice) -> Result {
    let Some(context) = active_primary(device) else {
        return call.forward();
    };
    end(context, || call.forward(), || true)
}

/// Only the last release destroys the context, and only the driver knows which that is.
pub fn release_primary(call: &Call<impl Real>, device: CUdevice) -> Result {
    let Some(context) = active_primary(device) else {
        return call.forward();
    };
    end(context, || call.forward(), || !is_primary_active(device))
}

fn end(
    context: Context,
    call: impl FnOnce() -> Result,
    has_ended: impl FnOnce() -> bool,
) -> Result {
    recorder::wait_for_times();
    if paged::around_end_of(context, || call().map(|()| has_ended()))? {
        kernels::forget_all();
        modules::forget_context(context);
        recorder::forget_context(context);
        unified::forget_context(context);
    }
    Ok(())
}

fn is_primary_active(device: CUdevice) -> bool {
    let mut flags = 0;
    // SAFETY: both outputs are locals.
    output(|active| unsafe { cuDevicePrimaryCtxGetState(device, &mut flags, active) }) != Ok(0)
}

fn active_primary(device: CUdevice) -> Option<Context> {
    if !is_primary_active(device) {
        return None;
    }
    // SAFETY: `output` supplies the only pointer, and the release undoes only this retain.
    unsafe {
        let context = output(|context| cuDevicePrimaryCtxRetain(context, device)).ok()?;
        cuDevicePrimaryCtxRelease_v2(device);
        Some(Context(context))
    }
}

/// Mapped memory ignores this call, and wants access granted for each mapping instead.
pub fn enable_peer_access(call: &Call<impl Real>, peer: CUcontext) -> Result {
    let context = Context::current()?;
    let status = call.forward();
    if matches!(status, Ok(()) | Err(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)) {
        paged::open_to_context(Context(peer), context)?;
    }
    status
}
