//! Carrying out an engine's commands, and finding out what has finished. No driver call is made
//! under the engine's lock.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use cuda_sys_shim::cuda::*;
use ulms_core::engine::{Command, Copy, Event, Kernel, Run, Totals};
use ulms_core::epoch::enter;
use ulms_core::paging::{Extent, Tier};

use super::carrier::Carrier;
use super::device::Device;
use super::lanes::Fence;
use super::link::Link;
use super::packing::Buffer;
use super::tiers::grants;
use super::{contexts, faults, growth, memory};
use crate::driver::{Context, Result};
use crate::runtime;
use crate::statistics::counters;

/// A kernel that has not started by now may be stuck behind one that waits for the host.
const KERNEL_PATIENCE: Duration = Duration::from_millis(250);

/// One that has not reported by now may have failed.
const KERNEL_SILENCE: Duration = Duration::from_millis(5);
/// Each question takes a lock of the driver's that the program's launches need too.
const POLL_BETWEEN_COMMANDS: Duration = Duration::from_micros(30);

#[derive(Default)]
pub struct Executor {
    /// The one in which it works on the device.
    context: Option<Context>,
    /// One queue for each lane with work, oldest first.
    fences: Vec<VecDeque<Fence>>,
    /// By direction, from the first copy on.
    links: [Option<Link>; 2],
    carrier: Carrier,
    /// Packing kernels, each with the time of its launch.
    kernels: Vec<(Run, Buffer, Instant)>,
    /// Those that were withdrawn, by the index of their buffer.
    withdrawn: Vec<(usize, Buffer)>,
    /// For the engine to be told.
    answers: Vec<Event<'static>>,
    error: Option<CUresult>,
    last_look: Option<Instant>,
    polled_at: Option<Instant>,
    /// The last step had a command.
    has_acted: bool,
    /// The engine's proposal to end paging, with whether it allows gaps.
    pub ending: Option<bool>,
}

/// What the engine had to say.
pub struct Look {
    /// It gave a command, so there may be another.
    pub has_acted: bool,
    /// Some work has finished or been fenced, so more is likely soon.
    pub has_answered: bool,
    pub has_waiters: bool,
    /// Launches are going on.
    pub is_in_use: bool,
    pub tidy_at: Option<Instant>,
    /// It has memory that it may come to give back as time passes.
    pub has_stock: bool,
}

impl Executor {
    /// Tells the engine what has finished, and carries out one command. Fails, with no new command,
    /// if an earlier one has: the same would come straight back.
    pub fn step(&mut self, device: &'static Device, may_copy: bool) -> Result<Look> {
        if !self.has_acted
            || self
                .polled_at
                .is_none_or(|at| at.elapsed() > POLL_BETWEEN_COMMANDS)
        {
            self.poll_fences();
            crate::losses::note_look(device.ordinal, !self.fences.is_empty(), self.polled_at);
            self.poll_moves(device);
            self.polled_at = Some(Instant::now());
        }
        self.context = (self.context).or_else(|| contexts::on(device.ordinal).ok());
        let (mut control, guard, now) = (device.lock(), enter(), Instant::now());
        let passed = now - self.last_look.replace(now).unwrap_or(now);
        let has_answered = !(self.answers.is_empty() && control.fences.is_empty());
        let events = [Event::TimePassed(passed)].into_iter();
        (events.chain(self.answers.drain(..))).for_each(|it| control.engine.apply(it, &guard));
        control.fences.drain(..).for_each(|fence| self.watch(fence));
        let command = match self.error {
            None => (control.engine).next_command(may_copy && self.context.is_some(), &guard),
            Some(error) => {
                control.note_failure(error);
                None
            }
        };
        self.has_acted = command.is_some();
        let look = Look {
            has_waiters: device.waiters.load(Relaxed) > 0,
            has_acted: command.is_some(),
            has_answered,
            is_in_use: std::mem::take(&mut control.has_news),
            tidy_at: control.tidy_at,
            has_stock: control.engine.has_stock_off_the_card(),
        };
        let is_awaited = self.error.is_some() || (has_answered && control.watchers > 0);
        count(control.engine.take_totals());
        device.note_risk(&control.engine);
        drop((control, guard));
        if is_awaited {
            device.wake_waiters();
        }
        self.error.take().map_or(Ok(()), Err)?;
        command.into_iter().for_each(|it| self.obey(it, device));
        Ok(look)
    }

    /// Whether some move waits for the GPU, or for the carrier.
    pub fn is_copying(&self) -> bool {
        let is_on_link = self.links.iter().flatten().any(Link::is_busy);
        is_on_link || !self.kernels.is_empty() || self.carrier.is_busy()
    }

    /// Whether it has to look again with no message.
    pub fn is_watching(&self) -> bool {
        self.is_copying() || !(self.fences.is_empty() && self.withdrawn.is_empty())
    }

    /// Lets go of everything that belonged to a context which has ended. No copy may be queued.
    pub fn forget_context(&mut self, context: Context, device: &Device) {
        let mut control = device.lock();
        control.fences.drain(..).for_each(|fence| self.watch(fence));
        let is_of_context = |queue: &mut VecDeque<Fence>| queue[0].lane.context.context == context;
        for fence in self.fences.extract_if(.., is_of_context).flatten() {
            control.apply(Event::Finished(fence.retire()));
        }
        self.context.take_if(|own| *own == context);
        device.tiers.forget_context(context);
        for link in &mut self.links {
            link.take_if(|link| link.context == context);
        }
        if (runtime::lock(&device.buffers).take_if(|(own, _)| *own == context)).is_some() {
            self.withdrawn.clear();
            control.apply(Event::BuffersLoaded(0));
        }
        device.wake_waiters();
    }

    fn watch(&mut self, fence: Fence) {
        match (self.fences.iter_mut()).find(|queue| queue[0].lane.id == fence.lane.id) {
            Some(queue) => queue.push_back(fence),
            None => self.fences.push([fence].into()),
        }
    }

    fn poll_fences(&mut self) {
        let is_done = |fence: &Fence| {
            let context = fence.lane.context.context;
            let outcome = fence.event.and_then(|event| context.has_reached(event));
            outcome.inspect_err(|&error| faults::explain(error)) != Ok(false)
        };
        self.fences.retain_mut(|queue| {
            while queue.front().is_some_and(is_done) {
                (self.answers).extend(queue.pop_front().map(|it| Event::Finished(it.retire())));
            }
            !queue.is_empty()
        });
    }

    fn poll_moves(&mut self, device: &'static Device) {
        for ((page, tier), outcome) in self.carrier.poll(device) {
            self.answer(page, outcome);
            // The engine deals with a disk that is full, and no wait should fail for it.
            self.error
                .take_if(|_| tier == Tier::Disk && outcome.is_err());
        }
        while let Some((page, outcome)) = self.links.iter_mut().flatten().find_map(Link::take_ended)
        {
            runtime::panic_if_asked("moves");
            self.answer(page, outcome);
        }
        for (run, buffer, launched_at) in std::mem::take(&mut self.kernels) {
            let is_late = || launched_at.elapsed() > KERNEL_PATIENCE;
            // Its mailbox can be read without the driver.
            let has_ended =
                match buffer.report().is_some() || launched_at.elapsed() > KERNEL_SILENCE {
                    true => buffer.context.has_reached(buffer.event),
                    false => Ok(false),
                };
            match has_ended {
                Ok(true) => self.answer_run(&run, Some(buffer), false),
                Ok(false) if is_late() && buffer.withdraw() => {
                    self.withdrawn.push((run.staging.buffer, buffer));
                    self.answer_run(&run, None, true);
                }
                Ok(false) => self.kernels.push((run, buffer, launched_at)),
                Err(error) => self.answer(run.page, Err(error)),
            }
        }
        let has_left = |(_, it): &mut (_, Buffer)| it.context.has_reached(it.event) != Ok(false);
        let freed = self.withdrawn.extract_if(.., has_left);
        (self.answers).extend(freed.map(|(index, _)| Event::BufferFreed(index)));
    }

    fn answer(&mut self, page: u64, outcome: Result) {
        let succeeded = outcome.is_ok();
        self.error = outcome.err().or(self.error);
        self.answers.push(Event::Done { page, succeeded });
    }

    fn answer_run(&mut self, run: &Run, ended_in: Option<Buffer>, is_withdrawn: bool) {
        let (page, report) = (run.page, ended_in.and_then(|buffer| buffer.report()));
        self.answers.push(Event::Ran {
            page,
            report,
            is_withdrawn,
        });
    }

    fn obey(&mut self, command: Command, device: &'static Device) {
        match command {
            Command::Unmap(page) => {
                self.answer(page, self.within(|| memory::unmap(page, device.page_bytes)))
            }
            Command::Map(page, extents) => {
                self.answer(page, self.within(|| map(page, &extents, device)))
            }
            Command::Copy(copy) => {
                if let Err(error) = self.copy(&copy, device) {
                    self.answer(copy.page, Err(error));
                }
            }
            Command::Run(run) => match self.within(|| buffer_for(&run, device)) {
                // SAFETY: the move owns its memory until the kernel has ended or been withdrawn,
                // and in the second case the engine sets the staging frame aside.
                Ok(buffer) if unsafe { buffer.launch(&run) }.is_ok() => {
                    crate::losses::note_packing(device.ordinal, &run);
                    self.kernels.push((run, buffer, Instant::now()))
                }
                // The kernel may have run even so, and its mailbox knows.
                buffer => self.answer_run(&run, buffer.ok(), false),
            },
            Command::Carry(carry) => match self.context {
                Some(context) => self.carrier.add(carry, context),
                None => self.answer(carry.page, Err(CUDA_ERROR_INVALID_CONTEXT)),
            },
            Command::Grow(tier, bytes) => {
                if (self.context).is_none_or(|it| !growth::begin(tier, bytes, it, device)) {
                    self.answers.push(Event::StockChanged(tier));
                }
            }
            Command::Ask(bytes) => self
                .answers
                .push(Event::Granted(growth::ask(bytes, device))),
            Command::Forgo(grant) => grants::give_back(device.claim, grant),
            Command::Release(extent) => {
                if let Err(error) = device.tiers.release(extent) {
                    self.error = Some(error);
                    self.answers.push(Event::Stocked(extent));
                }
                self.answers.push(Event::StockChanged(extent.tier));
            }
            Command::Admit(_) | Command::Refuse(_) => device.wake_waiters(),
            Command::EndPaging { allows_gaps } => self.ending = Some(allows_gaps),
        }
    }

    /// Memory can be mapped and unmapped even once the device has no context left.
    fn within<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        match self.context {
            Some(context) => context.within(body),
            None => body(),
        }
    }

    fn copy(&mut self, copy: &Copy, device: &Device) -> Result {
        let context = self.context.ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
        let link = match &mut self.links[copy.direction as usize] {
            Some(link) => link,
            none => none.insert(Link::new(context)?),
        };
        context.within(|| link.queue(copy, &device.tiers))
    }
}

fn count(totals: Totals) {
    if totals != Totals::default() {
        let counters = counters();
        counters.bytes_in.fetch_add(totals.fetched, Relaxed);
        counters.bytes_out.fetch_add(totals.evicted, Relaxed);
        (counters.bytes_saved_compressed).fetch_add(totals.compressed, Relaxed);
        (counters.bytes_saved_unchanged).fetch_add(totals.unchanged, Relaxed);
        (counters.bytes_saved_shelved).fetch_add(totals.shelved, Relaxed);
    }
}

fn map(start: u64, extents: &[Extent], device: &Device) -> Result {
    let mut end = start;
    let map_next = |&extent: &Extent| {
        device.tiers.memory(extent)?.map(end, extent.bytes)?;
        end += extent.bytes;
        Ok(())
    };
    (extents.iter().try_for_each(map_next))
        .and_then(|()| memory::grant(start, end - start, &device.access()))
        .inspect_err(|_| _ = (end > start).then(|| memory::unmap(start, end - start)))
}

/// With the extents of the run made usable.
fn buffer_for(run: &Run, device: &Device) -> Result<Buffer> {
    let find = |(_, buffers): &(_, Vec<Buffer>)| buffers.get(run.staging.buffer).copied();
    let buffer = runtime::lock(&device.buffers).as_ref().and_then(find);
    let buffer = buffer.ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
    let others = match run.kernel {
        Kernel::Pack | Kernel::Unpack => [run.plain; 2],
        Kernel::Shelve(pieces) | Kernel::Unshelve(pieces) => pieces,
    };
    for piece in others.into_iter().chain([run.staging.frame]) {
        device.tiers.for_gpu(piece, buffer.context)?;
    }
    Ok(buffer)
}
