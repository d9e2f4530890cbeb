//! Which addresses are dead.
//!
//! PyTorch code drops workspaces and temporaries just before the launches that use them, so a
//! dropped block keeps its contents for a grace period.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::ops::Range;

use rangemap::RangeMap;

use super::Access;

/// Grace ends after this many operations that did not touch the block, provided that the
/// framework has created or dropped another since.
const SHORT_GRACE: u64 = 4;
/// It ends after this many in any case.
const LONG_GRACE: u64 = 64;

/// A moment, by three counters.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Stamp {
    operations: u64,
    /// Only these operations are known not to have touched a block.
    listed_operations: u64,
    block_events: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Released {
    InGrace(Stamp),
    Dead,
}

#[derive(Default)]
pub(crate) struct Lifetimes {
    /// Addresses that are not here are live. Adjacent dead ranges merge.
    released: RangeMap<u64, Released>,
    /// Oldest first. An entry speaks only for the parts that still carry its stamp.
    graces: VecDeque<(Range<u64>, Stamp)>,
    now: Stamp,
    scratch: Vec<Range<u64>>,
}

impl Lifetimes {
    pub fn count_operation(&mut self, access: Access) {
        self.now.operations += 1;
        self.now.listed_operations += u64::from(access != Access::Unbounded);
    }

    pub fn count_block_event(&mut self) {
        self.now.block_events += 1;
    }

    /// Makes a non-empty range live.
    pub fn make_live(&mut self, range: &Range<u64>) {
        if self.released.overlaps(range) {
            self.released.remove(range.clone());
        }
    }

    pub fn begin_grace(&mut self, range: Range<u64>) {
        self.released
            .insert(range.clone(), Released::InGrace(self.now));
        self.graces.push_back((range, self.now));
    }

    /// Restarts grace for the released parts of `range`. A part that another block has taken
    /// since must not die with it.
    pub fn revive(&mut self, range: &Range<u64>) {
        self.collect_parts(range, |_| true);
        while let Some(part) = self.scratch.pop() {
            self.begin_grace(part);
        }
    }

    /// Makes a non-empty range dead, and returns the whole dead range around it.
    pub fn kill(&mut self, range: Range<u64>) -> Range<u64> {
        self.released.insert(range.clone(), Released::Dead);
        self.released
            .get_key_value(&range.start)
            .map_or(range, |(merged, _)| merged.clone())
    }

    /// A range whose grace is over, for the caller to kill.
    pub fn next_expired(&mut self) -> Option<Range<u64>> {
        while self.scratch.is_empty() {
            let (range, since) = self.graces.front()?.clone();
            let short = self.now.listed_operations - since.listed_operations >= SHORT_GRACE
                && self.now.block_events > since.block_events;
            if !short && self.now.operations - since.operations < LONG_GRACE {
                return None;
            }
            self.graces.pop_front();
            self.collect_parts(&range, |state| state == Released::InGrace(since));
        }
        self.scratch.pop()
    }

    /// Bounds the queue when blocks come and go with no operation between them.
    pub fn compact(&mut self) {
        if self.graces.len() > 2 * self.released.len() + 1024 {
            let released = &self.released;
            self.graces.retain(|(range, since)| {
                released
                    .overlapping(range)
                    .any(|(_, state)| *state == Released::InGrace(*since))
            });
        }
    }

    fn collect_parts(&mut self, range: &Range<u64>, wanted: impl Fn(Released) -> bool) {
        let parts = self
            .released
            .overlapping(range)
            .filter(|(_, state)| wanted(**state));
        self.scratch
            .extend(parts.map(|(part, _)| part.start.max(range.start)..part.end.min(range.end)));
    }
}
