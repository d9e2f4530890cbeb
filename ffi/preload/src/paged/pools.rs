//! Stream-ordered allocation: freed memory waits for its stream, except for that stream's own use.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashMap;
use ulms_core::arena::Arena;

use super::allocations::Owner;
use super::device::ordinal_at;
use super::fences::Lane;
use super::state::{Locked, PATIENCE, State, lock};
use crate::driver::{Context, Event, RelaxedCapture, Result, Stream};

/// A pool's handle.
pub type Pool = usize;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub now: u64,
    pub peak: u64,
    /// The program has asked the pool to keep what is freed.
    is_caching: bool,
}

/// Freed, with work that may use it still queued.
struct Pending {
    placed: Range<u64>,
    context: Context,
    /// `None` once the stream is destroyed.
    lane: Option<Lane>,
    event: Event,
    is_cached: bool,
}

#[derive(Default)]
pub struct Pools {
    /// Oldest first.
    pending: VecDeque<Pending>,
    usage: FxHashMap<Pool, Usage>,
}

impl Pools {
    pub fn count_free(&mut self, pool: Pool, range: &Range<u64>) {
        if let Some(usage) = self.usage.get_mut(&pool) {
            usage.now = usage.now.saturating_sub(range.end - range.start);
        }
    }

    /// Whether some memory is to go back to the driver once its stream has passed the free.
    pub fn has_memory_to_return(&self) -> bool {
        self.pending.iter().any(|pending| !pending.is_cached)
    }

    pub fn forget_stream(&mut self, stream: Stream) {
        for pending in &mut self.pending {
            pending.lane.take_if(|lane| lane.stream == stream);
        }
    }
}

impl Pending {
    fn is_finished(&self) -> bool {
        self.context.within(|| self.event.has_passed()) == Ok(true)
    }
}

impl State {
    fn reclaim(&mut self, pending: Pending) {
        self.fences.events.give_back(pending.context, pending.event);
        self.recycle(&pending.placed);
    }

    fn reclaim_where(&mut self, is_chosen: impl Fn(&Pending) -> bool) {
        let (chosen, others): (VecDeque<_>, _) = std::mem::take(&mut self.pools.pending)
            .into_iter()
            .partition(is_chosen);
        self.pools.pending = others;
        chosen.into_iter().for_each(|pending| self.reclaim(pending));
    }

    pub fn reclaim_finished(&mut self) {
        self.reclaim_where(Pending::is_finished);
    }

    pub fn reclaim_all_of(&mut self, context: Context) {
        self.reclaim_where(|pending| pending.context == context);
    }

    /// Work queued on a stream runs after the work that used what the same stream freed.
    fn reuse(&mut self, lane: Lane, ordinal: CUdevice, bytes: u64) -> Option<Range<u64>> {
        let length = Arena::placed_length(bytes)?;
        let index = self.pools.pending.iter().rposition(
            |Pending {
                 placed,
                 lane: freed_on,
                 ..
             }| {
                placed.end - placed.start == length
                    && *freed_on == Some(lane)
                    && ordinal_at(placed.start) == Some(ordinal)
                    && self.anchors.within(placed).next().is_none()
            },
        )?;
        let pending = self.pools.pending.remove(index)?;
        self.fences.events.give_back(pending.context, pending.event);
        Some(pending.placed)
    }
}

impl Locked {
    /// Waits for pending frees rather than page, or pin more, because the host has run ahead.
    pub fn make_room_from_pools(&mut self, ordinal: CUdevice, bytes: u64) -> Result {
        while self.pools.pending.front().is_some_and(Pending::is_finished) {
            self.pools
                .pending
                .pop_front()
                .into_iter()
                .for_each(|pending| self.reclaim(pending));
        }
        let pages = self.device(ordinal)?.pages_for(bytes);
        let is_enough = |state: &mut State| {
            state.pools.pending.is_empty()
                || state
                    .device(ordinal)
                    .is_ok_and(|device| device.room() >= pages)
        };
        if !is_enough(self) {
            self.poll_until(Instant::now() + PATIENCE, |state| {
                state.reclaim_finished();
                is_enough(state)
            });
        }
        Ok(())
    }
}

pub fn allocate_in_order(context: Context, stream: Stream, pool: Pool, bytes: u64) -> Result<u64> {
    let _relaxed = RelaxedCapture::begin();
    let ordinal = context.device()?;
    let mut state = lock();
    let reused = state.reuse(Lane::new(context, stream), ordinal, bytes);
    let placed = match &reused {
        Some(placed) => placed.clone(),
        None => state
            .make_room_from_pools(ordinal, bytes)
            .and_then(|()| state.place(ordinal, bytes))?,
    };
    let usage = state.pools.usage.entry(pool).or_default();
    usage.now += bytes;
    usage.peak = usage.peak.max(usage.now);
    let start = state.add_allocation(placed.clone(), bytes, Owner::Pool(pool));
    if reused.is_some() {
        // If this fails paging has begun instead, and the allocation is good.
        let _ = state.revive(&placed);
    }
    Ok(start)
}

pub fn free_in_order(start: u64, stream: Stream) -> Result {
    let context = stream.context()?;
    let mut state = lock();
    state.check_freeable(start)?;
    let event = state.fences.events.take(context, CU_EVENT_DISABLE_TIMING)?;
    // Recording blocks while the stream's queue is full.
    let removed = state.unlocked(|| event.record(stream)).and_then(|()| {
        state
            .remove_allocation(start)
            .ok_or(CUDA_ERROR_INVALID_VALUE)
    });
    let allocation = removed.inspect_err(|_| state.fences.events.give_back(context, event))?;
    let lane = Some(Lane::new(context, stream));
    let is_caching = |pool| state.pools.usage.get(&pool).is_some_and(|it| it.is_caching);
    let is_cached = matches!(allocation.owner, Owner::Pool(pool) if is_caching(pool));
    if !is_cached {
        state.transitions.tidy_soon();
    }
    state.pools.pending.push_back(Pending {
        is_cached,
        placed: allocation.placed,
        context,
        lane,
        event,
    });
    Ok(())
}

pub fn pool_usage(pool: Pool) -> Usage {
    lock().pools.usage.get(&pool).copied().unwrap_or_default()
}

pub fn reset_pool_peak(pool: Pool) {
    lock()
        .pools
        .usage
        .entry(pool)
        .and_modify(|usage| usage.peak = usage.now);
}

pub fn set_pool_caching(pool: Pool, is_caching: bool) {
    lock().pools.usage.entry(pool).or_default().is_caching = is_caching;
}

pub fn forget_pool(pool: Pool) {
    lock().pools.usage.remove(&pool);
}
