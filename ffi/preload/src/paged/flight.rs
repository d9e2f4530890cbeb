//! Keeping the pages of one call in place, from before the driver sees it until its work has finished.
//!
//! GPUs are taken in the order of their ordinals, so that two threads cannot each hold what the other
//! waits for.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cuda_sys_shim::cuda::CUdevice;
use ulms_core::engine::{Event, Position};
use ulms_core::epoch::enter;
use ulms_core::paging::{Access, Operation, Ticket, Tier, Touch, pages_of};
use ulms_core::small_list::SmallList;

use super::addresses::ordinal_at;
use super::contexts::Known;
use super::device::{Device, Message, Touches};
use super::gpu::{self, Gpu};
use super::lanes::{self, Lane};
use super::operands::{MemoryKind, Operand};
use super::waiting;
use crate::blocks::{self, TRACKER};
use crate::captures;
use crate::driver::{Result, Stream};
use crate::kernels::Kernel;
use crate::statistics::counters;
use crate::work::OTHER;

/// A touch that repeats one of so many before it is left out.
const RECENT_TOUCHES: usize = 16;

/// What a call needs.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub kind: u64,
    pub operands: &'a [Operand],
    /// More operands, which need only be mapped.
    pub rest: &'a [Operand],
    pub is_unbounded: bool,
    /// It waits for other ranks, and they for it.
    pub is_collective: bool,
    /// A kernel counts as touching all that its device has access to, so that no data dies under it.
    pub runs_on: Option<CUdevice>,
}

impl<'a> Request<'a> {
    /// For memory that we or the driver look at, with no work queued.
    pub fn of(operands: &'a [Operand]) -> Self {
        Self {
            kind: OTHER,
            operands,
            rest: &[],
            is_unbounded: false,
            is_collective: false,
            runs_on: None,
        }
    }

    /// `None` if the GPU's engine need not hear of it.
    #[inline]
    fn touches_on(&self, Gpu { device, .. }: &Gpu) -> Option<(Touches, Access)> {
        let mut touches = Touches::default();
        add_touches(self.operands, device.ordinal, &mut touches);
        let wanted = touches.len();
        add_touches(self.rest, device.ordinal, &mut touches);
        let access = match self.is_unbounded {
            true => Access::Unbounded,
            false if touches.len() > wanted => Access::Partial(wanted),
            false => Access::Listed,
        };
        let is_touched = !touches.is_empty()
            || self.is_unbounded
            || self.runs_on.is_some_and(|it| device.is_open_to(it));
        is_touched.then_some((touches, access))
    }

    /// Asks the engine, and waits until the pages are in place. `None` if the job fits.
    #[cold]
    fn wait_on(
        &self,
        gpu: &'static Gpu,
        touches: &[Touch],
        access: Access,
    ) -> Result<Option<Ticket>> {
        let (kind, device) = (self.kind, &gpu.device);
        let operation = Operation {
            kind,
            touches,
            access,
        };
        let mut control = device.lock();
        let Some(ticket) = control.engine.submit(operation) else {
            return Ok(None);
        };
        if control.engine.is_waiting(ticket) {
            drop(control);
            waiting::until_admitted(gpu, ticket, self.is_collective)
                .inspect_err(|_| device.tell([Event::Cancelled(ticket)]))?;
            control = device.lock();
        }
        if self.is_collective {
            control.apply(Event::OpenEnded(ticket));
        }
        let is_on_host =
            |page| (control.engine.location(page)).is_some_and(|it| it.is_in(Tier::Slots));
        let touches = operation.wanted();
        let mut pages = touches
            .iter()
            .flat_map(|it| pages_of(&it.range, device.page_bytes));
        if kind != OTHER && pages.any(is_on_host) {
            counters().in_place_launches.fetch_add(1, Relaxed);
            crate::losses::note_in_place(touches, device.page_bytes, is_on_host);
        }
        Ok(Some(ticket))
    }
}

#[inline]
fn add_touches(operands: &[Operand], ordinal: CUdevice, touches: &mut Touches) {
    for Operand { range, memory, .. } in operands {
        if let MemoryKind::Paged {
            is_dropped: dropped,
        } = *memory
            && ordinal_at(range.start) == Some(ordinal)
        {
            let mut add = |range| {
                let touch = Touch { range, dropped };
                // A recurrent layer points many times into one workspace, and each would cost all its pages.
                if !touches
                    .iter()
                    .rev()
                    .take(RECENT_TOUCHES)
                    .any(|it| *it == touch)
                {
                    touches.push(touch);
                }
            };
            match TRACKER.has_had_reservations() {
                true => blocks::for_each_allocated(range, add),
                false => add(range.clone()),
            }
        }
    }
}

/// Where a call queues its work.
#[derive(Clone, Copy)]
pub struct Queue<'a> {
    pub context: &'a Arc<Known>,
    pub stream: Stream,
    pub kernels: &'a [Arc<Kernel>],
}

/// A call under way. When this is dropped, its work counts as queued.
#[derive(Default)]
pub struct Flight {
    /// Each with whether it is due for a fence.
    lanes: SmallList<(&'static Gpu, Arc<Lane>, bool), 2>,
}

impl Flight {
    /// If the pages are resident, this takes no lock but that of the thread's own lane.
    #[inline]
    pub fn start(request: &Request<'_>, queue: Queue<'_>) -> Result<Self> {
        let mut flight = Self::default();
        for gpu in gpu::all() {
            let Some((touches, access)) = request.touches_on(gpu) else {
                continue;
            };
            let is_ordinary = access == Access::Listed && !request.is_collective;
            if is_ordinary && gpu.device.latches.take(&touches, &enter()) {
                let position = flight.join(gpu, queue, &touches, false);
                gpu.device
                    .send(|| Message::Started(request.kind, touches, position));
            } else if let Some(ticket) = request.wait_on(gpu, &touches, access)? {
                let position = flight.join(gpu, queue, &touches, !is_ordinary);
                gpu.device.send(|| Message::Queued(ticket, position));
            }
        }
        // Work that touches no page may still write a table, and so must be waited for.
        if flight.lanes.is_empty()
            && let Some(gpu) = (gpu::get(queue.context.device).ok()).or_else(|| gpu::all().next())
        {
            flight.join(gpu, queue, &[], false);
        }
        Ok(flight)
    }

    #[inline]
    fn join(
        &mut self,
        gpu: &'static Gpu,
        queue: Queue<'_>,
        touches: &[Touch],
        is_urgent: bool,
    ) -> Position {
        let lane = lanes::own(gpu.device.ordinal, queue.context, queue.stream);
        take_over(&gpu.device, &lane);
        let (position, is_full) = lane.begin(queue.kernels, touches, gpu.device.page_bytes);
        self.lanes.push((gpu, lane, is_full || is_urgent));
        position
    }
}

/// A thread that hands its stream to another may not be back for long, and until its last work has a
/// fence, nothing that died since can be reused.
#[inline]
fn take_over(device: &Device, lane: &Lane) {
    let [last_lane, last_stream] = &*device.last_used;
    if last_lane.load(Relaxed) != lane.id {
        let (other, stream) = (last_lane.swap(lane.id, Relaxed), lane.stream.0 as u64);
        if last_stream.swap(stream, Relaxed) == stream
            && let Some(fence) = lanes::get(other).and_then(|it| it.close())
        {
            device.send_fence(fence);
        }
    }
}

impl Drop for Flight {
    #[inline]
    fn drop(&mut self) {
        // After a panic the engine's lock would raise another.
        let lanes = self.lanes.iter().filter(|_| !std::thread::panicking());
        for (Gpu { device, .. }, lane, is_due) in lanes {
            // Any stream may join a capture, and then can take no event.
            let is_urgent =
                || *is_due || device.waiters.load(Relaxed) > 0 || captures::is_any_under_way();
            if let Some(fence) = lane.finish(is_urgent) {
                device.send_fence(fence);
            }
        }
    }
}

/// Pages that stay in place until this is dropped.
#[derive(Default)]
pub struct Claims(Vec<(&'static Gpu, Ticket)>);

impl Claims {
    pub fn take(request: &Request<'_>) -> Result<Self> {
        let mut claims = Self::default();
        for gpu in gpu::all() {
            if let Some((touches, access)) = request.touches_on(gpu) {
                (claims.0).extend(
                    request
                        .wait_on(gpu, &touches, access)?
                        .map(|ticket| (gpu, ticket)),
                );
            }
        }
        Ok(claims)
    }

    /// Keeps them until the work that this thread has queued so far has finished.
    pub fn keep_for(mut self, queue: Queue<'_>) {
        let mut flight = Flight::default();
        for (gpu, ticket) in self.0.drain(..) {
            let position = flight.join(gpu, queue, &[], true);
            gpu.device.send(|| Message::Queued(ticket, position));
        }
    }
}

impl Drop for Claims {
    fn drop(&mut self) {
        // After a panic the engine's lock would raise another.
        for (gpu, ticket) in self.0.iter().filter(|_| !std::thread::panicking()) {
            gpu.device.tell([Event::Cancelled(*ticket)]);
        }
    }
}
