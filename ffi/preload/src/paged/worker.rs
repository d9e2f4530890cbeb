//! The pager's thread: it retires fences, and keeps both directions of each link busy.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use cuda_sys_shim::cuda::*;
use ulms_core::ring::{Channel, TrySendError};

use super::fences::Fence;
use super::moves::{Direction, Job};
use super::state::{self, POLL, State};
use crate::driver::{Context, Event, RelaxedCapture, Result, Stream};
use crate::runtime;

const RING_CAPACITY: usize = 1024;
/// The pause between looks at the GPU grows from this while nothing happens.
const SHORTEST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
const IDLE_PAUSE: Duration = Duration::from_secs(3600);
/// An event that cannot be asked this many times in a row is waited for instead.
const QUERIES_TO_TRY: usize = 4;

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
    links: Vec<Link>,
    /// Finished, and not yet reported to the pager.
    retired: Vec<Fence>,
    ended: Vec<(Job, Result)>,
}

/// One direction of one device's link.
struct Link {
    device: CUdevice,
    direction: Direction,
    context: Context,
    stream: Stream,
    copies: VecDeque<(Job, Event)>,
    spare_events: Vec<Event>,
}

/// Starts the thread if need be. Without one, whoever waits does its work.
pub fn has_thread() -> bool {
    static HAS_STARTED: LazyLock<bool> = LazyLock::new(|| {
        runtime::before_driver_exits(stop);
        runtime::without_signals(|| {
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
    worker.settle();
    body(&mut worker)
}

/// The driver is about to be torn down, and must not find our thread inside it.
extern "C" fn stop() {
    IS_EXITING.store(true, SeqCst);
    if !runtime::is_forked() {
        runtime::guard((), || while_paused(|_| ()));
    }
}

fn run() {
    let _relaxed = RelaxedCapture::begin();
    // SAFETY: it only makes this thread's short sleeps accurate.
    unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1000 as libc::c_ulong) };
    let mut last_event = Instant::now();
    loop {
        while PAUSERS.load(SeqCst) > 0 {
            std::thread::sleep(POLL);
        }
        let mut worker = runtime::lock(&WORKER);
        if is_exiting() {
            return;
        }
        let pause = runtime::guard(LONGEST_PAUSE, || worker.turn());
        if pause.is_zero() {
            last_event = Instant::now();
        } else if worker.is_watching() {
            // Sleeping, where waiting on the ring would make each launch pay for a wake-up.
            std::thread::sleep((last_event.elapsed() / 16).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        } else if PAUSERS.load(SeqCst) == 0
            && let Ok(message) = RING.recv_timeout(pause)
        {
            worker.accept(message);
            last_event = Instant::now();
        }
    }
}

/// An error means a broken context, which runs nothing more.
fn has_passed(context: Context, event: Event) -> Result<bool> {
    let query = || context.within(|| event.has_passed());
    (1..QUERIES_TO_TRY).fold(query(), |answer, _| answer.or_else(|_| query())).or_else(|_| event.wait().map(|()| true))
}

impl Worker {
    /// Does what can be done now, and returns how long it may rest unless the GPU or the ring has news.
    fn turn(&mut self) -> Duration {
        self.receive();
        self.poll_fences();
        self.poll_copies();
        let mut state = state::lock();
        let has_failed = self.ended.iter().any(|(_, outcome)| outcome.is_err());
        let has_news = self.report(&mut state);
        // One move a turn, so that a long run of mappings does not leave the link unattended.
        let job = if has_failed { None } else { state.next_job() };
        let until_tidy = state.tidy_if_due();
        if has_news || job.is_none() {
            state.wake_waiters();
        }
        let context = job.as_ref().map(|job| state.context_on(job.device));
        drop(state);
        match job.zip(context) {
            Some((job, context)) => self.begin(job, context),
            None if has_failed => return LONGEST_PAUSE,
            None if !has_news => return until_tidy.unwrap_or(IDLE_PAUSE),
            None => {}
        }
        Duration::ZERO
    }

    fn is_watching(&self) -> bool {
        !self.fences.is_empty() || self.links.iter().any(|link| !link.copies.is_empty())
    }

    fn receive(&mut self) {
        while let Ok(message) = RING.try_recv() {
            self.accept(message);
        }
    }

    fn accept(&mut self, message: Option<Fence>) {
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
        let is_done = |fence: &Fence| {
            fence
                .event
                .is_none_or(|event| has_passed(fence.lane.context, event) != Ok(false))
        };
        self.fences.retain_mut(|queue| {
            while queue.front().is_some_and(is_done) {
                self.retired.extend(queue.pop_front());
            }
            !queue.is_empty()
        });
    }

    fn poll_copies(&mut self) {
        for link in &mut self.links {
            while let Some(&(_, event)) = link.copies.front() {
                let outcome = has_passed(link.context, event);
                let Some((mut job, _)) = (outcome != Ok(false))
                    .then(|| link.copies.pop_front())
                    .flatten()
                else {
                    break;
                };
                link.spare_events.push(event);
                let outcome = outcome
                    .and_then(|_| job.conclude())
                    .inspect_err(|_| job.undo());
                self.ended.push((job, outcome));
            }
        }
    }

    /// Tells the pager what has finished. True if anything had.
    fn report(&mut self, state: &mut State) -> bool {
        let has_news =
            !(self.retired.is_empty() && self.ended.is_empty() && state.fences.overflow.is_empty());
        std::mem::take(&mut state.fences.overflow)
            .into_iter()
            .for_each(|fence| self.accept(Some(fence)));
        self.retired.drain(..).for_each(|fence| state.retire(fence));
        for (job, outcome) in self.ended.drain(..) {
            match outcome {
                Ok(()) => state.progress += 1,
                Err(error) => state.failures = (state.failures.0 + 1, Some(error)),
            }
            if let Ok(device) = state.device(job.device) {
                device.end_job(job, outcome.is_ok());
            }
        }
        has_news
    }

    fn begin(&mut self, mut job: Job, context: Result<Context>) {
        let queued = context.and_then(|context| {
            context.within(|| {
                job.prepare()?;
                job.direction()
                    .map(|direction| self.queue_copy(&job, direction, context))
                    .transpose()
            })
        });
        match queued {
            Ok(Some((link, event))) => self.links[link].copies.push_back((job, event)),
            Ok(None) => self.ended.push((job, Ok(()))),
            Err(error) => {
                job.undo();
                self.ended.push((job, Err(error)));
            }
        }
    }

    /// Returns the index of the link, and an event behind the copy.
    fn queue_copy(
        &mut self,
        job: &Job,
        direction: Direction,
        context: Context,
    ) -> Result<(usize, Event)> {
        let device = job.device;
        let known = self
            .links
            .iter()
            .position(|link| (link.device, link.direction) == (device, direction));
        if known.is_none() {
            let (copies, spare_events) = Default::default();
            self.links.push(Link {
                device,
                direction,
                context,
                stream: context.new_stream()?,
                copies,
                spare_events,
            });
        }
        let index = known.unwrap_or(self.links.len() - 1);
        let link = &mut self.links[index];
        let event = link
            .spare_events
            .pop()
            .map_or_else(|| link.context.new_event(CU_EVENT_DISABLE_TIMING), Ok)?;
        job.copy(link.stream)
            .and_then(|()| event.record(link.stream))
            .inspect_err(|_| {
                link.spare_events.push(event);
                // Part of the copy may be queued.
                link.context.wait_out(link.stream);
            })?;
        Ok((index, event))
    }

    /// Waits for the copies in flight, which depend on nothing else.
    fn settle(&mut self) {
        let _relaxed = RelaxedCapture::begin();
        self.poll_copies();
        while self.links.iter().any(|link| !link.copies.is_empty()) {
            std::thread::sleep(POLL);
            self.poll_copies();
        }
        let mut state = state::lock();
        self.report(&mut state);
        state.wake_waiters();
    }

    /// Lets go of everything that belonged to a context which has ended.
    pub fn forget_context(&mut self, context: Context, state: &mut State) {
        self.receive();
        self.report(state);
        self.links.retain(|link| link.context != context);
        let of_context = self
            .fences
            .extract_if(.., |queue| queue[0].lane.context == context);
        of_context.flatten().for_each(|fence| state.retire(fence));
    }
}

impl State {
    fn next_job(&mut self) -> Option<Job> {
        for device in self
            .devices
            .values_mut()
            .filter(|device| device.pager.is_some())
        {
            device.strip_spares();
            device.stock.shed_frames(device.frame_limit());
        }
        let contexts = &self.contexts;
        let mut reachable = self
            .devices
            .iter_mut()
            .filter(|(ordinal, _)| contexts.iter().any(|(_, on)| on == *ordinal));
        let job = reachable.find_map(|(&ordinal, device)| device.next_job(ordinal))?;
        self.mode.note_move();
        Some(job)
    }
}
