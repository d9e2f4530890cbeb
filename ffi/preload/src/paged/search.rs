//! Searching memory for addresses, and grouping those that turn up by block.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxHashMap;
use ulms_core::arguments::find_addresses;
use ulms_core::disjoint::intersection;
use ulms_core::epoch;

use super::foreign::{self, Foreign};
use super::operands::{Found, block_at, block_near};
use crate::blocks;

/// Relaxed: the program orders the call that sets it before the work that depends on it.
static HAS_LATE_HOST_WRITES: AtomicBool = AtomicBool::new(false);

/// The program can make the GPU wait for the host. From now on, what pinned memory holds when work is
/// queued need not be what that work reads.
pub fn expect_late_host_writes() {
    HAS_LATE_HOST_WRITES.store(true, Relaxed);
}

pub fn has_late_host_writes() -> bool {
    HAS_LATE_HOST_WRITES.load(Relaxed)
}

/// Keeps, for each block that is pointed into, the range of those addresses.
#[derive(Default)]
struct Distinct {
    ranges: Vec<Range<u64>>,
    /// Indices into `ranges`, by the start of their block.
    blocks: FxHashMap<u64, usize>,
    /// Tables mostly point into one block many times over.
    last: (Range<u64>, usize),
}

impl Distinct {
    /// False if the address leads nowhere.
    fn add(&mut self, address: u64) -> bool {
        if !self.last.0.contains(&address) {
            let block = match block_near(address, &epoch::enter()) {
                Found::Block(range, _) => range,
                Found::Unbounded => {
                    foreign::at(address, &epoch::enter()).map_or(0..0, |it| it.range.clone())
                }
                Found::Nothing => return false,
            };
            let index = *self.blocks.entry(block.start).or_insert(self.ranges.len());
            (self.ranges).extend((index == self.ranges.len()).then_some(address..address));
            self.last = (block, index);
        }
        let range = &mut self.ranges[self.last.1];
        *range = range.start.min(address)..range.end.max(address + 1);
        true
    }
}

/// Groups the addresses that a search finds, in ascending places, by the block that holds them.
#[derive(Default)]
pub struct Findings {
    tables: Vec<(Range<u64>, Distinct)>,
    holder: Range<u64>,
}

impl Findings {
    /// Each table, with the blocks that it points into.
    pub fn into_tables(self) -> impl Iterator<Item = (Range<u64>, Vec<Range<u64>>)> {
        (self.tables.into_iter()).map(|(range, targets)| (range, targets.ranges))
    }

    pub fn add(&mut self, place: u64, address: u64) {
        if !self.holder.contains(&place) {
            let Found::Block(holder, _) = block_at(place, &epoch::enter()) else {
                return;
            };
            self.holder = holder;
            self.tables.push((0..0, Distinct::default()));
        }
        if let Some((range, targets)) = self.tables.last_mut()
            && targets.add(address)
        {
            *range = if range.is_empty() {
                place..place + 8
            } else {
                range.start.min(place)..range.end.max(place + 8)
            };
        }
    }
}

/// # Safety
/// The host can read the range. Another thread may be writing it, which at worst shows a wrong address.
pub unsafe fn host_bytes<'a>(range: &Range<u64>) -> &'a [u8] {
    // SAFETY: the caller's.
    unsafe {
        std::slice::from_raw_parts(range.start as *const u8, (range.end - range.start) as usize)
    }
}

/// # Safety
/// As for [`host_bytes`].
unsafe fn search_host(range: &Range<u64>, position: u64, mut found: impl FnMut(u64, u64)) {
    // SAFETY: the caller's.
    let bytes = unsafe { host_bytes(range) };
    find_addresses(bytes, position, &blocks::window(), |offset, address| {
        found(range.start + offset as u64, address)
    });
}

/// Calls `found(place, address)` for the parts of `range` that are pinned host memory.
pub fn search_pinned(range: &Range<u64>, mut found: impl FnMut(u64, u64)) {
    for pinned in foreign::overlapping(range)
        .iter()
        .filter(|it| it.kind == Foreign::Host)
    {
        let part = intersection(&pinned.range, range);
        // SAFETY: pinned memory on record, which is not freed while it is being read.
        unsafe { search_host(&part, part.start, &mut found) };
    }
}

/// The blocks that pinned host memory points into.
pub fn targets_in_pinned(range: &Range<u64>) -> Vec<Range<u64>> {
    let mut targets = Distinct::default();
    search_pinned(range, |_, address| _ = targets.add(address));
    targets.ranges
}

/// The blocks that any host memory points into, if it is read from `position`.
///
/// # Safety
/// The host can read the range.
pub unsafe fn targets_in_host(range: &Range<u64>, position: u64) -> Vec<Range<u64>> {
    let mut targets = Distinct::default();
    // SAFETY: the caller's.
    unsafe { search_host(range, position, |_, address| _ = targets.add(address)) };
    targets.ranges
}
