//! The relay's tasks, and the thread that does them in order. A thread that needs them done, and
//! finds nobody at work, does them itself.
//!
//! A call that fails stays first in line, since the program believes that it was made. Whoever needs it
//! done tries it again, and gets its error if it fails again.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Mutex, Once, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use cuda_sys_shim::cuda::*;
use ulms_core::ring::{PopError, PushError, Ring};
use ulms_settings::variable::RELAY;

use crate::driver::{Context, Result};
use crate::runtime::{self, try_lock};
use crate::{captures, losses, paged, signals};

/// The most calls that can be pending, with a few reports for each.
const CAPACITY: usize = 16384;
/// The thread looks for tasks this often, so that no launch pays for waking it.
const PAUSE: Duration = Duration::from_micros(20);
/// It does so for this long after the last one, and then sleeps until it is woken.
const WATCH: Duration = Duration::from_millis(2);
/// A thread that waits for the relay spins for this long, since a sleep takes about as long to end.
const SPIN: Duration = Duration::from_micros(100);
/// The thread tries a failed call this often, for a program that makes no more.
const RETRY: Duration = Duration::from_millis(100);

static QUEUE: OnceLock<Option<Queue>> = OnceLock::new();

// Calls that arrive meanwhile come from the driver or from a signal handler, and must not wait.
thread_local!(static IS_INSIDE: Cell<bool> = const { Cell::new(false) });

pub enum Task {
    Call(Box<dyn Fn() -> Result + Send>),
    Report(fn(u64, u64), u64, u64),
}

#[derive(Default)]
struct Counts {
    tasks: AtomicU64,
    /// Those that are calls. Relaxed: it only says how far ahead the program is.
    calls: AtomicU64,
}

struct Queue {
    ring: Ring<Task>,
    /// That of every call.
    context: Context,
    thread: Thread,
    /// A task counts as posted before it is on the ring.
    posted: CachePadded<Counts>,
    done: CachePadded<Counts>,
    /// Held by whoever does tasks. It has a failed call, and any tasks for which the ring had no room since.
    turn: CachePadded<Mutex<VecDeque<Task>>>,
    is_asleep: AtomicBool,
    /// Relaxed: it only keeps new calls from being relayed.
    has_failed: AtomicBool,
    /// The process is exiting. Relaxed, for the same reason.
    is_closed: AtomicBool,
}

#[inline]
fn get() -> Option<&'static Queue> {
    QUEUE.get()?.as_ref().filter(|_| !runtime::is_forked())
}

#[inline]
pub fn is_started() -> bool {
    get().is_some()
}

/// Every call must give the same context. False if it can have no thread.
#[inline]
pub fn start_in(context: Context) -> bool {
    let start = || {
        let thread = std::thread::Builder::new().name("ulms-relay".into());
        let thread = signals::without_signals(|| thread.spawn(run)).ok()?;
        runtime::before_driver_exits(stop);
        Some(Queue {
            ring: Ring::new(CAPACITY),
            context,
            thread: thread.thread().clone(),
            posted: CachePadded::default(),
            done: CachePadded::default(),
            turn: CachePadded::default(),
            is_asleep: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        })
    };
    QUEUE.get_or_init(start).is_some()
}

/// Includes every task that this thread has posted, or has heard of.
pub fn posted() -> u64 {
    // Relaxed: whatever told this thread of a task does the ordering.
    get().map_or(0, |it| it.posted.tasks.load(Relaxed))
}

#[inline]
pub fn pending_calls() -> u64 {
    let pending = |it: &Queue| {
        let [posted, done] = [&it.posted, &it.done].map(|it| it.calls.load(Relaxed));
        posted.saturating_sub(done)
    };
    get().map_or(0, pending)
}

/// Whether the first `count` tasks are done.
pub fn has_done(count: u64) -> bool {
    get().is_none_or(|it| it.has_done(count))
}

#[inline]
pub fn has_failed() -> bool {
    get().is_some_and(|it| it.has_failed.load(Relaxed))
}

#[inline]
pub fn is_closed() -> bool {
    get().is_some_and(|it| it.is_closed.load(Relaxed))
}

#[inline]
pub fn post(mut task: Task) {
    let Some(queue) = get() else { return };
    let is_call = matches!(task, Task::Call(_));
    let was_inside = IS_INSIDE.replace(true);
    queue.posted.calls.fetch_add(is_call.into(), Relaxed);
    // SeqCst, here and below: pairs with `sleep`; each side writes, then reads the other's.
    queue.posted.tasks.fetch_add(1, SeqCst);
    while let Err(PushError::Full(back) | PushError::Busy(back)) = queue.ring.push(task) {
        queue.make_room();
        task = back;
    }
    IS_INSIDE.set(was_inside);
    if queue.is_asleep.load(SeqCst) && queue.is_asleep.swap(false, Relaxed) {
        queue.thread.unpark();
    }
}

/// Returns once the driver has every call that has been relayed. Fails if one of them does.
#[inline]
pub fn catch_up() -> Result {
    get().map_or(Ok(()), |_| finish(posted()))
}

/// The same for the first `count` tasks.
pub fn finish(count: u64) -> Result {
    let Some(queue) = get() else { return Ok(()) };
    if queue.has_done(count) || IS_INSIDE.replace(true) {
        return Ok(());
    }
    let _waiting = losses::WaitForRelay::begin();
    let outcome = queue.wait_for(count);
    IS_INSIDE.set(false);
    outcome
}

/// The calls that could not be made end with their context. True if it was the relay's.
pub fn forget_context(context: Context) -> bool {
    let Some(queue) = get().filter(|it| it.context == context) else {
        return false;
    };
    let _ = queue.work(&mut runtime::lock(&queue.turn), || true, |_| Ok(()));
    true
}

impl Queue {
    #[inline]
    fn has_done(&self, count: u64) -> bool {
        // Acquire: pairs with `work`, so the caller's own call comes after theirs.
        self.done.tasks.load(Acquire) >= count
    }

    #[cold]
    fn wait_for(&self, count: u64) -> Result {
        let (began, goes_on) = (Instant::now(), || !self.has_done(count));
        while goes_on() {
            match try_lock(&self.turn) {
                Some(mut held) => return self.work(&mut held, goes_on, |it| self.make(it)),
                None if began.elapsed() < SPIN => std::thread::yield_now(),
                None => std::thread::sleep(PAUSE),
            }
        }
        Ok(())
    }

    #[cold]
    fn make_room(&self) {
        if self.wait_for(self.done.tasks.load(Relaxed) + 1).is_err() {
            runtime::lock(&self.turn).extend(std::iter::from_fn(|| self.ring.pop().ok()));
        }
    }

    /// Does tasks for as long as it `goes_on`. Any that are counted but not yet on the ring come after
    /// the caller's own.
    fn work(
        &self,
        held: &mut VecDeque<Task>,
        goes_on: impl Fn() -> bool,
        make: impl Fn(&dyn Fn() -> Result) -> Result,
    ) -> Result {
        while goes_on() {
            match held.pop_front().map_or_else(|| self.ring.pop(), Ok) {
                Ok(Task::Report(handle, address, bytes)) => {
                    runtime::guard((), || handle(address, bytes))
                }
                Ok(Task::Call(call)) => {
                    make(&call).inspect_err(|_| held.push_front(Task::Call(call)))?;
                    self.done.calls.fetch_add(1, Relaxed);
                }
                Err(PopError::Busy) if !paged::is_exiting() => {
                    std::thread::yield_now();
                    continue;
                }
                Err(_) => break,
            }
            // Release: pairs with `has_done`.
            self.done.tasks.fetch_add(1, Release);
        }
        Ok(())
    }

    fn make(&self, call: &dyn Fn() -> Result) -> Result {
        let explained = || {
            self.context
                .within(|| call().inspect_err(|&it| explain(it)))
        };
        let outcome = match runtime::is_broken() {
            true => Err(CUDA_ERROR_UNKNOWN),
            false => runtime::guard(Err(CUDA_ERROR_UNKNOWN), explained),
        };
        if self.has_failed.load(Relaxed) != outcome.is_err() {
            self.has_failed.store(outcome.is_err(), Relaxed);
        }
        outcome
    }

    fn sleep(&self) {
        // SeqCst, both: see `post`.
        self.is_asleep.store(true, SeqCst);
        if self.has_done(self.posted.tasks.load(SeqCst)) {
            std::thread::park();
        }
        self.is_asleep.store(false, Relaxed);
    }
}

fn explain(error: CUresult) {
    static ONCE: Once = Once::new();
    paged::explain(error);
    // SAFETY: the legacy stream's handle is always valid.
    let is_context_broken = || unsafe { cuStreamQuery(CU_STREAM_LEGACY) } == error;
    // Then the program would get the same error from any later call without us.
    if captures::is_any_under_way() || !is_context_broken() {
        ONCE.call_once(|| {
            log!(
                Warn,
                "a call failed (CUDA error {}) after it had returned; later calls fail until it \
                 succeeds. To get such an error at its own call, set {RELAY}=never",
                error.0
            )
        });
    }
}

fn run() {
    // SAFETY: it only makes this thread's short sleeps accurate.
    unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong) };
    let Some(queue) = QUEUE.wait() else { return };
    IS_INSIDE.set(true);
    losses::become_relay();
    // SAFETY: the driver checks the handle. After a failure each call makes it current itself.
    let _ = unsafe { cuCtxSetCurrent(queue.context.0) };
    let mut last_task = Instant::now();
    while !paged::is_exiting() {
        if !queue.has_done(posted()) {
            let work =
                |held: &mut _| queue.work(held, || !paged::is_exiting(), |it| queue.make(it));
            let outcome = try_lock(&queue.turn).map(|mut held| work(&mut held));
            if let Some(Err(_)) = outcome {
                std::thread::sleep(RETRY);
            }
            last_task = Instant::now();
        }
        losses::note_relay_idle();
        match last_task.elapsed() < WATCH {
            true => std::thread::park_timeout(PAUSE),
            false => queue.sleep(),
        }
    }
}

/// The driver is about to be torn down, and must not find the thread inside it.
extern "C" fn stop() {
    if let Some(queue) = get() {
        // A call that is left when the worker stops may never get its pages. So no more are taken, and
        // the rest are waited for as long as they advance.
        queue.is_closed.store(true, Relaxed);
        while !(queue.has_done(posted()) || has_failed()) {
            // Relaxed: it only measures progress.
            let next = queue.done.tasks.load(Relaxed) + 1;
            let has_advanced = || queue.has_done(next.min(posted())) || has_failed();
            if !paged::poll_until(Instant::now() + paged::PATIENCE, has_advanced) {
                break;
            }
        }
        paged::begin_exit();
        paged::comes_free(&queue.turn);
    }
}
