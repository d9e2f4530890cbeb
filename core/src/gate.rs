//! The hand-over between launching threads and paging, in one word.
//!
//! Every call that queues work on the GPU holds a [`Pass`]. While the job fits, that is all it does.
//! Pages may move only once the gate is in paging mode and the last untracked pass has left, since
//! the work of those calls is unknown to the pager.

use crate::sync::atomic::{AtomicU64, Ordering::*, fence};

const PAGING: u64 = 1;
const HALTED: u64 = 2;
/// Paging has ended with some dead pages left unmapped, or may be about to.
const GAPS: u64 = 4;
/// Two counts, each far above any number of threads.
const ONE_UNTRACKED: u64 = 1 << 3;
const ONE_TRACKED: u64 = 1 << 32;
const UNTRACKED: u64 = ONE_TRACKED - ONE_UNTRACKED;
const TRACKED: u64 = !(ONE_TRACKED - 1);

/// The mode, and the calls under way in each mode. Entering and leaving are wait-free.
///
/// Each change is a read-modify-write of one word, so all threads agree on their order.
#[derive(Default)]
pub struct Gate(AtomicU64);

/// What the job is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Every page has a frame.
    Fitting,
    /// Every live page has, so a new block whose pages are not all resident must ask the engine.
    FittingWithGaps,
    /// The engines may already have had their last look at the reports, so every new block must ask.
    Ending,
    /// The pager must be told of all work and all blocks.
    Paging,
}

/// Held from before a call's work is inspected until the driver has queued it.
pub struct Pass<'a> {
    gate: &'a Gate,
    count: u64,
}

impl Gate {
    /// An open gate, not paging.
    #[cfg(not(loom))]
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// `None` while the gate is halted.
    #[inline]
    pub fn try_enter(&self) -> Option<Pass<'_>> {
        // Acquire: pairs with each change of mode and with `resume`, so all memory is in place.
        let state = self.0.fetch_add(ONE_UNTRACKED, Acquire);
        let mut pass = Pass {
            gate: self,
            count: ONE_UNTRACKED,
        };
        if state & PAGING != 0 {
            // Relaxed: this only moves the pass from one count to the other, and publishes nothing.
            self.0.fetch_add(ONE_TRACKED - ONE_UNTRACKED, Relaxed);
            pass.count = ONE_TRACKED;
        }
        (state & HALTED == 0).then_some(pass)
    }

    /// From now on, new passes are tracked. It also takes back [`Gate::propose_end`].
    pub fn begin_paging(&self) {
        // Release: pairs with `try_enter`, whose caller then sees what was made ready for paging.
        self.0.fetch_or(PAGING, Release);
        // Relaxed: a report that misses the gaps sees the paging, which came first in this word.
        self.0.fetch_and(!GAPS, Relaxed);
        // SeqCst: pairs with the fence in `mode_after_report`.
        fence(SeqCst);
    }

    /// Exact for a thread that keeps others from beginning or ending it, and otherwise a guess.
    #[inline]
    pub fn is_paging(&self) -> bool {
        // Relaxed: whatever keeps those threads out does the ordering.
        self.0.load(Relaxed) & PAGING != 0
    }

    /// For a thread that has just changed the block map and, if it found the job paging, sent its
    /// report. Either whoever changes the mode sees those, or this thread learns of it here.
    #[inline]
    pub fn mode_after_report(&self) -> Mode {
        // SeqCst: pairs with the fences of the two changes; each side writes, then reads the other's.
        fence(SeqCst);
        // Acquire: pairs with `end_paging`, so the caller sees which pages were left unmapped.
        match self.0.load(Acquire) & (PAGING | GAPS) {
            0 => Mode::Fitting,
            PAGING => Mode::Paging,
            GAPS => Mode::FittingWithGaps,
            _ => Mode::Ending,
        }
    }

    /// Whether every call that entered before paging began has left.
    pub fn untracked_have_left(&self) -> bool {
        // Acquire: pairs with the drop of each pass, so their work is queued.
        self.0.load(Acquire) & UNTRACKED == 0
    }

    /// Call before the last look at the reports that have been sent. Later ones ask the engine.
    pub fn propose_end(&self) {
        // Relaxed: the fence does the ordering.
        self.0.fetch_or(GAPS, Relaxed);
        // SeqCst: pairs with the fence in `mode_after_report`.
        fence(SeqCst);
    }

    /// Leaves paging mode as proposed, unless a pass other than the caller's `own` is still held.
    pub fn end_paging(&self, own: Option<&Pass<'_>>, has_gaps: bool) -> bool {
        let passes = own.map_or(0, |pass| pass.count);
        let (alone, fitting) = (passes + PAGING + GAPS, passes + u64::from(has_gaps) * GAPS);
        // Release: pairs with `try_enter`, whose caller then launches on the memory put in place.
        // Relaxed on failure: the caller just stays in paging mode.
        self.0
            .compare_exchange(alone, fitting, Release, Relaxed)
            .is_ok()
    }

    /// Refuses new passes. False if another thread has halted the gate already.
    pub fn halt(&self) -> bool {
        // Acquire: pairs with `resume`, so one halt sees the changes of the one before.
        self.0.fetch_or(HALTED, Acquire) & HALTED == 0
    }

    /// Whether no pass is held.
    pub fn is_empty(&self) -> bool {
        // Acquire: pairs with the drop of each pass, so their work is queued.
        self.0.load(Acquire) & (TRACKED | UNTRACKED) == 0
    }

    /// Undoes [`Gate::halt`].
    pub fn resume(&self) {
        // Release: pairs with `try_enter` and `halt`.
        self.0.fetch_and(!HALTED, Release);
    }
}

impl Pass<'_> {
    /// Whether the pager must be told about this call.
    #[inline]
    pub fn is_tracked(&self) -> bool {
        self.count == ONE_TRACKED
    }
}

impl Drop for Pass<'_> {
    #[inline]
    fn drop(&mut self) {
        // Release: pairs with the looks above, which conclude that this call's work is queued.
        self.gate.0.fetch_sub(self.count, Release);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn paging_waits_for_earlier_passes_and_ends_only_when_alone() {
        let gate = Gate::new();
        let early = gate.try_enter().unwrap();
        gate.begin_paging();
        let (own, other) = (gate.try_enter().unwrap(), gate.try_enter().unwrap());
        assert!(!early.is_tracked() && own.is_tracked() && !gate.untracked_have_left());
        drop(early);
        gate.propose_end();
        assert!(gate.untracked_have_left() && !gate.end_paging(Some(&own), false));
        drop(other);
        assert!(gate.end_paging(Some(&own), false));
        assert!(!gate.try_enter().unwrap().is_tracked());
    }

    #[test]
    fn gaps_last_until_paging_begins_again() {
        let gate = Gate::new();
        for (has_gaps, mode) in [(true, Mode::FittingWithGaps), (false, Mode::Fitting)] {
            gate.begin_paging();
            assert_eq!(gate.mode_after_report(), Mode::Paging);
            gate.propose_end();
            assert_eq!(gate.mode_after_report(), Mode::Ending);
            assert!(gate.end_paging(None, has_gaps) && !gate.is_paging());
            assert_eq!(gate.mode_after_report(), mode);
        }
    }

    #[test]
    fn a_halted_gate_admits_nobody() {
        let gate = Gate::new();
        assert!(gate.halt() && !gate.halt());
        assert!(gate.try_enter().is_none() && gate.is_empty());
        gate.resume();
        assert!(gate.try_enter().is_some());
    }
}
