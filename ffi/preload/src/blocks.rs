//! The process's one block tracker.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ulms_core::epoch::enter;
use ulms_core::tracker::Tracker;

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
pub fn track(range: Range<u64>) {
    widen_window(&range);
    TRACKER.allocate(range, &enter());
}

pub fn untrack(start: u64) {
    TRACKER.free(start, &enter());
}
