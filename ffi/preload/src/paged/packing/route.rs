//! The steps by which one move gets its data across the link.
//!
//! Out: pack; then send the packed bytes, the page itself, or nothing. In: copy; then unpack, or
//! take the fingerprint of a page that left before packing began. No route depends on a kernel: one
//! that does not start is withdrawn, and then the page leaves as it is, or the host unpacks it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use cuda_sys_shim::cuda::*;
use ulms_core::packing::{Write, format, most_packed_bytes};
use ulms_core::paging::{Move, MoveKind, Sectors};

use super::Staging;
use super::buffer::{Fingerprint, Kernel, Report};
use crate::driver::{Context, Event, Result, Stream};
use crate::paged::device::Device;
use crate::paged::memory;
use crate::paged::moves::Direction;
use crate::paged::tiers::Slot;
use crate::statistics::counters;

/// A kernel that has not started by now may be stuck behind one that waits for the host.
const KERNEL_PATIENCE: Duration = Duration::from_millis(250);

/// What a slot holds. It stays true while the slot is free.
#[derive(Clone, Copy, Default)]
pub struct Contents {
    packed_bytes: Option<u64>,
    /// Known if the packing kernel has seen the page, whether or not it shrank.
    pub(super) identity: Option<(Sectors, Fingerprint)>,
}

impl Contents {
    pub fn is_packed(&self) -> bool {
        self.packed_bytes.is_some()
    }
}

/// What is to be done next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Run(Kernel),
    Copy(Direction),
    Conclude,
}

pub struct Route {
    pub step: Step,
    /// The alias of the page's frame, once the move has begun.
    pub frame: u64,
    order: Move,
    page_bytes: u64,
    staging: Option<Staging>,
    /// What the slot will hold once the page is out.
    outgoing: Contents,
    /// Set until the host has seen the kernel end.
    launched_at: Option<Instant>,
    pub bytes_copied: u64,
}

/// The step that moves a page as it is.
fn plain_step(kind: MoveKind) -> Step {
    match kind {
        MoveKind::Fetch => Step::Copy(Direction::In),
        MoveKind::Evict => Step::Copy(Direction::Out),
        MoveKind::Back | MoveKind::Discard | MoveKind::MapHost => Step::Conclude,
    }
}

impl Device {
    /// What a move that reads a slot finds there.
    pub(super) fn incoming(&self, order: Move) -> Option<Contents> {
        let is_read =
            matches!(order.kind, MoveKind::Fetch | MoveKind::MapHost) && order.data.0 != 0;
        Some(
            self.backing
                .get(&order.page)
                .filter(|_| is_read)?
                .slot
                .as_ref()?
                .contents,
        )
    }

    pub(super) fn must_unpack(&self, order: Move) -> bool {
        self.incoming(order)
            .is_some_and(|contents| contents.is_packed())
    }

    pub(super) fn route(&mut self, order: Move, staging: Option<Staging>) -> Route {
        let step = match (order.kind, &staging) {
            (MoveKind::Evict, Some(_)) if self.packer.verdicts.should_try(order.page) => {
                Step::Run(Kernel::Pack)
            }
            (MoveKind::Evict, _) => Step::Copy(Direction::Out),
            (_, Some(_)) => Step::Copy(Direction::In),
            _ if self.must_unpack(order) => Step::Run(Kernel::Unpack),
            _ => plain_step(order.kind),
        };
        Route {
            step,
            frame: 0,
            order,
            page_bytes: self.page_bytes,
            staging,
            outgoing: Contents::default(),
            launched_at: None,
            bytes_copied: 0,
        }
    }

    /// Takes back the route's buffer, and counts what it saved. The page has its backing again.
    pub fn end_route(&mut self, route: Route, succeeded: bool) {
        let (pages, was_staged) = (self.needed_pages(), route.staging.is_some());
        let (Move { page, kind, data }, packer) = (route.order, &mut self.packer);
        match route.launched_at {
            Some(_) => packer.withdrawn.extend(route.staging),
            None => packer.idle.extend(route.staging),
        }
        let bytes = data.bytes(self.page_bytes);
        let saved = bytes.saturating_sub(route.bytes_copied);
        let counter = match kind {
            _ if !succeeded => return,
            MoveKind::Discard => return self.tiers.host.free.forget(page),
            MoveKind::MapHost if route.bytes_copied > 0 => return packer.verdicts.note_loss(page),
            MoveKind::Back | MoveKind::MapHost => return,
            MoveKind::Evict if route.bytes_copied == 0 => {
                packer.verdicts.note_unchanged(page);
                &counters().bytes_saved_unchanged
            }
            MoveKind::Evict | MoveKind::Fetch => &counters().bytes_saved_compressed,
        };
        counter.fetch_add(saved, Relaxed);
        if kind != MoveKind::Evict {
            return;
        } else if !was_staged {
            return packer.payoff.note_plain();
        }
        let written = (route.outgoing.identity)
            .map(|(_, [digest, ..])| packer.verdicts.note_write(page, digest));
        packer.surplus_slots += usize::from(written == Some(Write::FirstChange));
        // A repeat would have been saved had its copy been kept, as the next one will be.
        let saved = if written == Some(Write::Repeat) {
            bytes
        } else {
            saved
        };
        packer.payoff.note_packed(bytes, saved, pages);
        if saved > 0 {
            packer.verdicts.note_saving(page);
        }
    }
}

impl Route {
    /// Queues the copies of a `Copy` step.
    pub fn copy(&mut self, slot: &mut Slot, stream: Stream) -> Result {
        let is_out = self.step == Step::Copy(Direction::Out);
        if is_out {
            slot.contents = Contents::default();
        }
        let contents = if is_out { self.outgoing } else { slot.contents };
        let (device, runs): (_, Vec<_>) = match self.staging.as_ref().zip(contents.packed_bytes) {
            Some(((buffer, _), bytes)) => (buffer.address, std::iter::once(0..bytes).collect()),
            None => (self.frame, self.order.data.runs(self.page_bytes).collect()),
        };
        let (to, from) = if is_out {
            (slot.extent.alias(), device)
        } else {
            (device, slot.extent.alias())
        };
        runs.into_iter().try_for_each(|run| {
            self.bytes_copied += run.end - run.start;
            // SAFETY: the move owns all three, and the pager keeps work off the page until it ends.
            unsafe { stream.copy(to + run.start, from + run.start, run.end - run.start) }
        })
    }

    pub fn after_copy(&mut self, slot: &mut Slot) {
        self.step = match self.step {
            Step::Copy(Direction::Out) => {
                slot.contents = self.outgoing;
                Step::Conclude
            }
            // Another launch on the buffer would take back the withdrawal of the kernel before it.
            _ if self.staging.is_none() || self.launched_at.is_some() => Step::Conclude,
            _ if slot.contents.is_packed() => Step::Run(Kernel::Unpack),
            _ => Step::Run(Kernel::Pack),
        };
    }

    /// Starts a `Run` step, and returns the event behind it. With `None`, it is over already.
    pub fn launch(&mut self, kernel: Kernel, slot: &mut Slot) -> Option<(Context, Event)> {
        let (buffer, _) = self.staging.as_mut()?;
        let Move { kind, data, .. } = self.order;
        let page = if kind == MoveKind::MapHost {
            slot.extent.alias()
        } else {
            self.frame
        };
        // SAFETY: the move owns the page and the slot until the kernel has ended or been withdrawn,
        // and in the second case the packer sets the buffer aside.
        unsafe { buffer.launch(kernel, page, data) }.ok()?;
        self.launched_at = Some(Instant::now());
        Some((buffer.context, buffer.event))
    }

    /// Whether the move can stop waiting for its kernel.
    pub fn is_kernel_over(&mut self, has_ended: bool) -> bool {
        self.launched_at.take_if(|_| has_ended);
        let is_late = self
            .launched_at
            .is_some_and(|at| at.elapsed() > KERNEL_PATIENCE);
        has_ended
            || (is_late
                && self
                    .staging
                    .as_ref()
                    .is_some_and(|(buffer, _)| buffer.withdraw()))
    }

    /// Ends a `Run` step, whether or not the kernel ran.
    pub fn after_kernel(&mut self, slot: &mut Slot) -> Result {
        let report = self
            .staging
            .as_ref()
            .and_then(|(buffer, _)| buffer.report());
        self.step = match (self.order.kind, report) {
            (MoveKind::Evict, Some(report)) => self.after_packing(report, slot.contents),
            (MoveKind::Evict, None) => Step::Copy(Direction::Out),
            (MoveKind::Fetch, report) if self.step == Step::Run(Kernel::Pack) => {
                slot.contents.identity = report.map(|report| (self.order.data, report.fingerprint));
                Step::Conclude
            }
            (MoveKind::Fetch, Some(_)) => Step::Conclude,
            (kind, report) => {
                if report.is_none() {
                    self.unpack_on_host(slot)?;
                }
                slot.contents = Contents::default();
                plain_step(kind)
            }
        };
        Ok(())
    }

    fn after_packing(&mut self, report: Report, kept: Contents) -> Step {
        let identity = Some((self.order.data, report.fingerprint));
        if kept.identity == identity {
            return Step::Conclude;
        }
        let most = most_packed_bytes(self.order.data.bytes(self.page_bytes));
        self.outgoing = Contents {
            packed_bytes: Some(report.packed_bytes).filter(|&bytes| bytes <= most),
            identity,
        };
        Step::Copy(Direction::Out)
    }

    fn unpack_on_host(&self, slot: &Slot) -> Result {
        log!(Debug, "the host unpacks the page at {:#x}", self.order.page);
        memory::grant(
            slot.extent.alias(),
            self.page_bytes,
            &[slot.extent.memory().access_at_home()?],
        )?;
        // SAFETY: the host has just been given access, and the move owns the slot.
        let page = unsafe {
            std::slice::from_raw_parts_mut(slot.extent.alias() as *mut u8, self.page_bytes as usize)
        };
        let packed = page[..slot.contents.packed_bytes.unwrap_or(0) as usize].to_vec();
        format::unpack(&packed, self.order.data, page).ok_or_else(|| {
            log!(Error, "the host's copy of a page has been overwritten");
            CUDA_ERROR_UNKNOWN
        })
    }
}
