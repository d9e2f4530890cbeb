//! Searching a map of ranges that are keyed by their starts, and of which no two overlap.

use alloc::collections::BTreeMap;
use core::ops::Range;

/// The entries that overlap `range`, last first. None overlaps an empty range.
pub fn overlapping<'a, V>(
    map: &'a BTreeMap<u64, V>,
    range: &Range<u64>,
    end_of: fn(&V) -> u64,
) -> impl Iterator<Item = (u64, &'a V)> + use<'a, V> {
    let (start, end) = (range.start, if range.is_empty() { 0 } else { range.end });
    (map.range(..end).rev())
        .take_while(move |(_, value)| end_of(value) > start)
        .map(|(&start, value)| (start, value))
}

/// The entry that contains `address`.
pub fn at<V>(map: &BTreeMap<u64, V>, address: u64, end_of: fn(&V) -> u64) -> Option<&V> {
    let (_, value) = map.range(..=address).next_back()?;
    (address < end_of(value)).then_some(value)
}

/// What two ranges that overlap have in common.
pub fn intersection(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.max(other.start)..one.end.min(other.end)
}
