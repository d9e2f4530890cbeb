//! Creating a tensor with new bounds, over whatever was there.
//!
//! Blocks overlap only during a carving. So one that has the map to itself need look only one block
//! back, and its remainders need no check. One that does not searches in full.

use super::{
    Tensor, Tracker,
    state::{DROPPED, LIVE, PENDING, State, TAKEN},
};
use crate::{
    block_map::{Insertion, Order},
    epoch::Guard,
    sync::atomic::{
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        fence,
    },
};
use core::ops::Range;

/// `Tracker::carvings` counts those under way in its low half, and all that have begun above.
const ONE_BEGUN: u64 = 1 << 32;

struct Carving<'a> {
    tracker: &'a Tracker,
    guard: &'a Guard,
    /// The counts, with this carving in them.
    counts: u64,
}

impl Tracker {
    #[inline(never)]
    pub(super) fn carve(&self, range: Range<u64>, guard: &Guard) {
        // Acquire: pairs with the Release below, so the carvings that have ended left no overlap.
        let before = self.carvings.fetch_add(ONE_BEGUN + 1, Acquire);
        let carving = Carving {
            tracker: self,
            guard,
            counts: before.wrapping_add(ONE_BEGUN + 1),
        };
        carving.create(range);
        // Release: see above.
        // Unmodelled: the fence in `insert` has released all but the clean-up after a race, which
        // removes only blocks that lie over a live tensor.
        self.carvings.fetch_sub(1, Release);
    }
}

impl Carving<'_> {
    /// Whether no other carving has been under way since this one began.
    fn is_alone(&self) -> bool {
        // Relaxed: a carving whose block this one has seen is counted by then, and any that this
        // load misses sees our blocks, by the fence in `insert`.
        self.counts % ONE_BEGUN == 1 && self.tracker.carvings.load(Relaxed) == self.counts
    }

    fn insert(&self, range: Range<u64>, phase: u64) -> Insertion<'_, State> {
        let insertion = (self.tracker.tensors).insert(range, State::new(phase), self.guard);
        // SeqCst: of two threads that insert overlapping blocks, at least one sees the other's.
        fence(SeqCst);
        insertion
    }

    fn create(&self, range: Range<u64>) {
        let clear = |old: &Tensor| {
            if self.take(old) {
                self.keep_dropped(old.start()..range.start, Order::Descending);
                self.keep_dropped(range.end..old.end(), Order::Ascending);
            }
        };
        // First, since two blocks with one start are slow to link.
        self.tracker
            .scan_disjoint(range.clone(), self.guard, |old| {
                clear(old);
                None::<()>
            });
        let tensor = loop {
            match self.insert(range.clone(), LIVE) {
                Insertion::New(tensor) => break tensor,
                Insertion::Existing(old) => self.take(old),
            };
        };
        if !self.is_alone() {
            (self.tracker.tensors).for_each(range.clone(), self.guard, |old| {
                if !core::ptr::eq(old, tensor) {
                    clear(old);
                }
            });
        }
    }

    /// Removes a block in any state. True if this call took it while it was dropped.
    fn take(&self, block: &Tensor) -> bool {
        let before = block.value().take();
        self.tracker.tensors.remove_block(block, self.guard);
        before == DROPPED
    }

    /// Puts back what a new tensor left of a dropped one, joined to a dropped neighbour on the
    /// side `away` from that tensor, so that splinters do not pile up.
    fn keep_dropped(&self, mut remainder: Range<u64>, away: Order) {
        if remainder.is_empty() {
            return;
        }
        let Self { tracker, guard, .. } = *self;
        let (inside, beyond) = match away {
            Order::Descending => (remainder.start, remainder.start - 1),
            Order::Ascending => (remainder.end - 1, remainder.end),
        };
        if let Some(neighbour) = tracker.tensors.preceding(beyond, guard)
            && beyond < neighbour.end()
            && neighbour.value().get() == DROPPED
            && tracker.allocation_at(inside, guard) == tracker.allocation_at(beyond, guard)
            && neighbour.value().change(DROPPED, TAKEN)
        {
            tracker.tensors.remove_block(neighbour, guard);
            remainder = remainder.start.min(neighbour.start())..remainder.end.max(neighbour.end());
        }
        if let Insertion::New(kept) = self.insert(remainder, PENDING) {
            // Another thread may have created a tensor here while the remainder was out of the map.
            let is_clear = self.is_alone() || !self.is_overlapped(kept);
            if !(is_clear && kept.value().change(PENDING, tracker.dropped_now())) {
                self.take(kept);
            }
        }
    }

    fn is_overlapped(&self, block: &Tensor) -> bool {
        let is_rival =
            |other: &Tensor| !core::ptr::eq(other, block) && other.value().get() != TAKEN;
        (self.tracker.tensors)
            .scan(block.range(), Order::Ascending, self.guard, |other| {
                is_rival(other).then_some(())
            })
            .is_some()
    }
}
