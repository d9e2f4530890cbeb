//! A block: its bounds, its reference count and its value.

use crate::sync::atomic::{
    AtomicUsize,
    Ordering::{AcqRel, Relaxed},
};
use core::ops::Range;

/// A range of addresses in a [`BlockMap`](super::BlockMap), with its value.
#[derive(Debug)]
pub struct Block<V> {
    start: u64,
    /// Never less than `start`.
    end: u64,
    /// Zero means removed, for good: the change to zero is the moment of removal, and unlinking
    /// the block afterwards is housekeeping that any thread may do.
    references: AtomicUsize,
    value: V,
}

impl<V> Block<V> {
    pub(super) fn new(range: &Range<u64>, value: V) -> Self {
        Self {
            start: range.start,
            end: range.end.max(range.start),
            references: AtomicUsize::new(1),
            value,
        }
    }

    /// The first address.
    #[inline]
    pub fn start(&self) -> u64 {
        self.start
    }

    /// The address after the last.
    #[inline]
    pub fn end(&self) -> u64 {
        self.end
    }

    /// The addresses that the block contains.
    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.start..self.end
    }

    /// The value. It is shared between threads, so whatever changes in it has to be atomic.
    #[inline]
    pub fn value(&self) -> &V {
        &self.value
    }

    /// The reference count: one after insertion, zero once removed.
    #[inline]
    pub fn references(&self) -> usize {
        // Relaxed: the count publishes nothing to a reader, and a removal that happened before
        // this call is seen by coherence.
        self.references.load(Relaxed)
    }

    #[inline]
    pub(super) fn is_present(&self) -> bool {
        self.references() != 0
    }

    /// Whether the block has these bounds, a backward range counting as empty.
    #[inline]
    pub(super) fn spans(&self, range: &Range<u64>) -> bool {
        self.start == range.start && self.end == range.end.max(range.start)
    }

    /// Adds a reference, unless the block was removed.
    #[inline]
    pub(super) fn retain(&self) -> bool {
        // Relaxed: as in `Arc::clone`, taking a reference publishes nothing.
        self.references
            .fetch_update(Relaxed, Relaxed, |count| (count != 0).then(|| count + 1))
            .is_ok()
    }

    /// Gives up a reference and returns how many are left, unless the block was removed.
    #[inline]
    pub(super) fn release(&self) -> Option<usize> {
        // AcqRel: each holder's writes are released to whoever takes the count to zero.
        self.references
            .fetch_update(AcqRel, Relaxed, |count| count.checked_sub(1))
            .ok()
            .map(|before| before - 1)
    }

    /// Gives up every reference. True for the one caller that thereby removed the block.
    #[inline]
    pub(super) fn release_all(&self) -> bool {
        // Relaxed: the swap only picks a winner; holders that remain have released nothing yet.
        self.references.swap(0, Relaxed) != 0
    }
}
