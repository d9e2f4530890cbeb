//! Where a program's allocations go in the reserved addresses.

use alloc::collections::{BTreeMap, BTreeSet};
use core::ops::Range;

/// The driver aligns every allocation to this, and programs rely on it.
pub const SMALL_ALIGNMENT: u64 = 512;
/// The driver rounds allocations of over half this size up to a multiple of it. Doing the same means
/// that a job which fits without paging also fits with it.
pub const GRANULE: u64 = 2 << 20;
/// How many holes that are large enough, but badly placed, to try before taking a roomy one.
const TIGHT_HOLES_TO_TRY: usize = 8;

/// A 32-bit argument and its padding often hold a small number under the upper half of an old pointer.
/// That looks like an address just past a multiple of this, so allocations keep clear of those.
const DECOY_PERIOD: u64 = 1 << 32;
const DECOY_BYTES: u64 = GRANULE;

/// Whether an arena keeps an allocation of `bytes` away from addresses like this one.
pub fn is_decoy(address: u64, bytes: u64) -> bool {
    address % DECOY_PERIOD < DECOY_BYTES && bytes <= DECOY_PERIOD / 2
}

/// Whether a word is more likely stale than a pointer to just before the allocation after a decoy.
pub fn is_likely_decoy(address: u64) -> bool {
    address % DECOY_PERIOD < DECOY_BYTES - DECOY_BYTES / 8
}

/// The first address from `start` on where `length` bytes, and their end, meet no decoy.
fn clear_of_decoys(start: u64, length: u64) -> u64 {
    let period = start.saturating_add(length) / DECOY_PERIOD * DECOY_PERIOD;
    if is_decoy(period, length) {
        start.max(period + DECOY_BYTES)
    } else {
        start
    }
}

fn unit_for(bytes: u64) -> u64 {
    if bytes > GRANULE / 2 {
        GRANULE
    } else {
        SMALL_ALIGNMENT
    }
}

/// A best-fit allocator of addresses.
pub struct Arena {
    page_bytes: u64,
    /// Start to end. No two holes are adjacent.
    holes: BTreeMap<u64, u64>,
    /// The same holes, as (length, start).
    holes_by_length: BTreeSet<(u64, u64)>,
    /// The starts of the allocations that are followed by a page of unused addresses.
    guarded: BTreeSet<u64>,
}

impl Arena {
    /// An empty arena over `addresses`. `page_bytes` is a power of two.
    pub fn new(addresses: Range<u64>, page_bytes: u64) -> Self {
        let mut arena = Self {
            page_bytes,
            holes: BTreeMap::new(),
            holes_by_length: BTreeSet::new(),
            guarded: BTreeSet::new(),
        };
        arena.add_hole(addresses);
        arena
    }

    /// Chooses the addresses of an allocation. The range may be longer than `bytes`.
    pub fn place(&mut self, bytes: u64) -> Option<Range<u64>> {
        let (unit, length) = (unit_for(bytes), Self::placed_length(bytes)?);
        if length.is_multiple_of(self.page_bytes) {
            // The gap costs no memory, and tells a pointer to this allocation's end from one to the next.
            let start = self
                .reserve_clear(length.checked_add(self.page_bytes)?, self.page_bytes)?
                .start;
            self.guarded.insert(start);
            return Some(start..start + length);
        }
        // Packed: a page left half used after each allocation costs more than a shared one.
        self.reserve_clear(length, unit)
    }

    fn reserve_clear(&mut self, length: u64, alignment: u64) -> Option<Range<u64>> {
        let slack = length.checked_add(2 * alignment + DECOY_BYTES)?;
        self.take(length, slack, |start| {
            clear_of_decoys(start.checked_next_multiple_of(alignment)?, length)
                .checked_next_multiple_of(alignment)
        })
        .or_else(|| self.reserve(length, alignment))
    }

    /// The length of the range that [`Arena::place`] gives for `bytes`.
    pub fn placed_length(bytes: u64) -> Option<u64> {
        bytes.checked_next_multiple_of(unit_for(bytes))
    }

    /// A hole this long, and some pages, has a place for `bytes` that is clear of decoys.
    pub fn roomy_length(bytes: u64) -> u64 {
        bytes.saturating_add(bytes.min(DECOY_PERIOD / 2))
    }

    /// The most addresses that are free in one range.
    pub fn longest_hole(&self) -> u64 {
        self.holes_by_length.last().map_or(0, |&(length, _)| length)
    }

    /// Takes exactly `length` addresses, starting on a multiple of `alignment`.
    pub fn reserve(&mut self, length: u64, alignment: u64) -> Option<Range<u64>> {
        self.take(length, alignment, |start| {
            start.checked_next_multiple_of(alignment)
        })
    }

    /// `first_fit` says where in a hole the range can start, which is within `slack` of the hole's start.
    fn take(
        &mut self,
        length: u64,
        slack: u64,
        first_fit: impl Fn(u64) -> Option<u64>,
    ) -> Option<Range<u64>> {
        let tight = self
            .holes_by_length
            .range((length, 0)..)
            .take(TIGHT_HOLES_TO_TRY);
        let roomy = self
            .holes_by_length
            .range((length.checked_add(slack)?, 0)..)
            .take(1);
        let (hole, start) = tight.chain(roomy).find_map(|&(hole_length, hole_start)| {
            let hole = hole_start..hole_start + hole_length;
            let start = first_fit(hole_start)?;
            (start.checked_add(length)? <= hole.end).then_some((hole, start))
        })?;
        self.remove_hole(hole.clone());
        self.add_hole(hole.start..start);
        self.add_hole(start + length..hole.end);
        Some(start..start + length)
    }

    /// Gives back a range from [`Arena::place`] or [`Arena::reserve`], or adds new addresses.
    pub fn release(&mut self, mut range: Range<u64>) {
        if self.guarded.remove(&range.start) {
            range.end += self.page_bytes;
        }
        if let Some((&start, &end)) = self.holes.range(..range.start).next_back()
            && end == range.start
        {
            self.remove_hole(start..end);
            range.start = start;
        }
        if let Some(&end) = self.holes.get(&range.end) {
            self.remove_hole(range.end..end);
            range.end = end;
        }
        self.add_hole(range);
    }

    fn add_hole(&mut self, hole: Range<u64>) {
        if !hole.is_empty() {
            self.holes.insert(hole.start, hole.end);
            self.holes_by_length
                .insert((hole.end - hole.start, hole.start));
        }
    }

    fn remove_hole(&mut self, hole: Range<u64>) {
        self.holes.remove(&hole.start);
        self.holes_by_length
            .remove(&(hole.end - hole.start, hole.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use alloc::vec::Vec;

    const MIB: u64 = 1 << 20;
    const ALL: Range<u64> = 1 << 40..2 << 40;

    #[test]
    fn allocations_keep_clear_of_decoys_while_there_is_room() {
        let mut arena = Arena::new(0..8 * DECOY_PERIOD, 4 * MIB);
        let mut place = |bytes| arena.place(bytes).unwrap();
        for bytes in [512, 22 * MIB, 64 * MIB, 1000 * MIB].repeat(20) {
            let range = place(bytes);
            assert!(!is_decoy(range.start, bytes));
            assert_eq!(range.start / DECOY_PERIOD, range.end / DECOY_PERIOD);
        }
        assert_eq!(Arena::new(0..512, 4 * MIB).place(512), Some(0..512));
    }

    #[test]
    fn absurd_sizes_are_refused() {
        let mut arena = Arena::new(ALL, 4 * MIB);
        for bytes in [(1 << 40) + 1, u64::MAX - GRANULE, u64::MAX] {
            assert_eq!(arena.place(bytes), None);
        }
    }

    #[test]
    fn ranges_never_overlap_and_all_come_back() {
        let mut arena = Arena::new(ALL, 4 * MIB);
        let mut live: Vec<Range<u64>> = Vec::new();
        let mut seed = 1_u64;
        for _ in 0..5000 {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            if live.len() > 100 {
                arena.release(live.swap_remove((seed >> 40) as usize % live.len()));
            }
            let bytes = 1 + ((seed >> 36) >> ((seed >> 20) % 24));
            let range = arena.place(bytes).unwrap();
            assert!(
                range.end - range.start >= bytes && range.start.is_multiple_of(SMALL_ALIGNMENT)
            );
            assert!(
                live.iter()
                    .all(|other| other.end <= range.start || range.end <= other.start)
            );
            live.push(range);
        }
        live.into_iter().for_each(|range| arena.release(range));
        assert_eq!(arena.reserve(ALL.end - ALL.start, MIB), Some(ALL));
    }
}
