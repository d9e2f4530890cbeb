//! Taking turns with a timer set. The C layout has no room for a lock, so sets share a few.
//!
//! A turn lasts tens of nanoseconds, so a thread that must wait polls. Nobody needs waking, and a
//! turn ends with a plain store, where a mutex's second atomic exchange would be a quarter of a call.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ulms_core::ring::{Futex, Waiter};

use super::TimerSet;
use crate::Apart;

static TAKEN: [Apart<AtomicBool>; 16] = [const { Apart(AtomicBool::new(false)) }; 16];

/// While it lives, no other thread has a turn with the same set.
pub(super) struct Turn(&'static AtomicBool);

impl Turn {
    #[inline]
    pub(super) fn with(set: *const TimerSet) -> Self {
        let Apart(taken) = &TAKEN[set.addr() / size_of::<TimerSet>() % TAKEN.len()];
        // Acquire: pairs with the Release in `drop`, so the last turn's changes are visible.
        while taken.swap(true, Acquire) {
            wait_while(taken);
        }
        Self(taken)
    }
}

#[cold]
fn wait_while(taken: &AtomicBool) {
    let waiter = Futex::default();
    // Relaxed: only a hint for when to try again.
    if !waiter.linger(|| !taken.load(Relaxed)) {
        waiter.give_way();
    }
}

impl Drop for Turn {
    #[inline]
    fn drop(&mut self) {
        // Release: pairs with the Acquire in `with`.
        self.0.store(false, Release);
    }
}
