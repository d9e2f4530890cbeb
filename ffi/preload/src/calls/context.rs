//! The start of the driver, and the beginnings and ends of contexts.

use cuda_sys_shim::cuda::*;

use super::call::{Call, Real};
use crate::driver::{self, Context, Result, output};
use crate::{captures, kernels, linker, modules, paged, recorder, relay, statistics, unified};

pub fn initialize(call: &Call<impl Real>) -> Result {
    call.forward()?;
    linker::find_all_in_driver();
    statistics::counters();
    Ok(())
}

pub unsafe fn create(call: &Call<impl Real>, made: *mut CUcontext, device: CUdevice) -> Result {
    paged::make_context(device, || call.forward())?;
    // SAFETY: the driver has just written it.
    relay::note_context(Context(unsafe { *made }));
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
    let Some(context) = Context::primary(device) else {
        return call.forward();
    };
    end(context, || call.forward(), || true)
}

/// Only the last release destroys the context, and only the driver knows which that is.
pub fn release_primary(call: &Call<impl Real>, device: CUdevice) -> Result {
    let Some(context) = Context::primary(device) else {
        return call.forward();
    };
    end(
        context,
        || call.forward(),
        || !driver::is_primary_active(device),
    )
}

/// It ends the green context, and releases the primary one, which may end too.
pub fn destroy_green(call: &Call<impl Real>, green: CUgreenCtx) -> Result {
    // SAFETY: the driver checks the handle, and `output` supplies the only pointer.
    let context = Context(output(|context| unsafe {
        cuCtxFromGreenCtx(context, green)
    })?);
    let device = context.device()?;
    // SAFETY: `output` supplies the only pointer.
    let primary = output(|primary| unsafe { cuDevicePrimaryCtxRetain(primary, device) })?;
    // Its work may run on after it, in memory that stays. A failure means that nothing runs.
    let _ = relay::catch_up().and(context.synchronize());
    let ended = end(context, || call.forward(), || true);
    // SAFETY: this undoes the retain above.
    let release = || unsafe { cuDevicePrimaryCtxRelease_v2(device) }.check();
    let has_ended = || !driver::is_primary_active(device);
    ended.and(end(Context(primary), release, has_ended))
}

fn end(
    context: Context,
    call: impl FnOnce() -> Result,
    has_ended: impl FnOnce() -> bool,
) -> Result {
    // A context may end although a relayed call in it fails.
    let _ = relay::catch_up();
    recorder::wait_for_times();
    crate::losses::before_end_of(context);
    if paged::around_end_of(context, || call().map(|()| has_ended()))? {
        paged::imports::forget_context(context);
        paged::parts::forget_context(context);
        captures::forget_context(context);
        kernels::forget_all();
        modules::forget_context(context);
        recorder::forget_context(context);
        unified::forget_context(context);
        relay::forget_context(context);
    }
    Ok(())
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
