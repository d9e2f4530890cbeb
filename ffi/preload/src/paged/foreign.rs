//! Memory that kernels can reach but that we do not page.

use std::ops::{Deref, Range};
use std::sync::Arc;

use cuda_sys_shim::cuda::*;
use ulms_core::block_map::BlockMap;
use ulms_core::engine::Latch;
use ulms_core::epoch::{Guard, enter};

use super::patience::POLL;
use crate::driver::Context;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Foreign {
    /// Pinned host memory, which we can read at any time.
    Host,
    /// Device memory that only kernels and copies write, such as a module's variables.
    Device,
    /// Written in ways that we cannot follow. A kernel that is given it may touch anything.
    Unbounded,
}

pub struct ForeignRange {
    pub range: Range<u64>,
    pub kind: Foreign,
    /// A context that can read it, and whose end frees it. `None` for mapped memory.
    pub context: Option<Context>,
    /// The device whose record of tables covers it.
    pub device: CUdevice,
    /// Whether it comes out of that device's budget.
    pub is_charged: bool,
}

/// With a latch that is open until the memory goes. No two overlap.
static RANGES: BlockMap<Arc<(ForeignRange, Latch)>> = BlockMap::new();

/// A range that is not freed while this lives.
pub struct Reading(Arc<(ForeignRange, Latch)>);

impl Deref for Reading {
    type Target = ForeignRange;

    fn deref(&self) -> &ForeignRange {
        &self.0.0
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.0.1.release();
    }
}

#[inline]
pub fn at(address: u64, guard: &Guard) -> Option<&ForeignRange> {
    Some(&RANGES.find(address, guard)?.value().0)
}

/// The ranges that overlap `range`, ascending.
pub fn overlapping(range: &Range<u64>) -> Vec<Reading> {
    let mut found = Vec::new();
    RANGES.for_each(range.clone(), &enter(), |block| {
        found.extend(
            block
                .value()
                .1
                .take()
                .then(|| Reading(block.value().clone())),
        );
    });
    found
}

pub fn insert(new: ForeignRange) {
    let (range, latch) = (new.range.clone(), Latch::default());
    latch.open();
    RANGES.insert(range, Arc::new((new, latch)), &enter());
}

/// Returns once nobody reads the range that begins at `start`.
pub fn remove(start: u64) -> Option<impl Deref<Target = (ForeignRange, Latch)>> {
    let removed = RANGES.remove(start, &enter())?.value().clone();
    while !removed.1.close() {
        std::thread::sleep(POLL);
    }
    Some(removed)
}
