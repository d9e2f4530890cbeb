//! Where to look for queued blocks: a short list, or everywhere once that has overflowed.

use crate::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicUsize,
    Ordering::{Acquire, Relaxed, Release, SeqCst},
    fence,
};
use alloc::boxed::Box;
use core::{ops::Range, ptr::null_mut};

/// While the job fits nobody collects, so the list needs an end.
const LONGEST: usize = 1024;

struct Item {
    block: Range<u64>,
    /// Relaxed: `top` publishes it. It is atomic only so that loom checks that.
    next: AtomicPtr<Item>,
}

/// A stack that is only ever emptied whole, so no thread reads an item that another may free.
#[derive(Default)]
pub(super) struct News {
    top: AtomicPtr<Item>,
    /// Relaxed: it only limits the list, and need not be exact.
    length: AtomicUsize,
    has_overflowed: AtomicBool,
}

impl News {
    #[cfg(not(loom))]
    pub const fn new() -> Self {
        Self {
            top: AtomicPtr::new(null_mut()),
            length: AtomicUsize::new(0),
            has_overflowed: AtomicBool::new(false),
        }
    }

    /// Call after marking the block as queued.
    #[inline]
    pub fn add(&self, block: Range<u64>) {
        // Unmodelled: loom weakens SeqCst accesses. Either this sees that `collect` has cleared the
        // flag, or the search that follows there sees the block's mark.
        if !self.has_overflowed.load(SeqCst) {
            self.push(block);
        }
    }

    fn push(&self, block: Range<u64>) {
        if self.length.load(Relaxed) >= LONGEST {
            // Unmodelled: it needs a full list. It releases the block's mark to `collect`.
            return self.has_overflowed.store(true, SeqCst);
        }
        self.length.fetch_add(1, Relaxed);
        let next = AtomicPtr::new(null_mut());
        let item = Box::into_raw(Box::new(Item { block, next }));
        // Release: publishes the item and the block's mark to `collect`.
        let _ = self.top.fetch_update(Release, Relaxed, |top| {
            // SAFETY: the item is ours until the exchange succeeds.
            unsafe { &(*item).next }.store(top, Relaxed);
            Some(item)
        });
    }

    /// Whether nothing has been added since the last collection.
    #[inline]
    pub fn is_empty(&self) -> bool {
        // Relaxed, both: the program orders an addition before the calls that must see it.
        self.top.load(Relaxed).is_null() && !self.has_overflowed.load(Relaxed)
    }

    /// Visits the blocks added since the last call, in no order. False if some are missing.
    pub fn collect(&self, mut visit: impl FnMut(Range<u64>)) -> bool {
        if self.is_empty() {
            return true;
        }
        // Acquire: see `push`.
        let (mut next, mut length) = (self.top.swap(null_mut(), Acquire), 0);
        while !next.is_null() {
            // SAFETY: each item is a leaked box, and the swap made the whole list ours.
            let item = unsafe { Box::from_raw(next) };
            (next, length) = (item.next.load(Relaxed), length + 1);
            visit(item.block);
        }
        self.length.fetch_sub(length, Relaxed);
        // Unmodelled: see `add`.
        let has_overflowed = self.has_overflowed.swap(false, SeqCst);
        if has_overflowed {
            // Unmodelled: see `add`. The maps' loads are not SeqCst themselves.
            fence(SeqCst);
        }
        !has_overflowed
    }
}

impl Drop for News {
    fn drop(&mut self) {
        self.collect(drop);
    }
}
