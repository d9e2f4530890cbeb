//! The moves under way: the driver calls for the commands of each device's mover.

use std::collections::{BTreeMap, VecDeque};

use cuda_sys_shim::cuda::*;
use ulms_core::mover::{Command, Mover};

use super::moves::{Direction, Job};
use super::packing::{Kernel, Step};
use crate::driver::{Context, Event, Result, Stream};

/// The moves of all devices.
#[derive(Default)]
pub struct Traffic {
    devices: BTreeMap<CUdevice, Executor>,
}

/// The moves of one device.
#[derive(Default)]
struct Executor {
    mover: Mover<Job>,
    /// By direction, from the first copy on.
    links: [Option<Link>; 2],
    /// Moves that wait for a kernel of ours, each with an event behind it.
    kernels: Vec<(Job, Context, Event)>,
    /// For the pager to be told.
    ended: Vec<(Job, Result)>,
}

/// One direction of a device's link.
struct Link {
    context: Context,
    stream: Stream,
    copies: VecDeque<(Job, Event)>,
    spare_events: Vec<Event>,
}

impl Traffic {
    /// Makes no driver call, so the state may be locked.
    pub fn accept(&mut self, job: Job) {
        self.mover_of(&job).accept(job);
    }

    /// Maps a page again that had all but left.
    pub fn recall(&mut self, job: Job) {
        self.mover_of(&job).await_mapping(job);
    }

    /// Whether some move waits for the GPU: for a copy, a kernel, or its turn at either.
    pub fn is_copying(&self) -> bool {
        self.devices.values().any(Executor::is_copying)
    }

    /// Whether there is something to do without waiting for a copy.
    pub fn has_work(&self) -> bool {
        self.has_ended() || self.devices.values().any(|it| it.mover.has_work())
    }

    pub fn has_ended(&self) -> bool {
        self.devices.values().any(|it| !it.ended.is_empty())
    }

    pub fn take_ended(&mut self) -> Vec<(Job, Result)> {
        let executors = self.devices.values_mut();
        executors.flat_map(|it| it.ended.drain(..)).collect()
    }

    /// Does all that can be done now, except for mappings, which may block.
    pub fn advance(&mut self) {
        self.devices.values_mut().for_each(Executor::obey);
    }

    /// Does the same, and a batch of mappings.
    pub fn advance_and_map(&mut self) {
        for executor in self.devices.values_mut() {
            executor.mover.open_batch();
            executor.obey();
        }
    }

    /// The links of an ended context went with it. No move may be under way.
    pub fn forget_context(&mut self, context: Context) {
        for link in self.devices.values_mut().flat_map(|it| &mut it.links) {
            link.take_if(|link| link.context == context);
        }
    }

    fn mover_of(&mut self, job: &Job) -> &mut Mover<Job> {
        &mut self.devices.entry(job.device).or_default().mover
    }
}

impl Executor {
    fn is_copying(&self) -> bool {
        !self.kernels.is_empty()
            || self.mover.has_evictions()
            || self.links.iter().flatten().any(|it| !it.copies.is_empty())
    }

    fn obey(&mut self) {
        loop {
            self.poll_copies();
            self.poll_kernels();
            let outbound = self.links[Direction::Out as usize].iter();
            let queued = outbound.flat_map(|link| &link.copies);
            let bytes = queued.map(|(job, _)| job.bytes_copied()).sum();
            match self.mover.next_command(bytes) {
                Some(Command::Begin(job)) => self.begin(job),
                Some(Command::CopyOut(job)) => self.copy(job, Direction::Out),
                Some(Command::Map(job)) => self.end(job, Ok(())),
                None => return,
            }
        }
    }

    fn poll_copies(&mut self) {
        for index in 0..self.links.len() {
            while let Some((mut job, outcome)) =
                self.links[index].as_mut().and_then(Link::take_ended)
            {
                let outcome = outcome
                    .and_then(|()| job.route())
                    .map(|(route, slot)| route.after_copy(slot));
                self.proceed(job, outcome);
            }
        }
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
            Step::Copy(Direction::Out) => self.mover.await_copy_out(job),
            Step::Run(kernel) => self.launch(job, kernel),
            Step::Conclude if job.ends_mapped() => self.mover.await_mapping(job),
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
        let (place, context) = (&mut self.links[direction as usize], job.context);
        let queued = context.within(|| {
            let link = match place {
                Some(link) => link,
                None => place.insert(Link::new(context)?),
            };
            Ok((link.queue_copy(&mut job)?, link))
        });
        match queued {
            Ok((event, link)) => link.copies.push_back((job, event)),
            Err(error) => self.end(job, Err(error)),
        }
    }
}

impl Link {
    fn new(context: Context) -> Result<Self> {
        Ok(Self {
            context,
            stream: context.new_stream()?,
            copies: VecDeque::new(),
            spare_events: Vec::new(),
        })
    }

    /// Returns an event behind the copy.
    fn queue_copy(&mut self, job: &mut Job) -> Result<Event> {
        let event = (self.spare_events.pop())
            .map_or_else(|| self.context.new_event(CU_EVENT_DISABLE_TIMING), Ok)?;
        job.route()
            .and_then(|(route, slot)| route.copy(slot, self.stream))
            .and_then(|()| event.record(self.stream))
            .inspect_err(|_| {
                self.spare_events.push(event);
                // Part of the copy may be queued.
                self.context.wait_out(self.stream);
            })?;
        Ok(event)
    }

    /// The oldest copy, if it has ended or failed.
    fn take_ended(&mut self) -> Option<(Job, Result)> {
        let outcome = self.context.has_reached(self.copies.front()?.1);
        let (job, event) = (outcome != Ok(false)).then(|| self.copies.pop_front())??;
        self.spare_events.push(event);
        Some((job, outcome.map(drop)))
    }
}
