//! What has become of one tensor's block.

use super::Kind;
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A tensor block's phase in the low two bits, and above them the time of its last change. Every
/// access is Relaxed, because the word publishes nothing else: the program orders its own calls on
/// one tensor, and the fences of a carving order the rest.
pub(super) struct State(AtomicU64);

const PHASE: u64 = 0b11;
pub(super) const TIME_SHIFT: u32 = 2;
pub(super) const LIVE: u64 = 0;
pub(super) const DROPPED: u64 = 1;
/// A remainder that has not yet been checked against racing tensors. Readers skip it.
pub(super) const PENDING: u64 = 2;
/// On its way out of the map, for good. Readers skip it.
pub(super) const TAKEN: u64 = 3;

impl State {
    pub(super) fn new(phase: u64) -> Self {
        Self(AtomicU64::new(phase))
    }

    #[inline]
    pub(super) fn get(&self) -> u64 {
        self.0.load(Relaxed) & PHASE
    }

    #[inline]
    pub(super) fn change(&self, from: u64, to: u64) -> bool {
        (self.0)
            .fetch_update(Relaxed, Relaxed, |old| (old & PHASE == from).then_some(to))
            .is_ok()
    }

    /// Marks the block as taken, and returns its phase before.
    pub(super) fn take(&self) -> u64 {
        self.0.swap(TAKEN, Relaxed) & PHASE
    }

    #[inline]
    pub(super) fn kind(&self) -> Option<Kind> {
        match self.get() {
            LIVE => Some(Kind::Tensor),
            DROPPED => Some(Kind::Dropped),
            _ => None,
        }
    }

    pub(super) fn was_dropped_by(&self, time: u64) -> bool {
        let word = self.0.load(Relaxed);
        word & PHASE == DROPPED && word >> TIME_SHIFT <= time
    }
}
