//! Making room in the budget for memory that the driver keeps.

use std::ops::Range;
use std::sync::Once;

use cuda_sys_shim::cuda::*;
use ulms_core::engine::{Engine, Event};
use ulms_core::paging::Tier;

use super::foreign::{Foreign, ForeignRange};
use super::gpu::{self, Gpu};
use super::{registration, start, supply, waiting};
use crate::driver::{Context, RelaxedCapture, Result};
use crate::gate::GATE;
use crate::runtime::lock;

/// Bytes of a budget, for as long as this lives.
struct Charge(&'static Gpu, u64);

impl Drop for Charge {
    fn drop(&mut self) {
        // After a panic the engine's lock would raise another.
        if !std::thread::panicking() {
            self.0.device.tell([Event::Refunded(self.1)]);
        }
    }
}

/// Gives up frames until `bytes` more fit in the budget.
fn charge(ordinal: CUdevice, bytes: u64) -> Result<Option<Charge>> {
    // The driver will refuse more than the card, and nothing need be paged out for it.
    let Some(gpu) = gpu::get(ordinal)
        .ok()
        .filter(|it| bytes <= it.device.card_bytes)
    else {
        return Ok(None);
    };
    let _relaxed = RelaxedCapture::begin();
    let mut space = lock(&gpu.space);
    if gpu.device.lock().engine.charged_bytes() + bytes > gpu.device.budget {
        static ONCE: Once = Once::new();
        ONCE.call_once(|| {
            log!(
                Warn,
                "memory that cannot be paged (NCCL's, a graph's own) exceeds the GPU budget"
            )
        });
    }
    gpu.device.tell([Event::Charged(bytes)]);
    let charge = Charge(gpu, bytes);
    supply::provide(gpu, &mut space, &(0..0))?;
    drop(space);
    if GATE.is_paging() && start::finish() {
        let surplus = |engine: &Engine| {
            let bytes = (engine.stock_bytes(Tier::Card)).saturating_sub(engine.frame_budget());
            bytes as usize + usize::from(engine.is_stock_changing())
        };
        // If running kernels hold the frames, the worker sheds them later.
        waiting::until_none(gpu, surplus)?;
    }
    Ok(Some(charge))
}

/// Makes a call that takes `bytes` of the card from the driver.
pub fn with_room<T>(device: CUdevice, bytes: u64, take: impl FnOnce() -> Result<T>) -> Result<T> {
    let _charge = charge(device, bytes)?;
    take()
}

/// Has the driver make an allocation, which counts against the budget until it is freed.
pub fn allocate_unpaged(
    context: Context,
    bytes: u64,
    allocate: impl FnOnce() -> Result<Range<u64>>,
) -> Result {
    let device = context.device()?;
    let charge = charge(device, bytes)?;
    let range = allocate()?;
    // Nobody may spend the budget between the two charges.
    let _space = charge.as_ref().map(|Charge(gpu, _)| lock(&gpu.space));
    drop(charge);
    registration::add(ForeignRange {
        range,
        kind: Foreign::Unbounded,
        context: Some(context),
        device,
        is_charged: true,
    });
    Ok(())
}
