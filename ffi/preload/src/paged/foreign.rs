//! Memory that kernels can reach but that we do not page.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;

use cuda_sys_shim::cuda::*;
use ulms_core::disjoint;
use ulms_core::tables::Targets;

use super::state::{Locked, State, lock};
use crate::blocks;
use crate::driver::{Context, RelaxedCapture, Result};
use crate::gate::GATE;
use crate::statistics::count_up;
use crate::statistics::counters;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Foreign {
    /// Pinned host memory, which we can read at any time.
    Host,
    /// Device memory that only kernels and copies write, such as a module's variables.
    Device,
    /// Written in ways that we cannot follow. A kernel that is given it may touch anything.
    Unbounded,
}

#[derive(Clone)]
pub struct ForeignRange {
    pub range: Range<u64>,
    pub kind: Foreign,
    /// A context that can read it, and whose end frees it. `None` for mapped memory.
    pub context: Option<Context>,
    /// The device whose budget it comes out of.
    pub charged_to: Option<CUdevice>,
}

/// By start; no two overlap.
#[derive(Default)]
pub struct ForeignRanges(BTreeMap<u64, ForeignRange>);

impl ForeignRanges {
    pub fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = &ForeignRange> {
        disjoint::overlapping(&self.0, range, |it| it.range.end).map(|(_, it)| it)
    }

    pub fn at(&self, address: u64) -> Option<&ForeignRange> {
        disjoint::at(&self.0, address, |it| it.range.end)
    }
}

impl State {
    pub fn add_foreign(&mut self, new: ForeignRange) {
        let range = new.range.clone();
        let is_same = |old: &ForeignRange| {
            (&old.range, old.kind, old.context) == (&range, new.kind, new.context)
        };
        if range.is_empty() || self.foreign.at(range.start).is_some_and(is_same) {
            return;
        }
        self.remove_foreign_in(&range);
        blocks::widen_window(&range);
        if new.kind == Foreign::Device && GATE.is_paging() {
            self.tables.add(range.clone(), Targets::Unknown);
        }
        if let Some(device) = new
            .charged_to
            .and_then(|ordinal| self.devices.get_mut(&ordinal))
        {
            device.unpaged_bytes += range.end - range.start;
            device.announce_capacity();
            count_up(
                &counters().device_bytes,
                &counters().peak_device_bytes,
                range.end - range.start,
            );
        }
        self.foreign.0.insert(range.start, new);
    }

    pub fn remove_foreign_in(&mut self, range: &Range<u64>) {
        let starts: Vec<_> = self
            .foreign
            .overlapping(range)
            .map(|foreign| foreign.range.start)
            .collect();
        starts
            .into_iter()
            .for_each(|start| self.remove_foreign(start));
    }

    pub fn remove_foreign_of(&mut self, context: Context) {
        let of_context = self
            .foreign
            .0
            .values()
            .filter(|foreign| foreign.context == Some(context));
        let starts: Vec<_> = of_context.map(|foreign| foreign.range.start).collect();
        starts
            .into_iter()
            .for_each(|start| self.remove_foreign(start));
    }

    fn remove_foreign(&mut self, start: u64) {
        let Some(ForeignRange {
            range, charged_to, ..
        }) = self.foreign.0.remove(&start)
        else {
            return;
        };
        self.tables.clear(&range);
        if let Some(device) = charged_to.and_then(|ordinal| self.devices.get_mut(&ordinal)) {
            device.unpaged_bytes -= range.end - range.start;
            counters()
                .device_bytes
                .fetch_sub(range.end - range.start, Relaxed);
        }
    }
}

impl Locked {
    /// Gives up frames until `bytes` more fit in the budget, and makes the call that takes them.
    pub fn with_room<T>(
        &mut self,
        ordinal: CUdevice,
        bytes: u64,
        take: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let Ok(device) = self.device(ordinal) else {
            return take(self);
        };
        // The driver will refuse this, and nothing need be paged out for it.
        if bytes > device.card_bytes {
            return take(self);
        }
        if device.unpaged_bytes + bytes > device.budget {
            static ONCE: Once = Once::new();
            ONCE.call_once(|| {
                log!(
                    Warn,
                    "memory that cannot be paged (NCCL's, a graph's own) exceeds the GPU budget"
                )
            });
        }
        device.unpaged_bytes += bytes;
        let taken = self.give_up_frames(ordinal).and_then(|()| take(self));
        let device = self.device(ordinal)?;
        device.unpaged_bytes -= bytes;
        device.announce_capacity();
        taken
    }

    fn give_up_frames(&mut self, ordinal: CUdevice) -> Result {
        let _relaxed = RelaxedCapture::begin();
        self.provide(ordinal, &[])?;
        if GATE.is_paging() && self.finish_starting() {
            // If running kernels hold the frames, the worker sheds them later.
            let surplus = |state: &mut State| {
                (state.device(ordinal)).map_or(0, |it| {
                    it.tiers.card.frames().saturating_sub(it.frame_limit())
                })
            };
            self.wait_until(|state| surplus(state) == 0, surplus)?;
        }
        Ok(())
    }
}

pub fn add_foreign(range: Range<u64>, kind: Foreign, context: Context) {
    lock().add_foreign(ForeignRange {
        range,
        kind,
        context: Some(context),
        charged_to: None,
    });
}

pub fn remove_foreign(start: u64) {
    lock().remove_foreign(start);
}

/// Makes a call that takes `bytes` of the card from the driver.
pub fn with_room(device: CUdevice, bytes: u64, take: impl FnOnce() -> Result) -> Result {
    lock().with_room(device, bytes, |state| state.unlocked(take))
}

/// Has the driver make an allocation, which counts against the budget until it is freed.
pub fn allocate_unpaged(
    context: Context,
    bytes: u64,
    allocate: impl FnOnce() -> Result<Range<u64>>,
) -> Result {
    let device = context.device()?;
    let mut state = lock();
    let range = state.with_room(device, bytes, |state| state.unlocked(allocate))?;
    state.add_foreign(ForeignRange {
        range,
        kind: Foreign::Unbounded,
        context: Some(context),
        charged_to: Some(device),
    });
    Ok(())
}
