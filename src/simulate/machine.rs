//! The clocks of a paging program: its own thread, the worker, the link and the GPU.
//!
//! The *host* is whichever thread makes the calls, the program's or the relay. It leads: before it
//! does anything, the worker catches up with it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};
use ulms_core::costs::TRACKING;
use ulms_core::engine::{Batch, Engine, Event, Latches, Packing, Phase, Position};
use ulms_core::epoch::enter;
use ulms_core::paging::{Access, Operation, Tier, pages_of};
use ulms_core::tracker::Tracker;
use ulms_core::tuning::TUNING;

use super::conditions::Conditions;
use super::outcome::Totals;
use super::worker::Worker;
use super::{Observer, Outcome};

/// The nanoseconds that the driver takes for an operation, and a framework if the trace does not say.
const ISSUE: f64 = 4_000.0;
const FRAMEWORK: f64 = 4_000.0;
/// Those that the program takes to hand an operation and its tensors to the relay.
const RELAYING: f64 = 1_500.0;
/// Those that the host takes to record an event.
const FENCE: f64 = 5_000.0;
/// Those that the worker takes to notice something, and a waiting host to wake.
const WAKE: f64 = 20_000.0;
/// How many operations the host can be ahead of the GPU.
const QUEUE_DEPTH: usize = 1000;
/// A host that queues nothing for this long is not working on a step: it waits for a person or a
/// request, compiles, or saves a checkpoint.
const PAUSE: f64 = 250e6;

/// When an operation ran, and how long the GPU had waited for its pages.
pub struct Timing {
    pub start: f64,
    pub end: f64,
    pub stall: f64,
    /// The part of its time that it spent on pages in host memory.
    pub across_the_link: f64,
}

pub struct Machine {
    pub engine: Engine,
    pub outcome: Outcome,
    latches: Arc<Latches>,
    page_bytes: u64,
    /// The bytes in use on the card and on the host, as last observed.
    memory: [u64; 2],
    host: f64,
    /// Earlier than the host's time while the relay is behind.
    program: f64,
    has_host_times: bool,
    worker: Worker,
    /// GPU time that packing has taken from queued work, to be added to the next operation.
    delay: f64,
    /// The worker waits for a copy, a fence or the host.
    asleep: bool,
    /// All streams share one queue and one lane, since a trace does not say how they depend on each other.
    gpu: f64,
    stream_ends: HashMap<u64, f64>,
    queued: VecDeque<f64>,
    last: Position,
    /// The work with no fence behind it yet.
    batch: Batch,
    fences: VecDeque<(f64, Position)>,
}

impl Machine {
    pub fn new(budget: u64, page_bytes: u64, conditions: &Conditions) -> Self {
        let packing = match (conditions.savings, conditions.host_limit) {
            (None, _) => Packing::Never,
            (_, None) => Packing::Auto,
            _ => Packing::Always,
        };
        let engine = Engine::new(budget, page_bytes, packing);
        Self {
            latches: engine.latches(),
            engine,
            outcome: Outcome {
                gpu_memory: budget,
                ..Outcome::default()
            },
            page_bytes,
            memory: [0; 2],
            host: 0.0,
            program: 0.0,
            has_host_times: false,
            worker: Worker::new(conditions, page_bytes),
            delay: 0.0,
            asleep: true,
            gpu: 0.0,
            stream_ends: HashMap::new(),
            queued: VecDeque::new(),
            last: Position { lane: 0, number: 0 },
            batch: Batch::default(),
            fences: VecDeque::new(),
        }
    }

    /// When everything issued so far is done.
    pub fn end(&self) -> f64 {
        self.host.max(self.gpu)
    }

    pub fn tell(&mut self, event: Event<'_>) {
        self.engine.apply(event, &enter());
    }

    /// An allocation or a tensor is born, and gets its memory at once.
    pub fn create(&mut self, range: Range<u64>, observe: Observer<'_>) {
        for _ in 0..self.engine.frames_lacking() / self.page_bytes {
            let stocked = self.worker.create(Tier::Card);
            self.tell(stocked);
        }
        if self.engine.lacks_grant() {
            let granted = (self.worker).grant(self.engine.grant_wanted(self.worker.available));
            self.tell(granted);
        }
        self.note_write(&range);
        self.tell(Event::Created(range.clone()));
        if self.engine.is_outgrown() {
            self.tell(Event::PagingBegan);
        } else if self.engine.phase() == Phase::Fitting && !self.engine.is_resident(&range) {
            self.work_in_host(observe);
        }
    }

    pub fn note_write(&mut self, range: &Range<u64>) {
        self.worker.codec.note_write(range, self.page_bytes);
    }

    /// As the driver's own free does, this waits for all work.
    pub fn free(&mut self, placed: Range<u64>, observe: Observer<'_>) {
        self.fence();
        self.synchronize(None, observe);
        self.tell(Event::Freed(placed.clone()));
        self.tell(Event::Vacated(placed));
        if self.engine.phase() == Phase::Fitting {
            self.tell(Event::Tidy);
            self.work_in_host(observe);
        }
    }

    fn work_in_host(&mut self, observe: Observer<'_>) {
        while self.worker.step(&mut self.engine, &enter(), observe) {}
        self.note_memory(self.end(), observe);
    }

    /// The first paged operation waits for the work from before, and tells the engine what is dropped.
    pub fn finish_starting(&mut self, tracker: &Tracker, observe: Observer<'_>) {
        if self.engine.phase() == Phase::Starting {
            self.synchronize(None, observe);
            tracker.for_each_dropped(0..u64::MAX, &enter(), |it| self.tell(Event::Dropped(it)));
            self.tell(Event::BuffersLoaded(TUNING.most_buffers));
            self.tell(Event::EarlierWorkFinished);
        }
    }

    /// The program waits for the relay.
    pub fn catch_up(&mut self) {
        self.program = self.host;
    }

    fn is_relay_open(&self) -> bool {
        let oldest = (self.queued.len()).checked_sub(TUNING.relayed_lead as usize);
        self.engine.phase() != Phase::Fitting
            && !self.engine.may_refuse()
            && oldest.is_none_or(|it| self.queued[it] <= self.program)
    }

    /// Holds the host until the operation's pages are ready, then queues it.
    pub fn run(
        &mut self,
        operation: Operation<'_>,
        can_be_relayed: bool,
        stream: u64,
        nanos: u64,
        observe: Observer<'_>,
    ) -> Result<Timing> {
        let is_relayed = can_be_relayed && self.is_relay_open();
        if !self.has_host_times {
            self.work_for(FRAMEWORK, observe);
        }
        if is_relayed {
            self.work_for(RELAYING, observe);
        }
        let room_at = if self.queued.len() >= QUEUE_DEPTH {
            self.queued.pop_front()
        } else {
            None
        };
        let is_paging = self.engine.phase() != Phase::Fitting;
        let issue = ISSUE + if is_paging { TRACKING } else { 0.0 };
        self.wait_until((self.host + issue).max(room_at.unwrap_or(0.0)), observe);
        if self.worker.mapping.contains(&self.host) {
            self.wait_until(self.worker.mapping.end + WAKE, observe);
        }
        let unhindered = self.end();
        let in_place = match is_paging {
            true => self.start(operation, observe)?,
            false => 0,
        };
        let start = self.end();
        let across_the_link = self.worker.link.read_in_place(in_place);
        let slowdown = std::mem::take(&mut self.delay) + across_the_link;
        self.gpu = start + nanos as f64 + slowdown;
        self.queued.push_back(self.gpu);
        self.stream_ends.insert(stream, self.gpu);
        if is_paging
            && (self.batch.add(operation.touches, self.page_bytes)
                || operation.access != Access::Listed)
        {
            self.fence();
        }
        if (self.worker.ending.take()).is_some_and(|it| self.engine.can_end_paging(it)) {
            self.tell(Event::PagingEnded);
        }
        if !is_relayed {
            self.catch_up();
        }
        let stall = start - unhindered;
        self.outcome.totals.stalled += stall;
        self.outcome.totals.in_place += u64::from(in_place > 0);
        Ok(Timing {
            start,
            end: self.gpu,
            stall,
            across_the_link,
        })
    }

    /// Returns the bytes that the operation uses from their slots.
    fn start(&mut self, operation: Operation<'_>, observe: Observer<'_>) -> Result<u64> {
        let (lane, number) = (self.last.lane, self.last.number + 1);
        let position = Position { lane, number };
        if operation.access == Access::Listed && self.latches.take(operation.touches, &enter()) {
            self.tell(Event::Started(operation, position));
            self.wake_worker();
            self.last = position;
            return Ok(0);
        }
        self.fence();
        self.wait_until(self.worker.planned_at, observe);
        let Some(ticket) = self.engine.submit(operation) else {
            return Ok(0);
        };
        self.wake_worker();
        let must_wait = self.engine.is_waiting(ticket);
        while self.engine.is_waiting(ticket) {
            if self.engine.refusal(ticket).is_some() {
                bail!(
                    "a kernel needs more memory mapped at once than the budget and the host limit hold"
                );
            }
            let Some(time) = self.next_step() else {
                bail!(
                    "the engine has stopped with an operation still waiting; this is a bug in ulms"
                );
            };
            self.host = self.host.max(time);
            self.step_worker(time, observe);
        }
        self.tell(Event::Queued(ticket, position));
        if must_wait {
            self.wait_until(self.host + WAKE, observe);
        }
        self.last = position;
        let pages = (operation.wanted().iter()).flat_map(|it| pages_of(&it.range, self.page_bytes));
        let in_slots = pages.filter(|&page| !self.engine.is_resident(&(page..page + 1)));
        Ok(in_slots.collect::<HashSet<_>>().len() as u64 * self.page_bytes)
    }

    fn work_for(&mut self, nanos: f64, observe: Observer<'_>) {
        self.program += nanos;
        self.wait_until(self.program, observe);
    }

    /// The program does work of its own.
    pub fn work(&mut self, nanos: u64, observe: Observer<'_>) {
        self.has_host_times = true;
        let resumed = self.program + nanos as f64;
        if (nanos as f64) < PAUSE || resumed <= self.end() {
            return self.work_for(nanos as f64, observe);
        }
        let began = self.end();
        self.wait_until(began, observe);
        while let Some(time) = (self.next_step()).filter(|&it| it <= resumed.min(began + PAUSE)) {
            self.wait_until(time, observe);
        }
        self.outcome.totals.paused += self.host - began;
        self.outcome.skipped += resumed - self.host;
        self.catch_up();
    }

    pub fn totals(&self) -> Totals {
        let [bytes_in, bytes_out] = self.worker.copied;
        Totals {
            time: self.end(),
            bytes_in,
            bytes_out,
            bytes_on_disk: self.worker.on_disk,
            ..self.outcome.totals
        }
    }

    /// The program waits for one stream, or for all.
    pub fn synchronize(&mut self, stream: Option<u64>, observe: Observer<'_>) {
        let end = stream.map_or(Some(self.gpu), |stream| self.stream_ends.remove(&stream));
        self.wait_until(end.unwrap_or(0.0), observe);
        self.catch_up();
    }

    fn note_memory(&mut self, time: f64, observe: Observer<'_>) {
        let [slots, bank, disk] =
            [Tier::Slots, Tier::Bank, Tier::Disk].map(|it| self.engine.stock_bytes(it));
        self.outcome.peak_disk_bytes = self.outcome.peak_disk_bytes.max(disk);
        let memory = [self.engine.used_frame_bytes(), slots + bank];
        if std::mem::replace(&mut self.memory, memory) == memory {
            return;
        }
        let [device_bytes, host_bytes] = memory;
        self.outcome.peak_device_bytes = self.outcome.peak_device_bytes.max(device_bytes);
        self.outcome.peak_host_bytes = self.outcome.peak_host_bytes.max(host_bytes);
        observe(super::Event::Memory {
            time: time as u64,
            device_bytes,
            host_bytes,
        });
    }

    fn fence(&mut self) {
        if !self.batch.is_empty() {
            self.batch.restart();
            self.host += FENCE;
            self.fences.push_back((self.gpu, self.last));
        }
    }

    fn wake_worker(&mut self) {
        if self.asleep {
            let noticed = self.host.max(self.worker.time) + WAKE;
            self.worker.time = self.next_step().map_or(noticed, |other| other.min(noticed));
            self.asleep = false;
        }
    }

    fn wait_until(&mut self, time: f64, observe: Observer<'_>) {
        self.host = self.host.max(time);
        while let Some(time) = self.next_step().filter(|&time| time <= self.host) {
            self.step_worker(time, observe);
        }
    }

    fn next_step(&self) -> Option<f64> {
        if !self.asleep {
            return Some(self.worker.time);
        }
        let ends = [
            self.worker.next_end(),
            self.fences.front().map(|(end, _)| *end),
        ];
        ends.into_iter()
            .flatten()
            .reduce(f64::min)
            .map(|end| end.max(self.worker.time) + WAKE)
    }

    fn step_worker(&mut self, time: f64, observe: Observer<'_>) {
        while let Some(&(_, position)) = self.fences.front().filter(|(end, _)| *end <= time) {
            self.tell(Event::Finished(position));
            self.fences.pop_front();
        }
        self.worker.time = time;
        self.asleep = !self.worker.step(&mut self.engine, &enter(), observe);
        let kernel_time = std::mem::take(&mut self.worker.kernel_time);
        self.delay += kernel_time.min(self.gpu - time).max(0.0);
        self.note_memory(time, observe);
    }
}
