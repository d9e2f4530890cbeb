//! One GPU's engine, and the two ways to it: a ring that takes no lock, and the lock.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*, fence};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use cuda_sys_shim::cuda::*;
use ulms_core::engine::{Engine, Event, Latches, Packing, Phase, Position};
use ulms_core::epoch::enter;
use ulms_core::paging::{Access, Operation, Ticket, Touch};
use ulms_core::ring::{PopError, PushError, Ring};
use ulms_core::small_list::SmallList;
use ulms_core::tuning::TUNING;
use ulms_settings::Claim;

use super::lanes::Fence;
use super::packing::Buffer;
use super::patience::{self, is_exiting};
use super::tiers::Tiers;
use crate::driver::{self, Context};
use crate::runtime::{self, settings};

/// About 5 ms of launches and their tensors, which outlasts the making of a plan.
const RING_CAPACITY: usize = 2048;
/// The lock is mostly held for microseconds, and being put to sleep and woken takes longer than this.
const SPIN: Duration = Duration::from_micros(40);

pub type Touches = SmallList<Touch, 8>;

/// What launching threads have to tell. The tag comes first, beside the fields of a short one.
#[repr(u8)]
pub enum Message {
    /// An operation's kind, and the touches whose pages it has latched.
    Started(u64, Touches, Position),
    Queued(Ticket, Position),
    Created(Range<u64>),
    Dropped(Range<u64>),
    Spent(Range<u64>),
    Fence(Fence),
}

pub struct Device {
    pub ordinal: CUdevice,
    pub page_bytes: u64,
    /// The most that the budget can be.
    pub ceiling: u64,
    pub card_bytes: u64,
    /// To be left free for driver calls under way. Relaxed: their threads act on it themselves.
    pub withheld: AtomicU64,
    /// Its part of the statistics' budget. Relaxed: the lock of its space orders the changes.
    pub budget: AtomicU64,
    pub tiers: Tiers,
    pub claim: &'static Claim,
    pub latches: Arc<Latches>,
    /// The context of the packing kernels, and their buffers if they could be loaded.
    pub buffers: Mutex<Option<(Context, Vec<Buffer>)>>,
    /// Threads that wait for work on it. Relaxed: the lock of each lane orders it.
    pub waiters: AtomicUsize,
    /// The lane of its last operation, and that lane's stream. Relaxed: they only prompt a fence.
    pub last_used: CachePadded<[AtomicU64; 2]>,
    /// As [`Engine::may_refuse`] last said. Relaxed: the program orders an allocation before its uses.
    pub may_refuse: AtomicBool,
    /// For [`Event::CreatedInPlace`]. Relaxed: it only says how long an end of paging lasted.
    pub created_in_place: AtomicU64,
    pub worker: OnceLock<Thread>,
    pub steward: OnceLock<Thread>,
    /// Retired memory may be in the way of new. Relaxed: it is a hint, and the limit is checked anew.
    pub is_unpinning_urgent: AtomicBool,
    /// A bit for each device that may use its pages. Relaxed: the program orders a grant before its
    /// use, and the executor is paused meanwhile.
    peers: AtomicU64,
    /// Made when paging first begins.
    ring: OnceLock<Ring<Message>>,
    control: Mutex<Control>,
    progress: Condvar,
    /// The worker will not look again until it is woken.
    is_asleep: AtomicBool,
}

/// What the lock guards. Whoever takes it first empties the ring into it.
pub struct Control {
    pub engine: Engine,
    /// For the executor to watch.
    pub fences: Vec<Fence>,
    /// The number of commands that have failed, and the last one's error.
    pub failures: (u64, Option<CUresult>),
    /// Threads that want to be woken by any progress, and not only by an admission.
    pub watchers: usize,
    /// When to give freed memory back.
    pub tidy_at: Option<Instant>,
    /// Something has happened since the executor last looked.
    pub has_news: bool,
}

impl Control {
    pub fn apply(&mut self, event: Event<'_>) {
        self.engine.apply(event, &enter());
    }

    pub fn note_failure(&mut self, error: CUresult) {
        self.failures = (self.failures.0 + 1, Some(error));
    }
}

impl Device {
    pub fn new(
        ordinal: CUdevice,
        [page_bytes, ceiling, card_bytes]: [u64; 3],
        tiers: Tiers,
        claim: &'static Claim,
    ) -> Self {
        let packing = match settings().packing {
            // Only a fingerprint can spare the disk a write.
            ulms_settings::Packing::Auto if settings().disk.is_some() => Packing::Always,
            ulms_settings::Packing::Auto => Packing::Auto,
            ulms_settings::Packing::Always => Packing::Always,
            ulms_settings::Packing::Card => Packing::Card,
            ulms_settings::Packing::Never => Packing::Never,
        };
        let engine = Engine::new(ceiling, page_bytes, packing);
        Self {
            ordinal,
            page_bytes,
            ceiling,
            card_bytes,
            withheld: AtomicU64::new(0),
            budget: AtomicU64::new(0),
            tiers,
            claim,
            latches: engine.latches(),
            buffers: Mutex::default(),
            waiters: AtomicUsize::new(0),
            last_used: CachePadded::default(),
            may_refuse: AtomicBool::new(false),
            created_in_place: AtomicU64::new(0),
            worker: OnceLock::new(),
            steward: OnceLock::new(),
            is_unpinning_urgent: AtomicBool::new(false),
            peers: AtomicU64::new(1 << ordinal),
            ring: OnceLock::new(),
            control: Mutex::new(Control {
                engine,
                fences: Vec::new(),
                failures: (0, None),
                watchers: 0,
                tidy_at: None,
                has_news: false,
            }),
            progress: Condvar::new(),
            is_asleep: AtomicBool::new(false),
        }
    }

    /// `range`, widened to page boundaries.
    pub fn whole_pages(&self, range: &Range<u64>) -> Range<u64> {
        range.start - range.start % self.page_bytes..range.end.next_multiple_of(self.page_bytes)
    }

    #[inline]
    pub fn is_open_to(&self, peer: CUdevice) -> bool {
        (self.peers.load(Relaxed).checked_shr(peer as u32)).is_some_and(|bits| bits & 1 != 0)
    }

    pub fn open_to(&self, peer: CUdevice) {
        (self.peers).fetch_or(1_u64.checked_shl(peer as u32).unwrap_or(0), Relaxed);
    }

    /// What each of its pages is mapped with.
    pub fn access(&self) -> Vec<CUmemAccessDesc> {
        let peers = (0..u64::BITS as CUdevice).filter(|&peer| self.is_open_to(peer));
        peers.map(driver::access_for).collect()
    }

    /// Takes no lock, unless the worker has fallen a whole ring behind.
    #[inline]
    pub fn send(&self, mut message: impl FnOnce() -> Message) {
        let ring = self.ring.get_or_init(|| Ring::new(RING_CAPACITY));
        while let Err(PushError::Full(back) | PushError::Busy(back)) = ring.push_with(message) {
            drop(self.lock());
            message = back;
        }
        self.wake_if_asleep();
    }

    /// Other messages can wait for the next one if the worker just misses them, but this cannot.
    pub fn send_fence(&self, sent: Fence) {
        self.send(|| Message::Fence(sent));
        // SeqCst: pairs with the fence in `sleep`.
        fence(SeqCst);
        self.wake_if_asleep();
    }

    #[inline]
    fn wake_if_asleep(&self) {
        // Relaxed, both: `send_fence` does the ordering.
        if self.is_asleep.load(Relaxed) && self.is_asleep.swap(false, Relaxed) {
            self.wake();
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Control> {
        let try_for_a_while = || {
            let began = Instant::now();
            std::iter::repeat_with(|| {
                (0..16).for_each(|_| std::hint::spin_loop());
                self.control.try_lock().ok()
            })
            .find(|guard| guard.is_some() || began.elapsed() > SPIN)?
        };
        let guard = self.control.try_lock().ok().or_else(try_for_a_while);
        self.catch_up(guard.unwrap_or_else(|| runtime::lock(&self.control)))
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, Control>> {
        runtime::try_lock(&self.control).map(|guard| self.catch_up(guard))
    }

    pub fn comes_free(&self) -> bool {
        patience::comes_free(&self.control) && self.tiers.comes_free()
    }

    /// Lets go of the lock until the executor has news for waiters, or for `timeout`.
    pub fn wait<'a>(
        &self,
        guard: MutexGuard<'a, Control>,
        timeout: Duration,
    ) -> MutexGuard<'a, Control> {
        let woken = self.progress.wait_timeout(guard, timeout);
        self.catch_up(woken.unwrap_or_else(PoisonError::into_inner).0)
    }

    fn catch_up<'a>(&self, mut guard: MutexGuard<'a, Control>) -> MutexGuard<'a, Control> {
        // After a panic the engine may be half changed, so this fails the call as the panic did.
        if runtime::is_broken() || self.control.is_poisoned() {
            std::panic::resume_unwind(Box::new(()));
        }
        self.receive(&mut guard);
        guard
    }

    /// Applies every message that was sent before this call.
    pub fn receive(&self, control: &mut Control) {
        let Some(ring) = self.ring.get() else { return };
        let (mut left, guard) = (ring.capacity(), &enter());
        while left > 0 {
            let message = match ring.pop() {
                Ok(message) => message,
                Err(PopError::Busy) if !is_exiting() => {
                    std::thread::yield_now();
                    continue;
                }
                Err(_) => return,
            };
            let mut apply = |event| control.engine.apply(event, guard);
            match message {
                Message::Started(kind, ref touches, position) => {
                    let access = Access::Listed;
                    apply(Event::Started(
                        Operation {
                            kind,
                            touches,
                            access,
                        },
                        position,
                    ))
                }
                Message::Queued(ticket, position) => apply(Event::Queued(ticket, position)),
                Message::Created(range) => apply(Event::Created(range)),
                Message::Dropped(range) => apply(Event::Dropped(range)),
                Message::Spent(range) => apply(Event::Spent(range)),
                Message::Fence(fence) => control.fences.push(fence),
            }
            (left, control.has_news) = (left - 1, true);
        }
    }

    /// Its cache line is written only when the answer changes.
    pub fn note_risk(&self, engine: &Engine) {
        if self.may_refuse.load(Relaxed) != engine.may_refuse() {
            self.may_refuse.store(engine.may_refuse(), Relaxed);
        }
    }

    /// Applies events in this thread, and has the worker act on them.
    pub fn tell<'a>(&self, events: impl IntoIterator<Item = Event<'a>>) {
        let mut control = self.lock();
        events.into_iter().for_each(|event| control.apply(event));
        if control.engine.phase() != Phase::Fitting {
            drop(control);
            self.wake();
        }
    }

    pub fn tidy_soon(&self) {
        let at = Instant::now() + TUNING.tidy_delay;
        if self.lock().tidy_at.replace(at).is_none() {
            self.wake();
        }
    }

    /// Without one, whoever waits does its work.
    pub fn has_worker(&self) -> bool {
        !is_exiting() && self.worker.get().is_some()
    }

    pub fn wake(&self) {
        self.worker.get().map(Thread::unpark);
    }

    pub fn wake_waiters(&self) {
        self.progress.notify_all();
    }

    /// Puts the worker to sleep until a message comes, or it is woken.
    pub fn sleep(&self, timeout: Duration) {
        // Relaxed, both: the fence does the ordering.
        self.is_asleep.store(true, Relaxed);
        // SeqCst: pairs with the one in `send_fence`; each side writes, then reads the other's.
        fence(SeqCst);
        if !self.lock().has_news {
            std::thread::park_timeout(timeout);
        }
        self.is_asleep.store(false, Relaxed);
    }
}
