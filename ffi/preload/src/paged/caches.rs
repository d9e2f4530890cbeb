//! Telling when a framework's cache has swollen.

use ulms_core::paging::Tier;

use super::budget;
use super::gpu::{self, Gpu};
use super::space::Space;
use crate::driver::{Context, RelaxedCapture, Result};
use crate::runtime::lock;

/// What the job would need with `bytes` more, and the frames that it can have.
fn needed_and_room(Gpu { device, .. }: &Gpu, space: &Space, bytes: u64) -> Result<(u64, u64)> {
    let control = device.lock();
    let needed = control.engine.needed_bytes().saturating_add(bytes);
    let held = (control.engine.stock_bytes(Tier::Card)).min(control.engine.frame_budget());
    drop(control);
    let _relaxed = RelaxedCapture::begin();
    match needed <= held {
        true => Ok((needed, held)),
        false => Ok((needed, budget::attainable(device, space, false)?)),
    }
}

/// Whether the cache that asks for `bytes` more should be emptied first.
pub fn is_cache_swollen(context: Context, bytes: u64) -> Result<bool> {
    let gpu = gpu::get(context.device()?)?;
    let mut space = lock(&gpu.space);
    // It may begin part of the way into a page.
    let page_bytes = gpu.device.page_bytes;
    let bytes = (bytes.div_ceil(page_bytes) + 1).saturating_mul(page_bytes);
    let (needed, room) = needed_and_room(gpu, &space, bytes)?;
    Ok(space.swelling.is_swollen(needed, room))
}

/// It has been, and asks again.
pub fn note_cache_emptied(context: Context, bytes: u64) -> Result {
    let gpu = gpu::get(context.device()?)?;
    let mut space = lock(&gpu.space);
    let (needed, room) = needed_and_room(gpu, &space, bytes)?;
    space.swelling.note_emptied(needed, room);
    Ok(())
}
