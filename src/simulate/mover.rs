//! The library's pager thread, with what its driver calls cost on an H100.

use std::collections::HashSet;

use ulms_core::mover::{self, Command};
use ulms_core::paging::{Move, MoveKind, Pager};

use super::Event;
use super::link::{Direction, Link, Speeds};
use super::machine::Observer;
use super::packing::Packer;

/// In nanoseconds, as timed inside jobs that were paging.
const GRANT: f64 = 44_000.0;
const UNMAP: f64 = 37_000.0;

/// Planning, for each page, block and expected use.
const PLANNING: f64 = 80.0;
const COPY_CALL: f64 = 8_000.0;
/// Launching a packing kernel, and asking whether it has ended.
const KERNEL_CALLS: f64 = 12_000.0;

/// The parts of the thread's turn. Each begins by telling the pager what has ended.
#[derive(Clone, Copy)]
enum Phase {
    EndCopies,
    Begin,
    Map,
}

#[derive(Clone, Copy)]
pub struct Job {
    order: Move,
    /// It is to end with the page as it was.
    is_recalled: bool,
}

pub struct Mover {
    /// When the thread is next free.
    pub time: f64,
    /// When it last finished planning, during which the host cannot use the pager.
    pub planned_at: f64,
    pub link: Link<Job>,
    /// Pages that are used from their slots.
    pub host_mapped: HashSet<u64>,
    /// Bytes copied, by direction.
    pub copied: [u64; 2],
    pub packer: Packer,
    /// GPU time of the packing kernels, until the machine takes it.
    pub kernel_time: f64,
    page_bytes: u64,
    phase: Phase,
    queues: mover::Mover<Job>,
    ended: Vec<Job>,
}

impl Mover {
    pub fn new(page_bytes: u64, speeds: Speeds, packer: Packer) -> Self {
        Self {
            time: 0.0,
            planned_at: 0.0,
            link: Link::new(speeds),
            host_mapped: HashSet::new(),
            copied: [0; 2],
            packer,
            kernel_time: 0.0,
            page_bytes,
            phase: Phase::EndCopies,
            queues: mover::Mover::default(),
            ended: Vec::new(),
        }
    }

    /// Does one part of a turn, starting at `self.time`. Returns whether more can follow at once.
    pub fn step(&mut self, pager: &mut Pager, observe: Observer<'_>) -> bool {
        for job in self.ended.drain(..) {
            if !job.is_recalled && pager.is_recalled(job.order.page) {
                let is_recalled = true;
                self.queues.await_mapping(Job { is_recalled, ..job });
            } else {
                pager.finish_move(job.order.page, !job.is_recalled);
            }
        }
        match self.phase {
            Phase::EndCopies => self.phase = Phase::Begin,
            Phase::Begin => {
                self.take_orders(pager);
                self.phase = Phase::Map;
            }
            Phase::Map => {
                self.take_orders(pager);
                self.queues.open_batch();
                self.phase = Phase::EndCopies;
            }
        }
        self.obey(observe);
        !matches!(self.phase, Phase::EndCopies) || self.queues.has_work() || !self.ended.is_empty()
    }

    fn take_orders(&mut self, pager: &mut Pager) {
        while let Some(order) = pager.next_move() {
            let is_recalled = false;
            self.queues.accept(Job { order, is_recalled });
        }
        let work = pager.take_planning_work();
        if work > 0 {
            self.time += work as f64 * PLANNING;
            self.planned_at = self.time;
        }
    }

    fn obey(&mut self, observe: Observer<'_>) {
        loop {
            self.end_copies(observe);
            let outbound = self.link.queued_bytes(Direction::Out);
            match self.queues.next_command(outbound) {
                Some(Command::Begin(job)) => self.begin(job),
                Some(Command::CopyOut(job)) => self.copy(job, Direction::Out),
                Some(Command::Map(job)) => {
                    self.time = self.link.drain(self.time, Direction::Out) + GRANT;
                    self.ended.push(job);
                }
                None => return,
            }
        }
    }

    fn end_copies(&mut self, observe: Observer<'_>) {
        self.link.advance(self.time);
        while let Some(copy) = self.link.ended.pop_front() {
            let (start, end) = (copy.start as u64, copy.end as u64);
            observe(Event::Copy {
                direction: copy.direction,
                start,
                end,
                bytes: copy.bytes,
            });
            match copy.direction {
                Direction::In => self.queues.await_mapping(copy.job),
                Direction::Out => self.ended.push(copy.job),
            }
        }
    }

    fn begin(&mut self, job: Job) {
        let Move { page, kind, .. } = job.order;
        if self.host_mapped.remove(&page) || matches!(kind, MoveKind::Evict | MoveKind::Discard) {
            self.time += UNMAP;
        }
        self.host_mapped
            .extend((kind == MoveKind::MapHost).then_some(page));
        match kind {
            MoveKind::Fetch => self.copy(job, Direction::In),
            MoveKind::Evict => self.queues.await_copy_out(job),
            MoveKind::Back | MoveKind::MapHost => self.queues.await_mapping(job),
            MoveKind::Discard => self.ended.push(job),
        }
    }

    fn copy(&mut self, job: Job, direction: Direction) {
        let order = job.order;
        let (bytes, kernel_time) = self.packer.cost_of(order);
        self.kernel_time += kernel_time;
        if kernel_time > 0.0 {
            self.time += KERNEL_CALLS;
        }
        self.time += order.data.runs(self.page_bytes).count() as f64 * COPY_CALL;
        self.copied[direction as usize] += bytes;
        self.link.enqueue(self.time, direction, job, bytes);
    }
}
