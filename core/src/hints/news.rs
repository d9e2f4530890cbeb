//! Where to look for queued blocks: a short list, or everywhere once that has overflowed.

use crate::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicUsize,
    Ordering::{Acquire, Relaxed, Release, SeqCst},
};
use alloc::{boxed::Box, vec::Vec};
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

    /// The blocks added since the last call, in address order; `None` if some are missing.
    pub fn collect(&self) -> Option<Vec<Range<u64>>> {
        let mut blocks = Vec::new();
        // Acquire: see `push`.
        let mut next = self.top.swap(null_mut(), Acquire);
        while !next.is_null() {
            // SAFETY: each item is a leaked box, and the swap made the whole list ours.
            let item = unsafe { Box::from_raw(next) };
            next = item.next.load(Relaxed);
            blocks.push(item.block);
        }
        self.length.fetch_sub(blocks.len(), Relaxed);
        blocks.sort_unstable_by_key(|block| (block.start, block.end));
        blocks.dedup();
        // Unmodelled: see `add`.
        (!self.has_overflowed.swap(false, SeqCst)).then_some(blocks)
    }
}

impl Drop for News {
    fn drop(&mut self) {
        self.collect();
    }
}
