//! The clocks of a paging program: its host thread, the pager thread, the link and the GPU.
//!
//! The host leads. Before it does anything, the pager thread catches up with it.

use std::collections::{HashMap, HashSet, VecDeque};

use anyhow::{Result, bail};
use ulms_core::paging::{Batch, Operation, Pager, Ticket};

use super::link::Speeds;
use super::mover::Mover;
use super::packing::Packer;
use super::{Event, Outcome};

/// The nanoseconds that the host takes for an operation, and the pager thread to notice something.
const ISSUE: f64 = 8_000.0;
const WAKE: f64 = 20_000.0;
/// What an operation and its tensors cost the host besides, while paging, with cold caches.
const TRACKING: f64 = 4_000.0;
/// How many operations the host can be ahead of the GPU.
const QUEUE_DEPTH: usize = 1000;

pub type Observer<'a> = &'a mut dyn FnMut(Event<'_>);

/// When an operation ran, and how long the GPU had waited for its pages.
pub struct Timing {
    pub start: f64,
    pub end: f64,
    pub stall: f64,
}

pub struct Machine {
    /// Absent until the allocations outgrow the budget.
    pub pager: Option<Pager>,
    pub outcome: Outcome,
    page_bytes: u64,
    host: f64,
    pub mover: Mover,
    /// GPU time that packing has taken from queued work, to be added to the next operation.
    delay: f64,
    /// The pager thread waits for a copy, a fence or the host.
    asleep: bool,
    /// All streams share one queue, since a trace does not say how they depend on each other.
    gpu: f64,
    stream_ends: HashMap<u64, f64>,
    queued: VecDeque<f64>,
    /// The work with no event behind it yet, and its one ticket.
    batch: Option<(Batch, Ticket)>,
    fenced: VecDeque<(f64, Ticket)>,
}

impl Machine {
    pub fn new(budget: u64, page_bytes: u64, speeds: Speeds) -> Self {
        Self {
            pager: None,
            outcome: Outcome {
                gpu_memory: budget,
                ..Outcome::default()
            },
            page_bytes,
            host: 0.0,
            mover: Mover::new(
                page_bytes,
                speeds,
                Packer::new(speeds.savings, budget, page_bytes),
            ),
            delay: 0.0,
            asleep: true,
            gpu: 0.0,
            stream_ends: HashMap::new(),
            queued: VecDeque::new(),
            batch: None,
            fenced: VecDeque::new(),
        }
    }

    /// When everything issued so far is done.
    pub fn end(&self) -> f64 {
        self.host.max(self.gpu)
    }

    /// Holds the host until the operation's pages are ready, then queues it.
    pub fn run(
        &mut self,
        operation: Operation<'_>,
        stream: u64,
        nanos: u64,
        observe: Observer<'_>,
    ) -> Result<Timing> {
        let room_at = if self.queued.len() >= QUEUE_DEPTH {
            self.queued.pop_front()
        } else {
            None
        };
        let issue = ISSUE + self.pager.as_ref().map_or(0.0, |_| TRACKING);
        self.wait_until((self.host + issue).max(room_at.unwrap_or(0.0)), observe);
        let unhindered = self.end();
        self.wait_until(self.mover.planned_at, observe);
        let ticket = self.pager.as_mut().map(|pager| pager.submit(operation));
        let mut duration = nanos as f64 + std::mem::take(&mut self.delay);
        if let Some(ticket) = ticket {
            self.wake_pager();
            self.hold_until(|pager| pager.is_ready(ticket), observe)?;
            duration += self
                .mover
                .link
                .read_in_place(self.bytes_in_slots(operation));
        }
        let start = self.end();
        self.gpu = start + duration;
        self.queued.push_back(self.gpu);
        self.stream_ends.insert(stream, self.gpu);
        if let Some(ticket) = ticket {
            self.add_to_batch(ticket, operation);
        }
        let stall = start - unhindered;
        self.outcome.stall_seconds += stall / 1e9;
        Ok(Timing {
            start,
            end: self.gpu,
            stall,
        })
    }

    /// The host does work of its own.
    pub fn work(&mut self, nanos: u64, observe: Observer<'_>) {
        self.wait_until(self.host + nanos as f64, observe);
    }

    /// The host waits for one stream, or for all.
    pub fn synchronize(&mut self, stream: Option<u64>, observe: Observer<'_>) {
        self.fence();
        let end = stream.map_or(Some(self.gpu), |stream| self.stream_ends.remove(&stream));
        self.wait_until(end.unwrap_or(0.0), observe);
    }

    pub fn remove_page(&mut self, page: u64, observe: Observer<'_>) -> Result<()> {
        self.hold_until(|pager| pager.remove_page(page), observe)?;
        self.mover.host_mapped.remove(&page);
        Ok(())
    }

    pub fn note_memory(&mut self, time: f64, frames: usize, slots: usize, observe: Observer<'_>) {
        let (device_bytes, host_bytes) = (
            frames as u64 * self.page_bytes,
            slots as u64 * self.page_bytes,
        );
        self.outcome.peak_device_bytes = self.outcome.peak_device_bytes.max(device_bytes);
        self.outcome.peak_host_bytes = self.outcome.peak_host_bytes.max(host_bytes);
        observe(Event::Memory {
            time: time as u64,
            device_bytes,
            host_bytes,
        });
    }

    fn bytes_in_slots(&self, operation: Operation<'_>) -> u64 {
        if self.mover.host_mapped.is_empty() {
            return 0;
        }
        let pages = operation.touches.iter().flat_map(|touch| {
            (touch.range.start & !(self.page_bytes - 1)..touch.range.end)
                .step_by(self.page_bytes as usize)
        });
        let in_slots: HashSet<_> = pages
            .filter(|page| self.mover.host_mapped.contains(page))
            .collect();
        in_slots.len() as u64 * self.page_bytes
    }

    fn add_to_batch(&mut self, ticket: Ticket, operation: Operation<'_>) {
        let (batch, kept) = self.batch.get_or_insert((Batch::default(), ticket));
        let has_grown = self
            .pager
            .as_mut()
            .and_then(|pager| pager.merge(*kept, ticket));
        let sizes = operation
            .touches
            .iter()
            .map(|touch| touch.range.end - touch.range.start);
        batch.count(sizes.sum(), has_grown != Some(false));
        if batch.is_full() {
            self.fence();
        }
    }

    fn fence(&mut self) {
        self.fenced
            .extend(self.batch.take().map(|(_, ticket)| (self.gpu, ticket)));
    }

    fn wake_pager(&mut self) {
        if self.asleep {
            let noticed = self.host.max(self.mover.time) + WAKE;
            self.mover.time = self
                .next_pager_step()
                .map_or(noticed, |other| other.min(noticed));
            self.asleep = false;
        }
    }

    fn wait_until(&mut self, time: f64, observe: Observer<'_>) {
        self.host = self.host.max(time);
        while let Some(time) = self.next_pager_step().filter(|&time| time <= self.host) {
            self.step_pager(time, observe);
        }
    }

    fn hold_until(
        &mut self,
        mut done: impl FnMut(&mut Pager) -> bool,
        observe: Observer<'_>,
    ) -> Result<()> {
        while !self.pager.as_mut().is_none_or(&mut done) {
            self.fence();
            let Some(time) = self.next_pager_step() else {
                bail!(
                    "the pager has stopped with an operation still waiting; this is a bug in ulms"
                );
            };
            self.host = self.host.max(time);
            self.step_pager(time, observe);
        }
        Ok(())
    }

    fn next_pager_step(&self) -> Option<f64> {
        if !self.asleep {
            return Some(self.mover.time);
        }
        let ends = [
            self.mover.link.next_end().map(|(end, _)| end),
            self.fenced.front().map(|(end, _)| *end),
        ];
        ends.into_iter()
            .flatten()
            .reduce(f64::min)
            .map(|end| end.max(self.mover.time) + WAKE)
    }

    fn step_pager(&mut self, time: f64, observe: Observer<'_>) {
        let Some(pager) = &mut self.pager else {
            return;
        };
        while let Some(&(_, ticket)) = self.fenced.front().filter(|(end, _)| *end <= time) {
            pager.complete(ticket);
            self.fenced.pop_front();
        }
        let before = (pager.frames_in_use(), pager.slots_in_use());
        self.mover.time = time;
        self.asleep = !self.mover.step(pager, observe);
        let kernel_time = std::mem::take(&mut self.mover.kernel_time);
        self.delay += kernel_time.min(self.gpu - time).max(0.0);
        [self.outcome.bytes_in, self.outcome.bytes_out] = self.mover.copied;
        let (frames, slots) = (pager.frames_in_use(), pager.slots_in_use());
        if (frames, slots) != before {
            self.note_memory(time, frames, slots, observe);
        }
    }
}
