//! The engine's state, its lock, and waiting for the worker.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use cuda_sys_shim::cuda::*;
use ulms_core::paging::Pager;
use ulms_core::tables::Tables;

use super::allocations::Allocations;
use super::anchors::Anchors;
use super::device::{self, Device};
use super::fences::Fences;
use super::foreign::ForeignRanges;
use super::mode::Transitions;
use super::pools::Pools;
use super::scanner::Scanner;
use super::worker;
use crate::driver::{Context, Result};
use crate::runtime;
use crate::statistics;

/// With no progress for this long, running kernels are taken to be waiting for the host.
pub const PATIENCE: Duration = Duration::from_secs(3);
/// How often a thread looks at what nobody will announce.
pub const POLL: Duration = Duration::from_micros(50);
/// How often a waiter takes tiers of its progress, which may mean looking at many pages.
const STOCKTAKING: Duration = Duration::from_millis(100);
/// The lock is mostly held for microseconds, and being put to sleep and woken takes longer than this.
const SPIN: Duration = Duration::from_micros(40);
/// A wait ends in an error once this many moves have failed during it. Fewer may be passing faults.
const FAILURES_TOLERATED: u64 = 8;

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
static PROGRESS: Condvar = Condvar::new();

#[derive(Default)]
pub struct State {
    /// The devices that we serve, by ordinal.
    pub devices: BTreeMap<CUdevice, Device>,
    /// The devices that we have found we cannot serve.
    pub refused: Vec<CUdevice>,
    /// Every context that can reach our memory, with its device.
    pub contexts: Vec<(Context, CUdevice)>,
    pub allocations: Allocations,
    pub pools: Pools,
    pub anchors: Anchors,
    /// The allocations in which nothing dies.
    pub holds: Anchors,
    pub foreign: ForeignRanges,
    pub transitions: Transitions,
    /// Kept only while paging.
    pub tables: Tables,
    pub scanners: Vec<Scanner>,
    pub fences: Fences,
    /// Threads in [`Locked::wait_until`].
    pub waiters: usize,
    /// The number of moves that have failed, and the last one's error.
    pub failures: (u64, Option<CUresult>),
}

impl State {
    pub fn device(&mut self, ordinal: CUdevice) -> Result<&mut Device> {
        self.devices
            .get_mut(&ordinal)
            .ok_or(CUDA_ERROR_INVALID_DEVICE)
    }

    pub fn device_at(&mut self, address: u64) -> Result<&mut Device> {
        self.device(device::ordinal_at(address).ok_or(CUDA_ERROR_INVALID_VALUE)?)
    }

    pub fn pager(&mut self, ordinal: CUdevice) -> Option<&mut Pager> {
        self.devices.get_mut(&ordinal)?.pager.as_mut()
    }

    pub fn pager_at(&mut self, address: u64) -> Option<&mut Pager> {
        self.pager(device::ordinal_at(address)?)
    }

    /// A context through which we can work on a device.
    pub fn context_on(&self, ordinal: CUdevice) -> Result<Context> {
        let mut on_device = self
            .contexts
            .iter()
            .filter(|(_, device)| *device == ordinal);
        on_device
            .next()
            .map(|(context, _)| *context)
            .ok_or(CUDA_ERROR_INVALID_CONTEXT)
    }

    pub fn note_failure(&mut self, error: CUresult) {
        self.failures = (self.failures.0 + 1, Some(error));
        self.wake_waiters();
    }

    pub fn wake_waiters(&self) {
        if self.waiters > 0 {
            PROGRESS.notify_all();
        }
    }
}

/// The state's lock, which its holder can let go of for a while.
pub struct Locked(Option<MutexGuard<'static, State>>);

pub fn lock() -> Locked {
    let try_for_a_while = || {
        let began = Instant::now();
        std::iter::repeat_with(|| {
            (0..16).for_each(|_| std::hint::spin_loop());
            STATE.try_lock().ok()
        })
        .find(|guard| guard.is_some() || began.elapsed() > SPIN)?
    };
    let guard = STATE.try_lock().ok().or_else(try_for_a_while);
    Locked::unless_broken(guard.unwrap_or_else(|| runtime::lock(&STATE)))
}

/// Whether the lock is let go within [`PATIENCE`].
pub fn comes_free() -> bool {
    let began = Instant::now();
    while matches!(STATE.try_lock(), Err(TryLockError::WouldBlock)) {
        if began.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}

impl Locked {
    /// After a panic the state may be half changed, so this fails the call as the panic did.
    fn unless_broken(guard: MutexGuard<'static, State>) -> Self {
        if runtime::is_broken() || STATE.is_poisoned() {
            std::panic::resume_unwind(Box::new(()));
        }
        Self(Some(guard))
    }

    pub fn unlocked<T>(&mut self, body: impl FnOnce() -> T) -> T {
        self.0 = None;
        let result = body();
        *self = lock();
        result
    }

    /// Waits for the worker to make `is_done` true. False if for [`PATIENCE`] neither `remaining` nor
    /// the work from before the wait has shrunk. What other threads queue meanwhile is no progress.
    ///
    /// It is the launching thread that waits, never the GPU: a stream that waited for our thread
    /// would deadlock with any driver call that synchronises.
    pub fn wait_until(
        &mut self,
        mut is_done: impl FnMut(&mut State) -> bool,
        mut remaining: impl FnMut(&mut State) -> usize,
    ) -> Result<bool> {
        if is_done(self) {
            return Ok(true);
        }
        let (began, failures) = (Instant::now(), self.failures.0);
        let (mut least, mut last_progress, mut last_look) = ([usize::MAX; 2], began, began);
        self.waiters += 1;
        self.close_batches(|_| true);
        let last_fence = self.fences.last_id();
        worker::wake();
        let outcome = loop {
            self.sleep();
            if is_done(self) {
                break Ok(true);
            } else if let (count, Some(error)) = self.failures
                && count - failures > FAILURES_TOLERATED
            {
                break Err(error);
            } else if last_look.elapsed() > STOCKTAKING {
                last_look = Instant::now();
                let left = [remaining(self), self.fences.outstanding_through(last_fence)];
                for (least, left) in least
                    .iter_mut()
                    .zip(left)
                    .filter(|(least, left)| left < least)
                {
                    (*least, last_progress) = (left, last_look);
                }
                if last_progress.elapsed() > PATIENCE {
                    break Ok(false);
                }
            }
        };
        self.waiters -= 1;
        statistics::counters()
            .stall_nanoseconds
            .fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
        outcome
    }

    /// Waits for something that only the driver knows. False once the deadline has passed.
    pub fn poll_until(
        &mut self,
        deadline: Instant,
        mut is_done: impl FnMut(&mut State) -> bool,
    ) -> bool {
        while !is_done(self) {
            if Instant::now() > deadline {
                return false;
            }
            self.unlocked(|| std::thread::sleep(POLL));
        }
        true
    }

    fn sleep(&mut self) {
        if !worker::has_thread() {
            self.unlocked(worker::work_in_this_thread);
        } else if let Some(guard) = self.0.take() {
            let woken = PROGRESS.wait_timeout(guard, PATIENCE / 32);
            *self = Self::unless_broken(woken.unwrap_or_else(PoisonError::into_inner).0);
        }
    }
}

impl Deref for Locked {
    type Target = State;

    fn deref(&self) -> &State {
        self.0
            .as_ref()
            .expect("the lock is let go only inside a method")
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut State {
        self.0
            .as_mut()
            .expect("the lock is let go only inside a method")
    }
}
