//! Managed allocations, and how they divide into pieces.

use alloc::collections::BTreeMap;
use core::ops::Range;

pub(super) const CHUNK: u64 = 2 << 20;

/// A piece that is believed to be on the device.
pub(super) struct Piece {
    pub end: u64,
    /// The numbers of the operation that fetched it and of the last that used it.
    pub fetched_for: u64,
    pub last_operation: u64,
    /// The device's own count of operations at that last use.
    pub touched_at: u64,
}

impl Piece {
    /// `in_flight` has the numbers of the operations in flight as its keys.
    pub fn is_in_window(&self, in_flight: &BTreeMap<u64, u64>) -> bool {
        in_flight.contains_key(&self.last_operation)
    }

    pub fn new(end: u64, fetched_for: u64) -> Self {
        Self {
            end,
            fetched_for,
            last_operation: 0,
            touched_at: 0,
        }
    }
}

/// The entries that overlap `range`, in a map of disjoint ranges by start.
pub(super) fn overlapping<'a, V>(
    map: &'a BTreeMap<u64, V>,
    range: &Range<u64>,
    end_of: fn(&V) -> u64,
) -> impl Iterator<Item = Range<u64>> + use<'a, V> {
    let (start, end) = (range.start, range.end.max(range.start));
    let straddler =
        (map.range(..start).next_back()).filter(|(_, value)| start < end && start < end_of(value));
    (straddler.into_iter().chain(map.range(start..end)))
        .map(move |(&start, value)| start..end_of(value))
}

#[derive(Default)]
pub(super) struct Allocations {
    ends: BTreeMap<u64, u64>,
    bytes: u64,
}

impl Allocations {
    pub fn add(&mut self, range: Range<u64>) {
        if !range.is_empty() && self.around(&range).next().is_none() {
            self.ends.insert(range.start, range.end);
            self.bytes += range.end - range.start;
        }
    }

    pub fn remove(&mut self, start: u64) -> Option<Range<u64>> {
        let end = self.ends.remove(&start)?;
        self.bytes -= end - start;
        Some(start..end)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn begins_at(&self, address: u64) -> bool {
        self.ends.contains_key(&address)
    }

    fn around(&self, block: &Range<u64>) -> impl Iterator<Item = Range<u64>> + use<'_> {
        overlapping(&self.ends, block, |end| *end)
    }

    /// How much of `block` is managed memory.
    pub fn bytes_in(&self, block: &Range<u64>) -> u64 {
        (self.around(block))
            .map(|allocation| allocation.end.min(block.end) - allocation.start.max(block.start))
            .sum()
    }

    /// The pieces that `block` overlaps.
    pub fn pieces(&self, block: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.around(block).flat_map(|allocation| {
            let first = block.start.max(allocation.start) / CHUNK;
            let last = (block.end.min(allocation.end) - 1) / CHUNK;
            (first..=last).map(move |chunk| {
                let start = chunk * CHUNK;
                start.max(allocation.start)..start.saturating_add(CHUNK).min(allocation.end)
            })
        })
    }
}
