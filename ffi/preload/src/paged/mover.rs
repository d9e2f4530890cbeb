//! The moves under way, and the order of their driver calls.
//!
//! The driver writes page tables with the copy engine that also copies to the host. So granting access
//! to a mapping waits until no outbound copy is queued, and the outbound link stands still meanwhile.
//! Grants therefore go in batches between batches of evictions, and all else happens while those run.

use std::collections::VecDeque;

use cuda_sys_shim::cuda::*;
use ulms_core::paging::{GRANTS_IN_A_BATCH, OUTBOUND_BYTES};

use super::moves::{Direction, Job};
use super::packing::{Kernel, Step};
use crate::driver::{Context, Event, Result, Stream};

#[derive(Default)]
pub struct Mover {
    /// Until the pager's lock has been let go.
    unstarted: Vec<Job>,
    /// Moves whose data is in place, and whose page is still to be mapped.
    grants: VecDeque<Job>,
    evictions: VecDeque<Job>,
    links: Vec<Link>,
    /// Moves that wait for a kernel of ours, each with an event behind it.
    kernels: Vec<(Job, Context, Event)>,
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
        self.unstarted.push(job);
    }

    /// Maps a page again that had all but left.
    pub fn recall(&mut self, job: Job) {
        self.grants.push_back(job);
    }

    /// Whether some move waits for the GPU: for a copy, a kernel, or its turn at either.
    pub fn is_copying(&self) -> bool {
        !(self.kernels.is_empty() && self.evictions.is_empty())
            || self.links.iter().any(|link| !link.copies.is_empty())
    }

    /// Whether there is something to do without waiting for a copy.
    pub fn has_work(&self) -> bool {
        !(self.unstarted.is_empty() && self.grants.is_empty() && self.ended.is_empty())
    }

    /// Unmaps the pages of new moves, and starts their copies. True if that has ended some.
    pub fn start(&mut self) -> bool {
        let ended_before = self.ended.len();
        for job in std::mem::take(&mut self.unstarted) {
            self.begin(job);
            self.tend_links();
        }
        self.ended.len() > ended_before
    }

    /// Runs a batch of grants, and then at once gives the outbound link its next copies.
    pub fn grant(&mut self) {
        self.start();
        for _ in 0..GRANTS_IN_A_BATCH {
            let Some(job) = self.grants.pop_front() else {
                break;
            };
            self.end(job, Ok(()));
            self.poll_copies();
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
                .map(|(job, _)| job.bytes_copied())
                .sum();
            if queued >= OUTBOUND_BYTES {
                return;
            }
            self.evictions
                .pop_front()
                .into_iter()
                .for_each(|job| self.copy(job, Direction::Out));
        }
    }

    fn poll_copies(&mut self) {
        for index in 0..self.links.len() {
            while let Some(&(_, event)) = self.links[index].copies.front() {
                let link = &mut self.links[index];
                let outcome = link.context.has_reached(event);
                let Some((mut job, _)) = (outcome != Ok(false))
                    .then(|| link.copies.pop_front())
                    .flatten()
                else {
                    break;
                };
                link.spare_events.push(event);
                let outcome = outcome
                    .and_then(|_| job.route())
                    .map(|(route, slot)| route.after_copy(slot));
                self.proceed(job, outcome);
            }
        }
        self.poll_kernels();
    }

    fn poll_kernels(&mut self) {
        for (mut job, context, event) in std::mem::take(&mut self.kernels) {
            let is_over = context
                .has_reached(event)
                .and_then(|has_ended| Ok(job.route()?.0.is_kernel_over(has_ended)));
            match is_over {
                Ok(false) => self.kernels.push((job, context, event)),
                Ok(true) => self.after_kernel(job),
                Err(error) => self.end(job, Err(error)),
            }
        }
    }

    fn begin(&mut self, mut job: Job) {
        let prepared = job.context.within(|| job.prepare());
        self.proceed(job, prepared);
    }

    /// Starts a job's next step or queues it for that, unless the last one failed.
    fn proceed(&mut self, job: Job, outcome: Result) {
        match job.step() {
            _ if outcome.is_err() => self.end(job, outcome),
            Step::Copy(Direction::In) => self.copy(job, Direction::In),
            Step::Copy(Direction::Out) => self.evictions.push_back(job),
            Step::Run(kernel) => self.launch(job, kernel),
            Step::Conclude if job.ends_mapped() => self.grants.push_back(job),
            Step::Conclude => self.end(job, outcome),
        }
    }

    fn end(&mut self, mut job: Job, outcome: Result) {
        let outcome = outcome
            .and_then(|()| job.context.within(|| job.conclude()))
            .inspect_err(|_| job.undo());
        self.ended.push((job, outcome));
    }

    fn launch(&mut self, mut job: Job, kernel: Kernel) {
        match job.route().map(|(route, slot)| route.launch(kernel, slot)) {
            Ok(Some((context, event))) => self.kernels.push((job, context, event)),
            _ => self.after_kernel(job),
        }
    }

    fn after_kernel(&mut self, mut job: Job) {
        let outcome = job
            .route()
            .and_then(|(route, slot)| route.after_kernel(slot));
        self.proceed(job, outcome);
    }

    fn copy(&mut self, mut job: Job, direction: Direction) {
        match job.context.within(|| self.queue_copy(&mut job, direction)) {
            Ok((link, event)) => self.links[link].copies.push_back((job, event)),
            Err(error) => self.end(job, Err(error)),
        }
    }

    fn link_of(&self, job: &Job, direction: Direction) -> Option<usize> {
        self.links
            .iter()
            .position(|link| (link.device, link.direction) == (job.device, direction))
    }

    /// Returns the index of the link, and an event behind the copy.
    fn queue_copy(&mut self, job: &mut Job, direction: Direction) -> Result<(usize, Event)> {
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
        job.route()
            .and_then(|(route, slot)| route.copy(slot, link.stream))
            .and_then(|()| event.record(link.stream))
            .inspect_err(|_| {
                link.spare_events.push(event);
                // Part of the copy may be queued.
                link.context.wait_out(link.stream);
            })?;
        Ok((index, event))
    }
}
