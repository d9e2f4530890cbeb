//! Carrying out one of the pager's orders. The driver calls are made without the state's lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cuda_sys_shim::cuda::*;
use ulms_core::paging::{Move, MoveKind, Pager};

use super::device::Device;
use super::memory;
use super::packing::{Contents, Route, Step};
use super::tiers::{Frame, Slot};
use crate::driver::{Context, Result};
use crate::statistics::counters;

/// What a page's address leads to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Mapped {
    #[default]
    Nothing,
    Frame,
    Slot,
}

/// The memory that a page has. It has both kinds only during a move.
#[derive(Default)]
pub struct Backing {
    pub frame: Option<Frame>,
    pub slot: Option<Slot>,
    pub mapped: Mapped,
}

impl Backing {
    /// Makes the page's address lead to `wanted`. `mapped` stays true to the facts if that fails.
    pub fn show(
        &mut self,
        wanted: Mapped,
        page: u64,
        bytes: u64,
        access: &[CUmemAccessDesc],
    ) -> Result {
        if self.mapped != wanted && self.mapped != Mapped::Nothing {
            memory::unmap(page, bytes)?;
            self.mapped = Mapped::Nothing;
        }
        if self.mapped != wanted {
            let memory = if wanted == Mapped::Frame {
                self.frame.as_ref().map(Frame::memory)
            } else {
                self.slot.as_ref().map(|slot| slot.extent.memory())
            };
            memory
                .ok_or(CUDA_ERROR_OUT_OF_MEMORY)?
                .map_for(page, bytes, access)?;
            self.mapped = wanted;
        }
        Ok(())
    }
}

/// Which way a move copies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

/// What a page had when its move began.
#[derive(Clone, Copy)]
struct Before {
    had_frame: bool,
    had_slot: bool,
    mapped: Mapped,
}

/// A move under way. It owns the page's memory until [`Device::end_job`].
pub struct Job {
    pub device: CUdevice,
    pub context: Context,
    order: Move,
    route: Route,
    page_bytes: u64,
    access: Arc<[CUmemAccessDesc]>,
    before: Before,
    backing: Backing,
    /// It is to end with the page as it was.
    is_recalled: bool,
}

impl Device {
    pub fn next_job(&mut self, device: CUdevice, context: Context) -> Option<Job> {
        let (order, route) = self.next_order()?;
        let mut backing = self.backing.remove(&order.page).unwrap_or_default();
        let before = Before {
            had_frame: backing.frame.is_some(),
            had_slot: backing.slot.is_some(),
            mapped: backing.mapped,
        };
        match order.kind {
            MoveKind::Back | MoveKind::Fetch => {
                backing.frame = backing.frame.or_else(|| self.tiers.card.free.pop())
            }
            MoveKind::Evict | MoveKind::MapHost => {
                backing.slot = backing.slot.or_else(|| self.take_slot(order.page))
            }
            MoveKind::Discard => {}
        }
        Some(Job {
            device,
            context,
            order,
            route,
            page_bytes: self.page_bytes,
            access: self.access.clone(),
            before,
            backing,
            is_recalled: false,
        })
    }

    /// Gives the job back if it must first map its page again.
    #[must_use]
    pub fn end_job(&mut self, mut job: Job, succeeded: bool) -> Option<Job> {
        let is_wanted_back = |pager: &Pager| pager.is_recalled(job.order.page);
        if succeeded && !job.is_recalled && self.pager.as_ref().is_some_and(is_wanted_back) {
            job.is_recalled = true;
            return Some(job);
        }
        // If the driver will not map the page again, it has left after all.
        let succeeded = match job.is_recalled {
            true => job.backing.mapped != job.before.mapped,
            false => succeeded,
        };
        let Job {
            order,
            route,
            before,
            mut backing,
            ..
        } = job;
        let (keeps_frame, keeps_slot) = match order.kind {
            _ if !succeeded => (before.had_frame, before.had_slot),
            MoveKind::Back | MoveKind::Fetch => (true, false),
            MoveKind::Evict | MoveKind::MapHost => (false, true),
            MoveKind::Discard => (false, false),
        };
        // Memory that a failed undo left mapped must not go to another page.
        let mapped = backing.mapped;
        self.has_mapped_slots |= mapped == Mapped::Slot;
        self.tiers.card.free.extend(
            backing
                .frame
                .take_if(|_| !keeps_frame && mapped != Mapped::Frame),
        );
        if let Some(slot) = backing
            .slot
            .take_if(|_| !keeps_slot && mapped != Mapped::Slot)
        {
            self.free_slot(slot, order);
        }
        if backing.frame.is_some() || backing.slot.is_some() {
            self.backing.insert(order.page, backing);
        }
        self.end_route(route, succeeded);
        match order.kind {
            MoveKind::Fetch if succeeded => counters()
                .bytes_in
                .fetch_add(order.data.bytes(self.page_bytes), Relaxed),
            MoveKind::Evict if succeeded => counters()
                .bytes_out
                .fetch_add(order.data.bytes(self.page_bytes), Relaxed),
            _ => 0,
        };
        if let Some(pager) = &mut self.pager {
            pager.finish_move(order.page, succeeded);
        }
        None
    }
}

impl Job {
    pub fn ends_mapped(&self) -> bool {
        !matches!(self.order.kind, MoveKind::Evict | MoveKind::Discard)
    }

    /// What it has queued on the link.
    pub fn bytes_copied(&self) -> u64 {
        self.route.bytes_copied
    }

    /// Unmaps the page, so that a kernel which was not seen to need it faults rather than race the copy.
    pub fn prepare(&mut self) -> Result {
        if let MoveKind::Fetch | MoveKind::Evict = self.order.kind {
            let frame = self
                .backing
                .frame
                .as_mut()
                .ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
            self.route.frame = frame.map_alias()?;
        }
        self.show(Mapped::Nothing)
    }

    pub fn step(&self) -> Step {
        self.route.step
    }

    /// For the steps that move data, all of which have a slot at one end.
    pub fn route(&mut self) -> Result<(&mut Route, &mut Slot)> {
        let slot = self.backing.slot.as_mut().ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        Ok((&mut self.route, slot))
    }

    /// The mapping that comes after the route.
    pub fn conclude(&mut self) -> Result {
        match self.order.kind {
            _ if self.is_recalled => self.show(self.before.mapped),
            MoveKind::Back | MoveKind::Fetch => self.show(Mapped::Frame),
            MoveKind::Evict | MoveKind::Discard => Ok(()),
            MoveKind::MapHost => {
                // The program can write to it from now on.
                self.route()?.1.contents = Contents::default();
                self.show(Mapped::Slot)
            }
        }
    }

    /// Puts the mapping back as it was. No copy of this job may still be queued.
    pub fn undo(&mut self) {
        if let Err(error) = self.show(self.before.mapped) {
            log!(
                Info,
                "a page's mapping could not be restored (CUDA error {})",
                error.0
            );
        }
    }

    fn show(&mut self, wanted: Mapped) -> Result {
        self.backing
            .show(wanted, self.order.page, self.page_bytes, &self.access)
    }
}
