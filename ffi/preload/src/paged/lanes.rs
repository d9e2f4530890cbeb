//! Learning when queued work has finished, from events recorded behind it.
//!
//! A *lane* is what one thread queues on one stream, as one device's engine sees it. Its lock is its
//! thread's alone, except while another that waits for its work puts a fence behind it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex};

use crossbeam_utils::CachePadded;
use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashMap;
use ulms_core::engine::{Batch, Position};
use ulms_core::paging::Touch;

use super::contexts::Known;
use crate::driver::{Context, Event, Result, Stream};
use crate::handles::HandleMap;
use crate::kernels::Kernel;
use crate::runtime::lock;

/// By id, until each has ended and its work has finished.
static LANES: HandleMap<Arc<Lane>> = HandleMap::new();

/// The operations of all lanes that have begun, and that are known to have finished. Relaxed: they
/// only say how far ahead the program is.
static COUNTS: [CachePadded<AtomicU64>; 2] = [const { CachePadded::new(AtomicU64::new(0)) }; 2];

thread_local!(static OWN: RefCell<FxHashMap<(CUdevice, Context, Stream), Own>> = RefCell::default());

/// A lane ends with its thread.
struct Own(Arc<Lane>);

impl Drop for Own {
    fn drop(&mut self) {
        self.0.end();
    }
}

pub struct Lane {
    pub id: u64,
    pub device: CUdevice,
    pub context: Arc<Known>,
    pub stream: Stream,
    queue: Mutex<Queue>,
    /// The last operation that is known to have finished.
    finished: AtomicU64,
    /// One more than that, if it stood still for so long that nobody should wait for it again.
    /// Relaxed: it only spares a wait.
    stuck: AtomicU64,
    /// Relaxed: the program orders the end of a stream or a context before its handle's next use.
    has_ended: AtomicBool,
}

/// Operations go by their numbers, from one.
#[derive(Default)]
struct Queue {
    begun: u64,
    /// Calls under way. Another library's hook may make one inside another.
    calls: u32,
    queued: u64,
    fenced: u64,
    batch: Batch,
    /// Those that may not have finished, each with its last launch.
    kernels: VecDeque<(u64, Arc<Kernel>)>,
}

pub struct Fence {
    pub lane: Arc<Lane>,
    number: u64,
    /// An error if none could be recorded, and then the work is known to have finished.
    pub event: Result<Event>,
}

/// This thread's lane.
#[inline]
pub fn own(device: CUdevice, context: &Arc<Known>, stream: Stream) -> Arc<Lane> {
    let find = |own: &RefCell<FxHashMap<_, Own>>| {
        let (mut own, key) = (own.borrow_mut(), (device, context.context, stream));
        if let Some(Own(lane)) = own.get(&key).filter(|it| !it.0.has_ended.load(Relaxed)) {
            return lane.clone();
        }
        if own.len() == own.capacity() {
            own.retain(|_, it| !it.0.has_ended.load(Relaxed));
            // Asking for them all drops those that are over.
            all();
        }
        let lane = Lane::new(device, context, stream);
        own.insert(key, Own(lane.clone()));
        lane
    };
    // A thread that is ending gets a lane for each call.
    (OWN.try_with(find)).unwrap_or_else(|_| Own(Lane::new(device, context, stream)).0.clone())
}

pub fn get(id: u64) -> Option<Arc<Lane>> {
    LANES.get(id as usize)
}

/// The operations that the GPUs may still have to do.
#[inline]
pub fn unfinished_operations() -> u64 {
    let [begun, finished] = COUNTS.each_ref().map(|it| it.load(Relaxed));
    begun.saturating_sub(finished)
}

/// Those that may have work, now or later.
pub fn all() -> Vec<Arc<Lane>> {
    let mut lanes = LANES.values();
    let is_over = |it: &mut Arc<Lane>| {
        it.has_ended.load(Relaxed) && it.finished() >= lock(&it.queue).begun.max(1)
    };
    (lanes.extract_if(.., is_over)).for_each(|lane| drop(LANES.remove(lane.id as usize)));
    lanes
}

impl Lane {
    fn new(device: CUdevice, context: &Arc<Known>, stream: Stream) -> Arc<Self> {
        // Relaxed: the counter only hands out distinct numbers.
        static MADE: AtomicU64 = AtomicU64::new(1);
        let id = MADE.fetch_add(1, Relaxed);
        let lane = Self {
            id,
            device,
            context: context.clone(),
            stream,
            queue: Mutex::default(),
            finished: AtomicU64::new(0),
            stuck: AtomicU64::new(0),
            has_ended: AtomicBool::new(false),
        };
        LANES.add(id as usize, Arc::new(lane))
    }

    /// Call before the driver, since a kernel may be running before its launch returns. Also says
    /// whether the operation fills a batch.
    #[inline]
    pub fn begin(
        &self,
        kernels: &[Arc<Kernel>],
        touches: &[Touch],
        page_bytes: u64,
    ) -> (Position, bool) {
        let (queue, finished) = (&mut *lock(&self.queue), self.finished());
        COUNTS[0].fetch_add(1, Relaxed);
        queue.begun += 1;
        queue.calls += 1;
        while queue
            .kernels
            .front()
            .is_some_and(|(last, _)| *last <= finished)
        {
            queue.kernels.pop_front();
        }
        for kernel in kernels {
            match queue
                .kernels
                .back_mut()
                .filter(|it| Arc::ptr_eq(&it.1, kernel))
            {
                Some((last, _)) => *last = queue.begun,
                None => queue.kernels.push_back((queue.begun, kernel.clone())),
            }
        }
        let (lane, number) = (self.id, queue.begun);
        (
            Position { lane, number },
            queue.batch.add(touches, page_bytes),
        )
    }

    /// Call once the driver has answered. `is_urgent` is asked under the lock, so a thread that
    /// gives it a reason and then calls [`Lane::close`] leaves no operation without a fence.
    #[inline]
    pub fn finish(self: &Arc<Self>, is_urgent: impl FnOnce() -> bool) -> Option<Fence> {
        let mut queue = lock(&self.queue);
        queue.calls -= 1;
        if queue.calls > 0 {
            return None;
        }
        queue.queued = queue.begun;
        // No other thread can reach a per-thread stream.
        let number =
            (self.stream == Stream::PER_THREAD || is_urgent()).then(|| queue.close())??;
        // Recording blocks while the stream's queue is full.
        drop(queue);
        Some(self.fence(number))
    }

    /// Puts a fence behind the work that has none. The lock keeps the stream as it is meanwhile.
    pub fn close(self: &Arc<Self>) -> Option<Fence> {
        let mut queue = lock(&self.queue);
        queue.close().map(|number| self.fence(number))
    }

    /// Its thread, stream or context has gone.
    pub fn end(&self) {
        self.has_ended.store(true, Relaxed);
    }

    fn fence(self: &Arc<Self>, number: u64) -> Fence {
        let context = self.context.context;
        let record = |event: Event| {
            (context.within(|| event.record(self.stream))).inspect_err(|_| event.destroy())?;
            Ok(event)
        };
        // Without an event, waiting here is the only way to know.
        let event = (self.context.take_event().and_then(record))
            .inspect_err(|_| context.wait_out(self.stream));
        let lane = self.clone();
        Fence {
            lane,
            number,
            event,
        }
    }

    pub fn queued(&self) -> u64 {
        lock(&self.queue).queued
    }

    pub fn finished(&self) -> u64 {
        // Acquire: pairs with `retire`, so what the caller then queues comes after that work.
        self.finished.load(Acquire)
    }

    pub fn note_stuck(&self) {
        self.stuck.store(self.finished() + 1, Relaxed);
    }

    pub fn is_stuck(&self) -> bool {
        self.stuck.load(Relaxed) == self.finished() + 1
    }

    pub fn kernels_in_flight(&self) -> Vec<Arc<Kernel>> {
        let (queue, finished) = (lock(&self.queue), self.finished());
        let unfinished = queue.kernels.iter().filter(|(last, _)| *last > finished);
        unfinished.map(|(_, kernel)| kernel.clone()).collect()
    }
}

impl Queue {
    fn close(&mut self) -> Option<u64> {
        (self.fenced < self.queued).then(|| {
            self.batch.restart();
            self.fenced = self.queued;
            self.fenced
        })
    }
}

impl Fence {
    /// Its work has finished.
    pub fn retire(self) -> Position {
        // Release: see `finished`.
        let before = self.lane.finished.fetch_max(self.number, Release);
        COUNTS[1].fetch_add(self.number.saturating_sub(before), Relaxed);
        if let Ok(event) = self.event {
            self.lane.context.give_back(event);
        }
        let (lane, number) = (self.lane.id, self.number);
        Position { lane, number }
    }
}
