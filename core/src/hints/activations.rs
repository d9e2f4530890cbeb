//! The blocks that are active, each with its count of activations.
//!
//! Few blocks are active at once, and they lie far apart. One tree would make and drop a node for
//! nearly each, and all threads would write to its root. So the blocks are spread by address over
//! many small maps, most of which hold one block or none.

use crate::{
    block_map::{Block, BlockMap, Released},
    epoch::Guard,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
use core::{array, ops::Range};

/// A block goes to the map of the 16 MiB *region* in which it starts, unless it is longer than that.
const REGION_BITS: u32 = 24;
/// Neighbouring regions share a row of two cache lines, so a thread's own memory keeps to few rows.
const COLUMNS: usize = if cfg!(loom) { 2 } else { 16 };
const ROW_BITS: u32 = if cfg!(loom) { 1 } else { 8 };
const ROWS: usize = 1 << ROW_BITS;

/// Whether a block is queued. Relaxed: the map publishes it, and it is only ever cleared.
pub(super) type Queued = AtomicBool;
type Map = BlockMap<Queued>;

pub(super) struct Activations {
    short: [[Map; COLUMNS]; ROWS],
    long: Map,
}

impl Default for Activations {
    fn default() -> Self {
        Self {
            short: array::from_fn(|_| array::from_fn(|_| Map::new())),
            long: Map::new(),
        }
    }
}

impl Activations {
    #[cfg(not(loom))]
    pub const fn new() -> Self {
        Self {
            short: [const { [const { Map::new() }; COLUMNS] }; ROWS],
            long: Map::new(),
        }
    }

    #[inline]
    fn region(&self, number: u64) -> &Map {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let row = (number / COLUMNS as u64).wrapping_mul(GOLDEN_RATIO) >> (u64::BITS - ROW_BITS);
        &self.short[row as usize][number as usize % COLUMNS]
    }

    #[inline]
    fn home(&self, block: &Range<u64>) -> &Map {
        match block.end.wrapping_sub(block.start) <= 1 << REGION_BITS {
            true => self.region(block.start >> REGION_BITS),
            false => &self.long,
        }
    }

    /// Counts an activation. True if it is the first, which leaves the block queued.
    #[inline]
    pub fn add(&self, block: Range<u64>, guard: &Guard) -> bool {
        let map = self.home(&block);
        map.acquire(block, Queued::new(true), guard).is_new()
    }

    /// Undoes an activation. True if it was the last.
    #[inline]
    pub fn remove(&self, block: Range<u64>, guard: &Guard) -> bool {
        matches!(self.home(&block).release(block, guard), Released::Last(_))
    }

    pub fn get<'g>(&'g self, block: Range<u64>, guard: &'g Guard) -> Option<&'g Queued> {
        self.home(&block).get_exact(block, guard).map(Block::value)
    }

    /// Visits the active blocks that overlap `range`, in no order and possibly twice.
    #[inline]
    pub fn for_each(
        &self,
        range: Range<u64>,
        guard: &Guard,
        mut visit: impl FnMut(&Block<Queued>),
    ) {
        let first = (range.start >> REGION_BITS).saturating_sub(1);
        let last = range.end >> REGION_BITS;
        let mut search = |map: &Map| {
            if !map.is_vacant() {
                map.for_each(range.clone(), guard, &mut visit);
            }
        };
        search(&self.long);
        if last.saturating_sub(first) < (ROWS * COLUMNS) as u64 {
            (first..last + 1).for_each(|number| search(self.region(number)));
        } else {
            self.short.as_flattened().iter().for_each(search);
        }
    }
}

/// True for the one caller that takes a block out of the queue.
#[inline]
pub(super) fn unqueue(queued: &Queued) -> bool {
    queued.load(Relaxed) && queued.swap(false, Relaxed)
}
