//! Pointers that no launch shows and no search finds. While there may be any, every custom kernel
//! runs with all memory mapped.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Relaxed: the program orders the call that gives a reason before the work that depends on it.
static REASONS: AtomicUsize = AtomicUsize::new(0);

/// A reason, for as long as it lives.
pub struct Doubt(());

impl Doubt {
    pub fn new(reason: &str) -> Self {
        if REASONS.fetch_add(1, Relaxed) == 0 {
            log!(
                Info,
                "{reason}, so custom kernels run with all memory mapped"
            );
        }
        Self(())
    }
}

impl Drop for Doubt {
    fn drop(&mut self) {
        REASONS.fetch_sub(1, Relaxed);
    }
}

pub fn has_any() -> bool {
    REASONS.load(Relaxed) > 0
}
