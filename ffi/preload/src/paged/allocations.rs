//! The program's allocations.

use std::collections::BTreeMap;
use std::ops::Range;

use cuda_sys_shim::cuda::*;
use ulms_core::disjoint;
use ulms_core::epoch::enter;

use super::device::{ordinal_at, owns};
use super::pools::Pool;
use super::state::{Locked, State, lock};
use crate::blocks::{self, TRACKER};
use crate::driver::{Context, RelaxedCapture, Result};
use crate::statistics;

/// Keeps our identifiers apart from the driver's, which count up from one.
const FIRST_ID: u64 = 1 << 48;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// It goes when its context does.
    Context(Context),
    Pool(Pool),
    /// A handle that the program mapped into a reservation of its own.
    Handle(CUmemGenericAllocationHandle),
}

#[derive(Clone)]
pub struct Allocation {
    /// What the program asked for.
    pub range: Range<u64>,
    /// That, rounded up.
    pub placed: Range<u64>,
    pub owner: Owner,
    id: u64,
}

#[derive(Default)]
pub struct Allocations {
    by_start: BTreeMap<u64, Allocation>,
    made: u64,
    /// Freed during a capture, when the device cannot be waited for.
    deferred: Vec<Range<u64>>,
    /// Whether a block can have holes: it can in a reservation that is only partly mapped.
    pub has_reservations: bool,
}

impl Allocations {
    /// The allocations that overlap `range`, last first.
    pub fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = &Allocation> {
        disjoint::overlapping(&self.by_start, range, |it| it.range.end).map(|(_, it)| it)
    }

    pub fn at(&self, address: u64) -> Option<&Allocation> {
        disjoint::at(&self.by_start, address, |it| it.range.end)
    }

    /// The parts of `range` that are allocated, ascending, with adjacent ones joined.
    pub fn within(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let mut parts: Vec<Range<u64>> = Vec::new();
        for allocation in self.overlapping(range) {
            let part = allocation.range.start.max(range.start)..allocation.range.end.min(range.end);
            match parts.last_mut().filter(|next| {
                next.start == part.end && ordinal_at(next.start) == ordinal_at(part.start)
            }) {
                Some(next) => next.start = part.start,
                None => parts.push(part),
            }
        }
        parts.reverse();
        parts
    }
}

impl State {
    /// Chooses addresses for `bytes`, and gets memory for them.
    pub fn place(&mut self, ordinal: CUdevice, bytes: u64) -> Result<Range<u64>> {
        let device = self.device(ordinal)?;
        device.check_room_for(device.pages_for(bytes).saturating_sub(2))?;
        let placed = device.arena.place(bytes).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        self.occupy(&placed)
            .inspect_err(|_| self.release_addresses(&placed))?;
        Ok(placed)
    }

    /// Gets memory for a range of our addresses.
    pub fn occupy(&mut self, range: &Range<u64>) -> Result {
        let ordinal = ordinal_at(range.start).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let device = self.device(ordinal)?;
        let mut fresh = Vec::new();
        device.arena.occupy(range, |page| {
            fresh.extend((!device.spare.remove(&page)).then_some(page))
        });
        if device.pager.is_none() {
            // A page shared with a dead block may have been left unmapped when paging ended.
            fresh = device
                .arena
                .pages_of(range)
                .filter(|page| !device.backing.contains_key(page))
                .collect();
        }
        self.provide(ordinal, &fresh).inspect_err(|_| {
            self.vacate(range);
            self.transitions.tidy_soon();
        })?;
        Ok(())
    }

    /// Undoes [`State::occupy`]. While the job fits, no queued work may touch the range.
    pub fn vacate(&mut self, range: &Range<u64>) {
        // No earlier: work that reaches memory through a texture has only the anchor to keep it there.
        self.drop_anchors_in(range);
        let Some(device) =
            ordinal_at(range.start).and_then(|ordinal| self.devices.get_mut(&ordinal))
        else {
            return;
        };
        let mut unneeded = Vec::new();
        device.arena.vacate(range, |page| unneeded.push(page));
        for page in unneeded {
            self.transitions.unanchor_from_start(page, device);
            if device.pager.is_some() || device.backing.contains_key(&page) {
                device.spare.insert(page);
            }
        }
        if device.pager.is_some() {
            device.strip_spares();
        }
    }

    pub fn release_addresses(&mut self, placed: &Range<u64>) {
        self.device_at(placed.start)
            .into_iter()
            .for_each(|device| device.arena.release(placed.clone()));
    }

    /// Makes the addresses and memory of a removed allocation available again.
    pub fn recycle(&mut self, placed: &Range<u64>) {
        self.vacate(placed);
        self.release_addresses(placed);
    }

    /// Gives the program the first `bytes` of a range that has memory.
    pub fn add_allocation(&mut self, placed: Range<u64>, bytes: u64, owner: Owner) -> u64 {
        let range = placed.start..placed.start + bytes;
        if !matches!(owner, Owner::Handle(_)) {
            blocks::track(range.clone());
        }
        statistics::count_allocation(&range);
        self.allocations.made += 1;
        let allocation = Allocation {
            range: range.clone(),
            placed,
            owner,
            id: FIRST_ID + self.allocations.made,
        };
        self.allocations.by_start.insert(range.start, allocation);
        self.pager_at(range.start)
            .into_iter()
            .for_each(|pager| pager.block_created(range.clone()));
        range.start
    }

    /// Takes an allocation from the program. Its memory stays until it is recycled.
    pub fn remove_allocation(&mut self, start: u64) -> Option<Allocation> {
        let allocation = self.allocations.by_start.remove(&start)?;
        match allocation.owner {
            Owner::Handle(_) => {}
            Owner::Context(_) => blocks::untrack(start),
            Owner::Pool(pool) => {
                blocks::untrack(start);
                self.pools.count_free(pool, &allocation.range);
            }
        }
        statistics::count_free(&allocation.range);
        self.tables.clear(&allocation.range);
        self.pager_at(start)
            .into_iter()
            .for_each(|pager| pager.block_freed(allocation.placed.clone()));
        Some(allocation)
    }

    /// Whether `cuMemFree` and `cuMemFreeAsync` may be given this address.
    pub fn check_freeable(&self, start: u64) -> Result {
        let allocation = self.allocations.by_start.get(&start);
        allocation
            .filter(|allocation| !matches!(allocation.owner, Owner::Handle(_)))
            .map(drop)
            .ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    pub fn free_all_of(&mut self, context: Context) {
        let of_context = self
            .allocations
            .by_start
            .values()
            .filter(|allocation| allocation.owner == Owner::Context(context));
        for allocation in of_context.cloned().collect::<Vec<_>>() {
            self.remove_allocation(allocation.range.start);
            self.recycle(&allocation.placed);
        }
    }
}

impl Locked {
    /// Waits for all the work that could touch the memory of the device at `address`.
    pub fn wait_for_users_of(&mut self, address: u64) -> Result {
        let access = self.device_at(address)?.access.clone();
        let can_reach = |device| access.iter().any(|entry| entry.location.id == device);
        let contexts: Vec<_> = self
            .contexts
            .iter()
            .filter(|(_, device)| can_reach(*device))
            .map(|(context, _)| *context)
            .collect();
        self.unlocked(|| contexts.into_iter().try_for_each(Context::synchronize))
    }

    fn recycle_deferred(&mut self) -> Result {
        while !crate::captures::is_any_under_way()
            && let Some(placed) = self.allocations.deferred.pop()
        {
            self.wait_for_users_of(placed.start)
                .inspect_err(|_| self.allocations.deferred.push(placed.clone()))?;
            self.recycle(&placed);
            self.transitions.tidy_soon();
        }
        Ok(())
    }
}

pub fn allocate(context: Context, bytes: u64) -> Result<u64> {
    let _relaxed = RelaxedCapture::begin();
    let ordinal = context.device()?;
    let mut state = lock();
    state.recycle_deferred()?;
    state.make_room_from_pools(ordinal, bytes)?;
    let placed = state.place(ordinal, bytes)?;
    Ok(state.add_allocation(placed, bytes, Owner::Context(context)))
}

/// Like the driver's own free, this waits for queued work.
pub fn free(start: u64) -> Result {
    let _relaxed = RelaxedCapture::begin();
    let mut state = lock();
    state.check_freeable(start)?;
    let allocation = state
        .remove_allocation(start)
        .ok_or(CUDA_ERROR_INVALID_VALUE)?;
    state.allocations.deferred.push(allocation.placed);
    state.recycle_deferred()
}

/// What can still be allocated without paging, given the driver's count of free bytes.
pub fn free_bytes(context: Context, free_on_card: u64) -> Result<u64> {
    let ordinal = context.device()?;
    let _relaxed = RelaxedCapture::begin();
    let mut state = lock();
    state.reclaim_finished();
    let device = state.device(ordinal)?;
    let idle_frames = device
        .tiers
        .card
        .frames()
        .saturating_sub(device.needed_pages()) as u64;
    let in_budget = device.frame_limit().saturating_sub(device.needed_pages()) as u64;
    Ok((in_budget * device.page_bytes).min(free_on_card + idle_frames * device.page_bytes))
}

/// An allocation, as pointer queries show it.
pub struct Description {
    pub range: Range<u64>,
    /// The reservation that it is mapped in, or else `range`.
    pub reserved: Range<u64>,
    pub device: CUdevice,
    pub context: Option<Context>,
    pub pool: Option<Pool>,
    pub id: u64,
}

pub fn describe(address: u64) -> Option<Description> {
    let device = ordinal_at(address)?;
    let Allocation {
        range, owner, id, ..
    } = lock().allocations.at(address)?.clone();
    Some(Description {
        reserved: TRACKER
            .allocation_at(address, &enter())
            .unwrap_or(range.clone()),
        context: if let Owner::Context(context) = owner {
            Some(context)
        } else {
            None
        },
        pool: if let Owner::Pool(pool) = owner {
            Some(pool)
        } else {
            None
        },
        range,
        device,
        id,
    })
}

/// Whether the address is ours and the program has nothing there.
pub fn is_vacant(address: u64) -> bool {
    owns(address) && TRACKER.allocation_at(address, &enter()).is_none()
}
