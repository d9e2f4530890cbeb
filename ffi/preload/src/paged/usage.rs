//! What each stream-ordered pool has given out. All of it is Relaxed, since it publishes nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::handles::HandleMap;
use crate::statistics::count_up;

/// A pool's handle.
pub type Pool = usize;

static POOLS: HandleMap<Arc<Counts>> = HandleMap::new();

#[derive(Default)]
struct Counts {
    now: AtomicU64,
    peak: AtomicU64,
    /// How much of what is freed the program has asked the pool to keep.
    threshold: AtomicU64,
}

pub struct Usage {
    pub now: u64,
    pub peak: u64,
}

fn counts(pool: Pool) -> Arc<Counts> {
    (POOLS.get(pool)).unwrap_or_else(|| POOLS.add(pool, Arc::default()))
}

pub fn count_allocation(pool: Pool, bytes: u64) {
    let counts = counts(pool);
    count_up(&counts.now, &counts.peak, bytes);
}

pub fn count_free(pool: Pool, bytes: u64) {
    if let Some(counts) = POOLS.get(pool) {
        // The allocation may be from an earlier pool with the same handle.
        let _ = (counts.now).fetch_update(Relaxed, Relaxed, |now| Some(now.saturating_sub(bytes)));
    }
}

pub fn is_caching(pool: Pool) -> bool {
    POOLS
        .get(pool)
        .is_some_and(|it| it.threshold.load(Relaxed) > 0)
}

/// Whether this is the pool's first allocation, and for just what it has been asked to keep.
pub fn is_pool_warm_up(pool: Pool, bytes: u64) -> bool {
    (POOLS.get(pool))
        .is_some_and(|it| it.threshold.load(Relaxed) == bytes && it.peak.load(Relaxed) == 0)
}

pub fn pool_usage(pool: Pool) -> Usage {
    let counts = counts(pool);
    let (now, peak) = (counts.now.load(Relaxed), counts.peak.load(Relaxed));
    Usage { now, peak }
}

pub fn reset_pool_peak(pool: Pool) {
    let counts = counts(pool);
    counts.peak.store(counts.now.load(Relaxed), Relaxed);
}

pub fn set_pool_threshold(pool: Pool, bytes: u64) {
    counts(pool).threshold.store(bytes, Relaxed);
}

pub fn forget_pool(pool: Pool) {
    POOLS.remove(pool);
}
