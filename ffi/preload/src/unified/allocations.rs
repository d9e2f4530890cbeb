//! The managed allocations that stand in for the program's.

use std::ops::Range;

use cuda_sys_shim::cuda::CUdevice;
use rustc_hash::FxHashMap;
use ulms_core::epoch::enter;

use crate::blocks::TRACKER;
use crate::driver::{Context, Event};

pub struct Allocation {
    pub range: Range<u64>,
    pub context: Context,
    pub ordinal: CUdevice,
}

/// An allocation that the program freed in stream order. The driver has no such call for managed
/// memory, so it is freed once the stream has got that far.
pub struct Leaving {
    pub start: u64,
    pub owner: Context,
    /// The event, and the context that it belongs to.
    pub behind: (Event, Context),
}

#[derive(Default)]
pub struct Allocations {
    pub by_start: FxHashMap<u64, Allocation>,
    pub leaving: Vec<Leaving>,
}

impl Allocations {
    /// Whether `address` is in an allocation of a device other than `ordinal`.
    pub fn is_elsewhere(&self, address: u64, ordinal: CUdevice) -> bool {
        (TRACKER.allocation_at(address, &enter()))
            .and_then(|range| self.by_start.get(&range.start))
            .is_some_and(|allocation| allocation.ordinal != ordinal)
    }
}
