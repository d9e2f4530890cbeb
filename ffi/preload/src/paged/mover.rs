//! The moves under way, and the order of their driver calls.
//!
//! The driver writes page tables with the copy engine that also copies to the host. So granting access
//! to a mapping waits until no outbound copy is queued, and the outbound link stands still meanwhile.
//! Grants therefore go in batches between batches of evictions, and all else happens while those run.

use std::collections::VecDeque;

use cuda_sys_shim::cuda::*;
use ulms_core::paging::MoveKind;

use super::moves::{Direction, Job};
use crate::driver::{Context, Event, Result, Stream};

/// What may be queued outbound, and so how long a grant may wait: about a millisecond.
const OUTBOUND_BYTES: u64 = 48 << 20;
/// A longer batch would leave both directions of the link unattended.
const GRANTS_IN_A_BATCH: usize = 8;

#[derive(Default)]
pub struct Mover {
    discards: Vec<Job>,
    /// Moves that begin by mapping something. Fetches come first.
    grants: VecDeque<Job>,
    evictions: VecDeque<Job>,
    links: Vec<Link>,
    /// The copy is over, and the mapping that follows it is still to do.
    copied: Vec<(Job, Result)>,
    /// For the pager to be told.
    pub ended: Vec<(Job, Result)>,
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

impl Mover {
    pub fn accept(&mut self, job: Job) {
        match job.kind() {
            MoveKind::Discard => self.discards.push(job),
            MoveKind::Evict => self.evictions.push_back(job),
            MoveKind::Back | MoveKind::MapHost => self.grants.push_back(job),
            MoveKind::Fetch => {
                let after_fetches = self
                    .grants
                    .partition_point(|other| other.kind() == MoveKind::Fetch);
                self.grants.insert(after_fetches, job);
            }
        }
    }

    /// Whether a copy is on a link.
    pub fn is_copying(&self) -> bool {
        self.links.iter().any(|link| !link.copies.is_empty())
    }

    /// Whether there is something to do without waiting for a copy.
    pub fn has_work(&self) -> bool {
        !(self.discards.is_empty()
            && self.grants.is_empty()
            && self.copied.is_empty()
            && self.ended.is_empty())
    }

    /// Unmaps the pages that have been copied out, and the dead ones. True if there were any.
    pub fn unmap(&mut self) -> bool {
        let ended_before = self.ended.len();
        for (mut job, outcome) in self.copied.drain(..) {
            let outcome = outcome
                .and_then(|()| job.conclude())
                .inspect_err(|_| job.undo());
            self.ended.push((job, outcome));
        }
        std::mem::take(&mut self.discards)
            .into_iter()
            .for_each(|job| self.begin(job));
        self.ended.len() > ended_before
    }

    /// Runs a batch of grants, and then at once gives the outbound link its next copies.
    pub fn grant(&mut self) {
        for _ in 0..GRANTS_IN_A_BATCH {
            self.grants
                .pop_front()
                .into_iter()
                .for_each(|job| self.begin(job));
        }
        self.poll_copies();
        self.evict();
    }

    /// Notices finished copies, and keeps the outbound link busy unless a grant is waiting for it.
    pub fn tend_links(&mut self) {
        self.poll_copies();
        if self.grants.is_empty() {
            self.evict();
        }
    }

    /// The links of an ended context went with it. No move may be under way.
    pub fn forget_context(&mut self, context: Context) {
        self.links.retain(|link| link.context != context);
    }

    fn evict(&mut self) {
        while let Some(job) = self.evictions.front() {
            let link = self
                .link_of(job, Direction::Out)
                .map(|index| &self.links[index]);
            let queued: u64 = link
                .iter()
                .flat_map(|link| &link.copies)
                .map(|(job, _)| job.bytes())
                .sum();
            if queued >= OUTBOUND_BYTES {
                return;
            }
            self.evictions
                .pop_front()
                .into_iter()
                .for_each(|job| self.begin(job));
        }
    }

    fn poll_copies(&mut self) {
        for link in &mut self.links {
            while let Some(&(_, event)) = link.copies.front() {
                let outcome = link.context.has_reached(event);
                if outcome == Ok(false) {
                    break;
                }
                link.spare_events.push(event);
                self.copied.extend(
                    link.copies
                        .pop_front()
                        .map(|(job, _)| (job, outcome.map(drop))),
                );
            }
        }
    }

    fn begin(&mut self, mut job: Job) {
        let queued = job.context.within(|| {
            job.prepare()?;
            job.direction()
                .map(|direction| self.queue_copy(&job, direction))
                .transpose()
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

    fn link_of(&self, job: &Job, direction: Direction) -> Option<usize> {
        self.links
            .iter()
            .position(|link| (link.device, link.direction) == (job.device, direction))
    }

    /// Returns the index of the link, and an event behind the copy.
    fn queue_copy(&mut self, job: &Job, direction: Direction) -> Result<(usize, Event)> {
        let known = self.link_of(job, direction);
        if known.is_none() {
            let (device, context, (copies, spare_events)) =
                (job.device, job.context, Default::default());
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
}
