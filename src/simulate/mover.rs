//! The engine's pager thread: the order of its driver calls, and what they cost on an H100.
//!
//! The driver grants access to a mapping with the copy engine that also copies to the host. So a
//! grant waits for the outbound queue to empty, and grants go in batches between the evictions.

use std::collections::{HashSet, VecDeque};

use ulms_core::paging::{GRANTS_IN_A_BATCH, Move, MoveKind, OUTBOUND_BYTES, Pager};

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
    Discard,
    Grant,
}

pub struct Mover {
    /// When the thread is next free.
    pub time: f64,
    /// When it last finished planning, during which the host cannot use the pager.
    pub planned_at: f64,
    pub link: Link,
    /// Pages that are used from their slots.
    pub host_mapped: HashSet<u64>,
    /// Bytes copied, by direction.
    pub copied: [u64; 2],
    pub packer: Packer,
    /// GPU time of the packing kernels, until the machine takes it.
    pub kernel_time: f64,
    page_bytes: u64,
    phase: Phase,
    /// Moves that have yet to unmap their page or start their copy.
    unstarted: Vec<Move>,
    /// Pages to be mapped, and whether that completes their move.
    grants: VecDeque<(u64, bool)>,
    evictions: VecDeque<Move>,
    ended: Vec<(u64, bool)>,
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
            unstarted: Vec::new(),
            grants: VecDeque::new(),
            evictions: VecDeque::new(),
            ended: Vec::new(),
        }
    }

    /// Does one part of a turn, starting at `self.time`. Returns whether more can follow at once.
    pub fn step(&mut self, pager: &mut Pager, observe: Observer<'_>) -> bool {
        for (page, has_moved) in self.ended.drain(..) {
            if has_moved && pager.is_recalled(page) {
                self.grants.push_back((page, false));
            } else {
                pager.finish_move(page, has_moved);
            }
        }
        self.link.advance(self.time);
        match self.phase {
            Phase::EndCopies => {
                if self.grants.is_empty() {
                    self.evict();
                }
                self.end_copies(observe);
                self.start();
                self.phase = Phase::Discard;
            }
            Phase::Discard => {
                self.take_orders(pager);
                self.start();
                self.phase = Phase::Grant;
            }
            Phase::Grant => {
                self.take_orders(pager);
                self.grant();
                self.evict();
                self.phase = Phase::EndCopies;
                return !(self.ended.is_empty()
                    && self.unstarted.is_empty()
                    && self.grants.is_empty()
                    && self.link.ended.is_empty());
            }
        }
        true
    }

    fn take_orders(&mut self, pager: &mut Pager) {
        while let Some(order) = pager.next_move() {
            match order.kind {
                MoveKind::Back | MoveKind::MapHost => {
                    self.host_mapped
                        .extend((order.kind == MoveKind::MapHost).then_some(order.page));
                    self.grants.push_back((order.page, true));
                }
                _ => self.unstarted.push(order),
            }
        }
        let work = pager.take_planning_work();
        if work > 0 {
            self.time += work as f64 * PLANNING;
            self.planned_at = self.time;
        }
    }

    fn end_copies(&mut self, observe: Observer<'_>) {
        while let Some(copy) = self.link.ended.pop_front() {
            let (start, end) = (copy.start as u64, copy.end as u64);
            observe(Event::Copy {
                direction: copy.direction,
                start,
                end,
                bytes: copy.bytes,
            });
            match copy.direction {
                Direction::In => self.grants.push_back((copy.page, true)),
                Direction::Out => self.ended.push((copy.page, true)),
            }
        }
    }

    fn start(&mut self) {
        for order in std::mem::take(&mut self.unstarted) {
            if self.host_mapped.remove(&order.page) || order.kind != MoveKind::Fetch {
                self.time += UNMAP;
            }
            match order.kind {
                MoveKind::Fetch => self.copy(order, Direction::In),
                MoveKind::Evict => self.evictions.push_back(order),
                _ => self.ended.push((order.page, true)),
            }
        }
    }

    fn grant(&mut self) {
        for _ in 0..GRANTS_IN_A_BATCH {
            let Some(grant) = self.grants.pop_front() else {
                return;
            };
            self.time = self.link.drain(self.time, Direction::Out) + GRANT;
            self.ended.push(grant);
        }
    }

    fn evict(&mut self) {
        self.link.advance(self.time);
        while self.link.queued_bytes(Direction::Out) < OUTBOUND_BYTES
            && let Some(order) = self.evictions.pop_front()
        {
            self.copy(order, Direction::Out);
        }
    }

    fn copy(&mut self, order: Move, direction: Direction) {
        let (bytes, kernel_time) = self.packer.cost_of(order);
        self.kernel_time += kernel_time;
        if kernel_time > 0.0 {
            self.time += KERNEL_CALLS;
        }
        self.time += order.data.runs(self.page_bytes).count() as f64 * COPY_CALL;
        self.copied[direction as usize] += bytes;
        self.link.enqueue(self.time, direction, order.page, bytes);
    }
}
