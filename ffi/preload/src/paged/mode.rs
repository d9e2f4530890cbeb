//! Going from fitting to paging, and back.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cuda_sys_shim::cuda::*;
use ulms_core::epoch::enter;
use ulms_core::gate::{Mode, Pass};
use ulms_core::paging::Pager;
use ulms_core::tables::Tables;
use ulms_core::tuning::TUNING;
use ulms_settings::Size;

use super::device::{Device, owns};
use super::moves::Mapped;
use super::state::{Locked, State, lock};
use super::worker;
use crate::blocks::TRACKER;
use crate::driver::{Context, Event, RelaxedCapture, Result};
use crate::gate::GATE;

/// How long the first paged launch waits for the work queued before it. Later ones do not wait.
const START_PATIENCE: Duration = Duration::from_secs(5);

/// Only read for the summary at exit, so Relaxed is enough.
static HAS_PAGED: AtomicBool = AtomicBool::new(false);

/// What leads up to a change of the gate's mode. That changes only under the state's lock.
#[derive(Default)]
pub struct Transitions {
    start: Option<Start>,
    times_begun: u32,
    /// Threads that are finishing the start. They let go of the lock, and paging must not end then.
    finishers: usize,
    quiet_operations: u64,
    tidy_at: Option<Instant>,
}

/// Work that the pager never saw may still be running, so the pages of that time stay put.
#[derive(Default)]
struct Start {
    anchored: BTreeSet<u64>,
    /// Events behind that work.
    barrier: Option<Vec<(Context, Event)>>,
    deadline: Option<Instant>,
    /// Some launch did not wait for the start to finish, and may have written anywhere.
    ran_blind: bool,
}

impl Transitions {
    pub fn note_move(&mut self) {
        self.quiet_operations = 0;
    }

    pub fn tidy_soon(&mut self) {
        if self
            .tidy_at
            .replace(Instant::now() + TUNING.tidy_delay)
            .is_none()
        {
            worker::wake();
        }
    }

    pub fn forget_context(&mut self, context: Context) {
        if let Some(Start {
            barrier: Some(barrier),
            ..
        }) = &mut self.start
        {
            barrier.retain(|(owner, _)| *owner != context);
        }
    }

    /// The start's anchor on a page goes when its last allocation does.
    pub fn unanchor_from_start(&mut self, page: u64, device: &mut Device) {
        if let (Some(start), Some(pager)) = (&mut self.start, &mut device.pager)
            && start.anchored.remove(&page)
        {
            pager.unanchor(page..page + device.page_bytes);
        }
    }
}

pub fn has_paged() -> bool {
    HAS_PAGED.load(Relaxed)
}

impl State {
    /// Gets memory for `pages`, which are newly needed and ascend. Begins paging if it must.
    pub fn provide(&mut self, ordinal: CUdevice, pages: &[u64]) -> Result {
        let context = self.context_on(ordinal)?;
        let device = self.device(ordinal)?;
        device.stock_up(context)?;
        if device.pager.is_none() && !device.back_directly(pages)? {
            if !HAS_PAGED.swap(true, Relaxed) {
                let on_card =
                    Size(device.usable_frames() as u64 * device.page_bytes + device.unpaged_bytes);
                log!(
                    Warn,
                    "the job has outgrown {on_card} on GPU {ordinal}; paging to host memory"
                );
            }
            self.begin_paging();
        }
        let device = self.device(ordinal)?;
        if let Some(pager) = &mut device.pager {
            for &page in pages {
                pager.add_page(page, false);
                pager.block_freed(page..page + device.page_bytes);
            }
        }
        Ok(())
    }

    fn begin_paging(&mut self) {
        GATE.begin_paging();
        let mut start = Start::default();
        for device in self.devices.values_mut() {
            device.strip_spares();
            let mut pager = Pager::new(device.page_bytes);
            for page in device
                .arena
                .occupied_pages()
                .chain(device.spare.iter().copied())
            {
                let is_resident = device.backing.contains_key(&page);
                pager.add_page(page, is_resident);
                if is_resident {
                    pager.anchor(page..page + device.page_bytes);
                    start.anchored.insert(page);
                }
            }
            device.pager = Some(pager);
            device.announce_capacity();
        }
        self.apply_anchors();
        self.transitions.start = Some(start);
        self.transitions.times_begun += 1;
        self.transitions.note_move();
        worker::wake();
    }

    /// Whether the work queued before paging began has finished.
    fn has_passed_barrier(&mut self) -> bool {
        let Some(start) = &mut self.transitions.start else {
            return true;
        };
        if start.barrier.is_none()
            && GATE.untracked_have_left()
            && !crate::captures::is_any_under_way()
        {
            let events = self
                .contexts
                .iter()
                .map(|&(context, _)| Ok(barrier_in(context)?.map(|event| (context, event))));
            start.barrier = events
                .filter_map(Result::transpose)
                .collect::<Result<_>>()
                .ok();
        }
        let Some(barrier) = &mut start.barrier else {
            return false;
        };
        barrier.retain(|&(context, event)| {
            let has_passed = context.within(|| event.has_passed()) == Ok(true);
            has_passed.then(|| event.destroy()).is_none()
        });
        barrier.is_empty()
    }

    /// Counts an operation, and ends paging if the job has not needed it for a while.
    pub fn end_paging_if_quiet(&mut self, pass: &Pass<'_>) {
        self.transitions.quiet_operations += 1;
        let quiet = self.transitions.quiet_operations;
        if quiet.is_multiple_of(TUNING.quiet_when_fitting) {
            let long = TUNING.quiet_with_gaps
                << (2 * self.transitions.times_begun.saturating_sub(1)).min(8);
            if self.does_everything_fit() || quiet.is_multiple_of(long) {
                self.end_paging(Some(pass));
            }
        }
    }

    fn does_everything_fit(&self) -> bool {
        self.devices
            .values()
            .all(|device| device.needed_pages() <= device.usable_frames())
    }

    fn end_paging(&mut self, pass: Option<&Pass<'_>>) {
        let is_ready = |device: &Device| {
            let is_settled = |pager: &Pager| pager.is_idle() && pager.live_pages_resident();
            device.tiers.card.frames() <= device.frame_limit()
                && device.spare.is_empty()
                && device.pager.as_ref().is_none_or(is_settled)
                && device
                    .backing
                    .values()
                    .all(|backing| backing.mapped != Mapped::Slot)
        };
        if !GATE.is_paging()
            || self.transitions.finishers > 0
            || !self.devices.values().all(is_ready)
        {
            return;
        }
        if !self
            .devices
            .values_mut()
            .all(|device| device.return_staging(0))
        {
            return;
        }
        let has_frame = |device: &Device, page| {
            device
                .backing
                .get(&page)
                .is_some_and(|backing| backing.frame.is_some())
        };
        let has_gaps = |device: &Device| {
            !device
                .arena
                .occupied_pages()
                .all(|page| has_frame(device, page))
        };
        if !GATE.end_paging(pass, self.devices.values().any(has_gaps)) {
            return;
        }
        for device in self.devices.values_mut() {
            device.pager = None;
            device.tiers.host.free.extend(
                device
                    .backing
                    .values_mut()
                    .filter_map(|backing| backing.slot.take()),
            );
            device.backing.retain(|_, backing| backing.frame.is_some());
        }
        self.fences.abandon();
        self.tables = Tables::default();
        if let Some(start) = std::mem::take(&mut self.transitions.start) {
            (start.barrier.into_iter().flatten()).for_each(|(_, event)| event.destroy());
        }
        self.transitions.tidy_soon();
        log!(Info, "the job fits again; paging has stopped");
    }

    /// Gives freed memory back if it is time. Returns how long until it is.
    pub fn tidy_if_due(&mut self) -> Option<Duration> {
        if self.transitions.tidy_at? <= Instant::now() {
            self.tidy();
        }
        Some(
            self.transitions
                .tidy_at?
                .saturating_duration_since(Instant::now()),
        )
    }

    pub fn tidy(&mut self) {
        self.reclaim_finished();
        if self.does_everything_fit() {
            // An open batch would keep freed pages from the pager.
            self.close_batches(|_| true);
            self.end_paging(None);
        }
        let is_unfinished =
            GATE.is_paging() && self.does_everything_fit() || self.pools.has_memory_to_return();
        self.transitions.tidy_at = is_unfinished.then(|| Instant::now() + TUNING.tidy_delay);
        self.devices
            .values_mut()
            .filter(|device| device.pager.is_none())
            .for_each(Device::shed);
    }

    /// Tells the pagers of the dropped tensors in `range`.
    pub fn report_dropped(&mut self, range: &Range<u64>) {
        for part in self.allocations.within(range) {
            if let Some(pager) = self.pager_at(part.start) {
                TRACKER.for_each_dropped(part, &enter(), |dropped| pager.block_dropped(dropped));
            }
        }
    }

    /// Makes sure that a range which may have been dead is usable again.
    pub fn revive(&mut self, range: &Range<u64>) -> Result {
        if let Some(ordinal) = super::device::ordinal_at(range.start).filter(|_| !GATE.is_paging())
        {
            let mut gaps = Vec::new();
            for part in self.allocations.within(range) {
                let device = self.device(ordinal)?;
                gaps.extend(
                    device
                        .arena
                        .pages_of(&part)
                        .filter(|page| !device.backing.contains_key(page)),
                );
            }
            gaps.dedup();
            if !gaps.is_empty() {
                // With no pager the pages cannot be left unmapped, whatever went wrong.
                self.provide(ordinal, &gaps)
                    .inspect_err(|_| self.begin_paging())?;
            }
        }
        for part in self.allocations.within(range) {
            self.pager_at(part.start)
                .into_iter()
                .for_each(|pager| pager.block_created(part.clone()));
        }
        Ok(())
    }
}

/// An event behind all of a context's work; `None` if that work has finished.
fn barrier_in(context: Context) -> Result<Option<Event>> {
    let event = context.new_event(CU_EVENT_DISABLE_TIMING)?;
    // SAFETY: the driver checks both handles.
    if unsafe { cuCtxRecordEvent(context.0, event.0) } == CUDA_SUCCESS {
        return Ok(Some(event));
    }
    // That call begins with CUDA 12.5.
    event.destroy();
    context.synchronize().map(|()| None)
}

impl Locked {
    /// Lets the pages from before paging move, if the work of that time has finished. Until this
    /// returns true nobody knows which memory holds addresses.
    pub fn finish_starting(&mut self) -> bool {
        self.transitions.finishers += 1;
        let has_finished = self.try_to_finish_starting();
        self.transitions.finishers -= 1;
        has_finished
    }

    fn try_to_finish_starting(&mut self) -> bool {
        let Some(start) = &mut self.transitions.start else {
            return true;
        };
        let _relaxed = RelaxedCapture::begin();
        // Asking about a whole context would spoil a capture, which may be this thread's own.
        let is_blocked = start.barrier.is_none() && crate::captures::is_any_under_way();
        let deadline = if is_blocked {
            Instant::now()
        } else {
            *start
                .deadline
                .get_or_insert(Instant::now() + START_PATIENCE)
        };
        let is_quiet = self.poll_until(deadline, State::has_passed_barrier) && self.drain().is_ok();
        let Some(start) = &mut self.transitions.start else {
            return true;
        };
        let (anchored, ran_blind) = (
            start.anchored.clone(),
            std::mem::replace(&mut start.ran_blind, true),
        );
        if !is_quiet || self.find_first_tables(&anchored, ran_blind).is_err() {
            return false;
        }
        self.report_dropped(&(0..u64::MAX));
        for page in anchored {
            if let Ok(Device {
                pager: Some(pager),
                page_bytes,
                ..
            }) = self.device_at(page)
            {
                pager.unanchor(page..page + *page_bytes);
            }
        }
        self.load_packers();
        self.devices.values_mut().for_each(Device::map_aliases);
        self.transitions.start = None;
        true
    }
}

/// The framework has made a tensor.
#[inline]
pub fn block_created(range: Range<u64>) {
    if owns(range.start) && GATE.mode_after_report() != Mode::Fitting {
        let mut state = lock();
        state.tables.clear(&range);
        match state.pager_at(range.start) {
            Some(pager) => pager.block_created(range),
            None => {
                let _relaxed = RelaxedCapture::begin();
                // A report cannot fail. Paging has begun instead, and the launch will say what is wrong.
                let _ = state.revive(&range);
            }
        }
    }
}

/// The framework has dropped a tensor.
#[inline]
pub fn block_dropped(range: Range<u64>) {
    if owns(range.start)
        && GATE.mode_after_report() == Mode::Paging
        && let Ok(device) = lock().device_at(range.start)
    {
        device.forget_copies(&range);
        if let Some(pager) = &mut device.pager {
            pager.block_dropped(range);
        }
    }
}

/// Gives back to the driver what the program has freed.
pub fn trim() {
    let _relaxed = RelaxedCapture::begin();
    lock().tidy();
}
