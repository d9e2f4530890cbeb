//! The process's one block tracker.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ulms_core::disjoint::intersection;
use ulms_core::epoch::enter;
use ulms_core::tracker::{Allocation, Owner, Tracker};

pub static TRACKER: Tracker = Tracker::new();

/// Bounds that only widen. Relaxed: the program itself orders an allocation before its uses.
static LOWEST: AtomicU64 = AtomicU64::new(u64::MAX);
static HIGHEST: AtomicU64 = AtomicU64::new(0);

/// Holds every address that a kernel could be given, and so rules out most words at a glance.
pub fn window() -> Range<u64> {
    // A pointer just outside a block is a use of the block too.
    LOWEST.load(Relaxed).saturating_sub(MARGIN)..HIGHEST.load(Relaxed).saturating_add(1)
}

pub fn widen_window(range: &Range<u64>) {
    LOWEST.fetch_min(range.start, Relaxed);
    HIGHEST.fetch_max(range.end, Relaxed);
}

/// How far before its block a pointer may lie.
const MARGIN: u64 = ulms_core::reach::LONGEST_ROW;

pub fn span(start: u64, bytes: usize) -> Range<u64> {
    start..start.saturating_add(bytes as u64)
}

/// Whether any allocation overlaps `range`.
pub fn is_any_allocated(range: Range<u64>) -> bool {
    let window = window();
    range.start < window.end
        && window.start < range.end
        && TRACKER.first_allocation_in(range, &enter()).is_some()
}

pub fn is_near_allocation(address: u64) -> bool {
    is_any_allocated(address - 1..address + MARGIN)
}

/// Makes a range known as one that tensors may be carved from.
pub fn track(owner: Owner, range: Range<u64>) {
    widen_window(&range);
    TRACKER.allocate_for(owner, range, &enter());
}

/// The allocations that overlap `range`, ascending. A reservation counts by its mapped handles.
pub fn allocations_in(range: &Range<u64>) -> Vec<Allocation> {
    let mut found = Vec::new();
    TRACKER.for_each_allocation(range.clone(), &enter(), |it| found.push(it));
    found
}

pub fn allocation_at(address: u64) -> Option<Allocation> {
    allocations_in(&span(address, 1)).pop()
}

/// Visits the parts of `range` that are allocated, ascending, with adjacent ones joined.
pub fn for_each_allocated(range: &Range<u64>, mut visit: impl FnMut(Range<u64>)) {
    let mut joined: Option<Range<u64>> = None;
    TRACKER.for_each_allocation(range.clone(), &enter(), |allocation| {
        let part = intersection(&allocation.range, range);
        match joined.as_mut().filter(|last| last.end == part.start) {
            Some(last) => last.end = part.end,
            None => joined.replace(part).into_iter().for_each(&mut visit),
        }
    });
    joined.into_iter().for_each(visit);
}

pub fn untrack(start: u64) {
    TRACKER.free(start, &enter());
}
