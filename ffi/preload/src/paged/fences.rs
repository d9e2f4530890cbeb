//! Learning when queued work has finished, from events recorded behind it.
//!
//! Each event also costs a turn of the worker, so one serves a batch of small operations.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_sys_shim::cuda::*;
use ulms_core::paging::{self, Ticket};

use super::state::{Locked, State, lock};
use super::worker;
use crate::driver::{Context, Event, EventPool, Result, Stream};
use crate::kernels::Kernel;

/// One queue of the GPU's work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Lane {
    pub context: Context,
    pub stream: Stream,
    /// Every thread's default stream has the same handle. Zero for any other stream.
    thread: u64,
}

impl Lane {
    pub fn new(context: Context, stream: Stream) -> Self {
        // Not `pthread_self`, which a new thread can inherit while the old one's work is queued.
        // Relaxed: the counter only hands out distinct numbers.
        static THREADS: AtomicU64 = AtomicU64::new(1);
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Relaxed));
        let thread = match stream {
            Stream::PER_THREAD => THREAD.with(|number| *number),
            _ => 0,
        };
        Self {
            context,
            stream,
            thread,
        }
    }
}

/// An operation's ticket on one device.
pub type Claim = (CUdevice, Ticket);

struct Batch {
    lane: Lane,
    claims: Vec<Claim>,
    size: paging::Batch,
    kernels: Vec<Arc<Kernel>>,
}

pub struct Fence {
    pub lane: Lane,
    /// An error if none could be recorded, and then the work is known to have finished.
    pub event: Result<Event>,
    id: u64,
    claims: Vec<Claim>,
}

#[derive(Default)]
pub struct Fences {
    /// Queued work with no event behind it yet.
    batches: Vec<Batch>,
    /// Kernels whose launch is under way, and which may already be running.
    launching: Vec<Arc<Kernel>>,
    pub events: EventPool,
    next_id: u64,
    /// By id, each with the kernels before it.
    outstanding: BTreeMap<u64, Vec<Arc<Kernel>>>,
    /// The fence that a drain last gave up on, so that a kernel which never ends costs one wait.
    stuck: Option<u64>,
    /// Fences for which the worker's ring had no room.
    pub overflow: Vec<Fence>,
}

impl Fence {
    /// Without an event, waiting here is the only way to know.
    fn record(&mut self, event: Result<Event>) {
        let Lane {
            context, stream, ..
        } = self.lane;
        let record = |event: Event| {
            context
                .within(|| event.record(stream))
                .inspect_err(|_| event.destroy())
        };
        self.event = event.and_then(|event| record(event).map(|()| event));
        if self.event.is_err() {
            context.wait_out(stream);
        }
    }
}

impl Fences {
    fn open(&mut self, batch: Batch) -> (Fence, Result<Event>) {
        self.next_id += 1;
        self.outstanding.insert(self.next_id, batch.kernels);
        let fence = Fence {
            lane: batch.lane,
            event: Err(CUDA_ERROR_NOT_READY),
            id: self.next_id,
            claims: batch.claims,
        };
        (
            fence,
            self.events
                .take(batch.lane.context, CU_EVENT_DISABLE_TIMING),
        )
    }

    /// Counts `kernels` as in flight. Returns the index of the lane's open batch.
    fn note_kernels(&mut self, lane: Lane, kernels: &[Arc<Kernel>]) -> usize {
        let known = self.batches.iter().position(|batch| batch.lane == lane);
        let index = known.unwrap_or_else(|| {
            self.batches.push(Batch {
                lane,
                claims: Vec::new(),
                size: paging::Batch::default(),
                kernels: Vec::new(),
            });
            self.batches.len() - 1
        });
        let noted = &mut self.batches[index].kernels;
        if kernels.last().map(Arc::as_ptr) != noted.last().map(Arc::as_ptr) {
            noted.extend_from_slice(kernels);
        }
        index
    }

    fn send(&mut self, fence: Fence) {
        self.overflow.extend(worker::offer(fence));
    }

    pub fn kernels_in_flight(&self) -> impl Iterator<Item = &Arc<Kernel>> {
        let unfenced = self.batches.iter().map(|batch| &batch.kernels);
        (self.outstanding.values().chain(unfenced).flatten()).chain(&self.launching)
    }

    pub fn last_id(&self) -> u64 {
        self.next_id
    }

    /// How many of the fences up to `id` have not been retired.
    pub fn outstanding_through(&self, id: u64) -> usize {
        self.outstanding.range(..=id).count()
    }

    /// Disowns the tickets of a pager that is going away.
    pub fn abandon(&mut self) {
        self.batches.clear();
        self.outstanding.clear();
    }
}

impl State {
    /// Puts an event behind the open batches of the chosen lanes.
    pub fn close_batches(&mut self, is_chosen: impl Fn(&Lane) -> bool) {
        while let Some(index) = self
            .fences
            .batches
            .iter()
            .position(|batch| is_chosen(&batch.lane))
        {
            let batch = self.fences.batches.swap_remove(index);
            let (mut fence, event) = self.fences.open(batch);
            fence.record(event);
            self.fences.send(fence);
        }
    }

    pub fn complete(&mut self, claims: &[Claim]) {
        for &(device, ticket) in claims {
            self.pager(device)
                .into_iter()
                .for_each(|pager| pager.complete(ticket));
        }
    }

    pub fn retire(&mut self, fence: Fence) {
        if self.fences.outstanding.remove(&fence.id).is_some() {
            self.complete(&fence.claims);
        }
        if let Ok(event) = fence.event {
            self.fences.events.give_back(fence.lane.context, event);
        }
    }
}

impl Locked {
    /// Makes the call that queues `kernels`, with the first counted as in flight meanwhile.
    pub fn launch(&mut self, kernels: &[Arc<Kernel>], call: &dyn Fn() -> CUresult) -> Result {
        self.fences.launching.extend(kernels.first().cloned());
        let status = self.unlocked(call);
        let launching = &mut self.fences.launching;
        let index =
            (kernels.first()).and_then(|own| launching.iter().position(|it| Arc::ptr_eq(it, own)));
        index.map(|index| launching.swap_remove(index));
        status.check()
    }

    /// Completes `claims` once the work that this thread has just queued on `lane` has finished.
    /// It touches `bytes`; with `None` it gets an event at once.
    pub fn fence(
        &mut self,
        lane: Lane,
        claims: &[Claim],
        kernels: &[Arc<Kernel>],
        bytes: Option<u64>,
    ) {
        // No other thread can reach a per-thread stream, and any stream may join a capture.
        let is_urgent = self.waiters > 0 || lane.thread != 0 || crate::captures::is_any_under_way();
        let index = self.fences.note_kernels(lane, kernels);
        let State {
            fences: Fences { batches, .. },
            devices,
            ..
        } = &mut **self;
        let batch = &mut batches[index];
        let mut holds_more = false;
        for &(device, ticket) in claims {
            // So the worker has one ticket to complete, and this thread reuses one that is in its cache.
            let kept = batch.claims.iter().find(|(other, _)| *other == device);
            let pager = devices.get_mut(&device).and_then(|it| it.pager.as_mut());
            let has_grown = kept
                .zip(pager)
                .and_then(|(&(_, kept), pager)| pager.merge(kept, ticket));
            batch
                .claims
                .extend(has_grown.is_none().then_some((device, ticket)));
            holds_more |= has_grown != Some(false);
        }
        batch.size.count(bytes.unwrap_or(0), holds_more);
        if is_urgent || bytes.is_none() || batch.size.is_full() {
            let batch = batches.swap_remove(index);
            let (mut fence, event) = self.fences.open(batch);
            // Recording blocks while the stream's queue is full.
            self.unlocked(|| fence.record(event));
            self.fences.send(fence);
        }
    }

    /// Waits for all the work queued so far. Fails if some of it seems to be waiting for the host.
    pub fn drain(&mut self) -> Result {
        self.close_batches(|_| true);
        let last = self.fences.next_id;
        let oldest = move |state: &State| {
            state
                .fences
                .outstanding
                .keys()
                .next()
                .copied()
                .filter(|&id| id <= last)
        };
        let is_hopeless = oldest(self).is_some_and(|id| self.fences.stuck == Some(id));
        if is_hopeless || !self.wait_until(|state| oldest(state).is_none(), |_| 0)? {
            self.fences.stuck = oldest(self);
            return Err(CUDA_ERROR_NOT_READY);
        }
        Ok(())
    }
}

/// An event recorded later would become part of the graph.
pub fn before_capture() {
    lock().close_batches(|_| true);
}

/// The handle may soon belong to another stream.
pub fn before_stream_ends(stream: Stream) {
    let mut state = lock();
    state.close_batches(|lane| lane.stream == stream);
    state.pools.forget_stream(stream);
}
