//! The pager's thread: it retires fences, and keeps both directions of each link busy.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use cuda_sys_shim::cuda::CUDA_ERROR_ILLEGAL_ADDRESS;
use ulms_core::ring::{Channel, TrySendError};

use super::fences::Fence;
use super::state::{self, Locked, POLL, State};
use super::traffic::Traffic;
use crate::driver::{Context, RelaxedCapture};
use crate::runtime;

const RING_CAPACITY: usize = 1024;
/// The pause between looks at the GPU grows from this while nothing happens.
const SHORTEST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
const IDLE_PAUSE: Duration = Duration::from_secs(3600);

/// `None` only wakes the worker.
static RING: LazyLock<Channel<Option<Fence>>> = LazyLock::new(|| Channel::new(RING_CAPACITY));
static WORKER: LazyLock<Mutex<Worker>> = LazyLock::new(Mutex::default);
/// These two change rarely, so they take the strongest ordering.
static PAUSERS: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct Worker {
    /// One queue for each lane with work, oldest first.
    fences: Vec<VecDeque<Fence>>,
    /// Finished, and not yet reported to the pager.
    retired: Vec<Fence>,
    traffic: Traffic,
    has_failed: bool,
    /// A fence has shown that a kernel used an illegal address.
    has_faulted: bool,
    /// Something has happened since the pager was last asked for orders.
    has_news: bool,
    /// Some work has finished since the thread last looked, so more is likely soon.
    has_retired: bool,
    /// When the pager was last consulted, and whether the GPU then had nothing to do but wait.
    last_look: Option<(Instant, bool)>,
}

/// Starts the thread if need be. Without one, whoever waits does its work.
pub fn has_thread() -> bool {
    static HAS_STARTED: LazyLock<bool> = LazyLock::new(|| {
        runtime::before_driver_exits(stop);
        crate::signals::without_signals(|| {
            std::thread::Builder::new()
                .name("ulms-pager".into())
                .spawn(run)
                .is_ok()
        })
    });
    !is_exiting() && *HAS_STARTED
}

pub fn is_exiting() -> bool {
    IS_EXITING.load(SeqCst)
}

pub fn wake() {
    // A full ring wakes it just as well.
    let _ = has_thread() && RING.try_send(None).is_ok();
}

/// Hands over a fence, or returns it if the ring is full. Never blocks, so the state may be locked.
pub fn offer(fence: Fence) -> Option<Fence> {
    match RING.try_send(Some(fence)) {
        Ok(()) => None,
        Err(TrySendError::Full(fence) | TrySendError::Closed(fence)) => fence,
    }
}

pub fn work_in_this_thread() {
    let _relaxed = RelaxedCapture::begin();
    if !runtime::lock(&WORKER).turn().is_zero() {
        std::thread::sleep(SHORTEST_PAUSE);
    }
}

/// Runs `body` while no page is moving, and none starts to.
pub fn while_paused<T>(body: impl FnOnce(&mut Worker) -> T) -> T {
    PAUSERS.fetch_add(1, SeqCst);
    let _ = RING.try_send(None);
    let mut worker = runtime::lock(&WORKER);
    PAUSERS.fetch_sub(1, SeqCst);
    state::lock().explain_if_faulted();
    worker.settle();
    body(&mut worker)
}

/// The driver is about to be torn down, and must not find our thread inside it.
extern "C" fn stop() {
    IS_EXITING.store(true, SeqCst);
    // A signal handler may be exiting from under a holder of the lock, which the thread waits for too.
    if !runtime::is_forked() && state::comes_free() {
        runtime::guard((), || while_paused(|_| ()));
    }
}

fn run() {
    let mut relaxed = RelaxedCapture::begin();
    // SAFETY: it only makes this thread's short sleeps accurate.
    unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong) };
    let mut last_event = Instant::now();
    loop {
        while PAUSERS.load(SeqCst) > 0 {
            std::thread::sleep(POLL);
        }
        let mut worker = runtime::lock(&WORKER);
        if is_exiting() || runtime::is_broken() {
            return;
        }
        let pause = runtime::guard(LONGEST_PAUSE, || match relaxed.ensure() {
            // Asking about an event would spoil the capture, and not be answered.
            Err(error) if crate::captures::is_any_under_way() => {
                state::lock().note_failure(error);
                LONGEST_PAUSE
            }
            _ => worker.turn(),
        });
        if std::mem::take(&mut worker.has_retired) || pause.is_zero() {
            last_event = Instant::now();
        }
        if pause.is_zero() {
            continue;
        } else if worker.is_watching() || last_event.elapsed() < LONGEST_PAUSE {
            // Sleeping, where waiting on the ring would make each launch pay for a wake-up.
            std::thread::sleep((last_event.elapsed() / 32).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        } else if PAUSERS.load(SeqCst) == 0
            && let Ok(message) = RING.recv_timeout(pause)
        {
            worker.accept(message);
            last_event = Instant::now();
        }
    }
}

impl Worker {
    /// Does what can be done now, and returns how long it may rest unless the GPU or the ring has news.
    fn turn(&mut self) -> Duration {
        self.receive();
        self.poll_fences();
        self.traffic.advance();
        let mut pause = if self.is_worth_consulting() {
            self.consult_pager()
        } else {
            LONGEST_PAUSE
        };
        // The frames of dead pages should be in time for this batch of grants.
        self.traffic.advance();
        if self.traffic.has_ended() {
            pause = self.consult_pager();
        }
        // Only once copies have started can the next look tell that the GPU waits for them.
        self.has_news |= self.traffic.has_work();
        self.traffic.advance_and_map();
        if self.traffic.has_ended() {
            self.report(&mut state::lock());
            return Duration::ZERO;
        }
        if self.traffic.has_work() {
            Duration::ZERO
        } else {
            pause
        }
    }

    /// Tells the pager what has finished, and takes its orders. Returns how long until it needs us again.
    fn consult_pager(&mut self) -> Duration {
        let mut state = state::lock();
        self.report(&mut state);
        // After a failure the same order would come straight back.
        if std::mem::take(&mut self.has_failed) {
            return LONGEST_PAUSE;
        }
        state.take_jobs(&mut self.traffic);
        let is_starved = state.waiters > 0 && self.fences.is_empty() && self.traffic.is_copying();
        if let Some((then, was_starved)) = self.last_look.replace((Instant::now(), is_starved)) {
            state.feel_pressure(then.elapsed(), was_starved);
        }
        let pause = state.tidy_if_due().unwrap_or(IDLE_PAUSE);
        state.wake_waiters();
        self.has_news = false;
        if !self.traffic.has_work() {
            state.update_forecast();
        }
        pause
    }

    /// Each look takes the lock, and the pager's memory, from the launching thread.
    fn is_worth_consulting(&self) -> bool {
        self.has_news
            || self.has_unreported()
            || self
                .last_look
                .is_none_or(|(then, _)| then.elapsed() > LONGEST_PAUSE)
    }

    fn has_unreported(&self) -> bool {
        !self.retired.is_empty() || self.traffic.has_ended()
    }

    fn is_watching(&self) -> bool {
        !self.fences.is_empty() || self.traffic.is_copying()
    }

    fn receive(&mut self) {
        while let Ok(message) = RING.try_recv() {
            self.accept(message);
        }
    }

    fn accept(&mut self, message: Option<Fence>) {
        self.has_news = true;
        let Some(fence) = message else { return };
        match self
            .fences
            .iter_mut()
            .find(|queue| queue[0].lane == fence.lane)
        {
            Some(queue) => queue.push_back(fence),
            None => self.fences.push([fence].into()),
        }
    }

    fn poll_fences(&mut self) {
        let mut is_done = |fence: &Fence| {
            let outcome = (fence.event).and_then(|event| fence.lane.context.has_reached(event));
            self.has_faulted |= outcome == Err(CUDA_ERROR_ILLEGAL_ADDRESS);
            outcome != Ok(false)
        };
        self.fences.retain_mut(|queue| {
            while queue.front().is_some_and(&mut is_done) {
                self.retired.extend(queue.pop_front());
            }
            !queue.is_empty()
        });
    }

    /// Tells the pager what has finished.
    fn report(&mut self, state: &mut State) {
        std::mem::take(&mut state.fences.overflow)
            .into_iter()
            .for_each(|fence| self.accept(Some(fence)));
        self.has_retired |= self.has_unreported();
        self.has_news |= self.has_unreported();
        if self.has_faulted {
            state.explain_illegal_address();
        }
        self.retired.drain(..).for_each(|fence| state.retire(fence));
        for (job, outcome) in self.traffic.take_ended() {
            if let Err(error) = outcome {
                state.note_failure(error);
                self.has_failed = true;
            }
            if let Ok(device) = state.device(job.device) {
                runtime::panic_if_asked("moves");
                if let Some(recalled) = device.end_job(job, outcome.is_ok()) {
                    self.traffic.recall(recalled);
                }
            }
        }
        state.wake_waiters();
    }

    /// Finishes the moves under way, which depend on nothing else.
    fn settle(&mut self) {
        let _relaxed = RelaxedCapture::begin();
        loop {
            self.traffic.advance_and_map();
            self.report(&mut state::lock());
            if !self.traffic.is_copying() && !self.traffic.has_work() {
                return;
            }
            std::thread::sleep(POLL);
        }
    }

    /// Lets go of everything that belonged to a context which has ended.
    pub fn forget_context(&mut self, context: Context, state: &mut State) {
        self.receive();
        self.report(state);
        self.traffic.forget_context(context);
        let of_context = self
            .fences
            .extract_if(.., |queue| queue[0].lane.context == context);
        of_context.flatten().for_each(|fence| state.retire(fence));
    }
}

impl Locked {
    /// Brings a forecast that has fallen behind up to date, while launches go on.
    fn update_forecast(&mut self) {
        let lent = self
            .devices
            .iter_mut()
            .find_map(|(&ordinal, device)| Some((ordinal, device.pager.as_mut()?.lend_learner()?)));
        if let Some((ordinal, mut learner)) = lent {
            self.unlocked(|| learner.catch_up());
            if let Some(pager) = self.pager(ordinal) {
                pager.return_learner(learner);
            }
        }
    }
}

impl State {
    fn take_jobs(&mut self, traffic: &mut Traffic) {
        for (&ordinal, device) in self
            .devices
            .iter_mut()
            .filter(|(_, device)| device.pager.is_some())
        {
            device.strip_spares();
            device.balance_staging();
            device.tiers.card.shed(device.frame_limit());
            let Some(&(context, _)) = self.contexts.iter().find(|(_, on)| *on == ordinal) else {
                continue;
            };
            while let Some(job) = device.next_job(ordinal, context) {
                traffic.accept(job);
                self.transitions.note_move();
            }
        }
    }
}
