//! Moving a handle's contents out of the pages and into real memory.

use std::ops::Range;

use cuda_sys_shim::cuda::*;

use super::allocations::Owner;
use super::device::owns;
use super::mappings::{Handle, Home, Mappings, is_ours, note_real};
use super::memory::{self, Memory};
use super::state::{PATIENCE, State, lock};
use crate::driver::{Result, Stream, insist};
use crate::gate::Halt;
use crate::work::{Transfer, Work};

/// The paged handles that overlap `range`, with their addresses.
fn paged_in(range: &Range<u64>) -> Vec<(Range<u64>, Handle)> {
    let state = lock();
    let handles = state
        .allocations
        .overlapping(range)
        .filter_map(|allocation| match allocation.owner {
            Owner::Handle(handle) => Some((allocation.range.clone(), handle)),
            _ => None,
        });
    handles.collect()
}

fn whole_pages(range: &Range<u64>) -> Result<Range<u64>> {
    Ok(lock().device_at(range.start)?.whole_pages(range))
}

impl Mappings {
    pub(super) fn make_real(&mut self, handle: Handle) -> Result<Memory> {
        if !is_ours(handle) {
            return Ok(Memory(handle));
        }
        self.map_stranded()?;
        let promise = self.promise(handle)?;
        match promise.home {
            Home::Real(memory) => return Ok(memory),
            Home::Paged(start) => {
                let range = start..start + promise.bytes;
                self.clear_for_real(&range)?;
            }
            Home::Nowhere => {
                let (ordinal, mut state) = (promise.properties.location.id, lock());
                let pages = state.device(ordinal)?.pages_for(promise.bytes);
                state.device(ordinal)?.promised_pages -= pages;
                let created = state.with_room(ordinal, promise.bytes, |_| {
                    Memory::create(promise.bytes, &promise.properties)
                });
                state.device(ordinal)?.promised_pages += if created.is_ok() { 0 } else { pages };
                promise.home = Home::Real(created?);
            }
        }
        self.make_real(handle)
    }

    /// Moves out the contents that unmapped handles have left in `range`.
    pub(super) fn evict_unmapped(&mut self, range: &Range<u64>) -> Result {
        paged_in(range)
            .into_iter()
            .try_for_each(|(_, handle)| self.make_real(handle).map(drop))
    }

    /// Empties the pages that `range` overlaps. A page is mapped as a whole, so every handle in it goes,
    /// and with them those in the other pages that they overlap.
    pub(super) fn clear_for_real(&mut self, range: &Range<u64>) -> Result {
        if !owns(range.start) {
            return Ok(());
        }
        let mut pages = whole_pages(range)?;
        let group = loop {
            let group = paged_in(&pages);
            let hull = group.iter().fold(pages.clone(), |hull, (part, _)| {
                hull.start.min(part.start)..hull.end.max(part.end)
            });
            if hull == pages {
                break group;
            }
            pages = whole_pages(&hull)?;
        };
        // For a moment the addresses lead nowhere, so nothing may be running or be launched.
        let _halt = if group.is_empty() {
            None
        } else {
            Some(Halt::begin(PATIENCE).ok_or(CUDA_ERROR_NOT_READY)?)
        };
        let copies = self.copy_all(&group)?;
        let mut state = lock();
        for ((part, handle), &copy) in group.iter().zip(&copies) {
            self.promise(*handle)?.home = Home::Real(copy);
            state.remove_allocation(part.start);
            state.vacate(part);
        }
        let is_mapped = |part: &Range<u64>| self.mapped.contains_key(&part.start);
        let moved = group.into_iter().map(|(part, _)| part).zip(copies);
        self.stranded
            .extend(moved.filter(|(part, _)| is_mapped(part)));
        let still_kept = |state: &mut State| {
            state.device_at(pages.start).map_or(0, |device| {
                device.strip_spares();
                device.spare.range(pages.clone()).count()
            })
        };
        let is_clear = state.wait_until(|state| still_kept(state) == 0, still_kept)?;
        drop(state);
        is_clear.then_some(()).ok_or(CUDA_ERROR_NOT_READY)?;
        self.map_stranded()
    }

    /// Puts moved handles back under the addresses at which the program has them.
    fn map_stranded(&mut self) -> Result {
        while let Some((part, copy)) = self.stranded.last() {
            let access = lock().device_at(part.start)?.access.clone();
            // Until this succeeds the program's addresses lead nowhere.
            insist(|| copy.map_for(part.start, part.end - part.start, &access))?;
            note_real(part, *copy);
            self.stranded.pop();
        }
        Ok(())
    }

    /// Copies each handle into real memory, or changes nothing.
    fn copy_all(&mut self, group: &[(Range<u64>, Handle)]) -> Result<Vec<Memory>> {
        let Some((first, _)) = group.first() else {
            return Ok(Vec::new());
        };
        let ordinal = self.promise(group[0].1)?.properties.location.id;
        let bytes = group.iter().map(|(part, _)| part.end - part.start).sum();
        let mut copies = Vec::new();
        let mut state = lock();
        state.wait_for_users_of(first.start)?;
        let copied = state.with_room(ordinal, bytes, |state| {
            group.iter().try_for_each(|(part, handle)| {
                let copy =
                    Memory::create(part.end - part.start, &self.promise(*handle)?.properties)?;
                copies.push(copy);
                state.unlocked(|| copy_into(copy, part, ordinal))
            })
        });
        copied
            .inspect_err(|_| copies.iter().for_each(|copy| copy.release()))
            .map(|()| copies)
    }
}

fn copy_into(memory: Memory, from: &Range<u64>, ordinal: CUdevice) -> Result {
    let bytes = from.end - from.start;
    let mut state = lock();
    // A dropped tensor's pages may have no memory.
    state.revive(from)?;
    let context = state.context_on(ordinal)?;
    let device = state.device(ordinal)?;
    let access = device.access.clone();
    let alias = device
        .arena
        .reserve(bytes.next_multiple_of(device.page_bytes), device.page_bytes)
        .ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
    drop(state);
    let copied = memory.map_for(alias.start, bytes, &access).and_then(|()| {
        let work = Work::Transfers(
            [Transfer::read(from.start, bytes as usize)]
                .into_iter()
                .collect(),
        );
        let copy = || {
            // SAFETY: the alias is mapped until the wait below, and the engine keeps the source in place.
            unsafe { Stream::LEGACY.copy(alias.start, from.start, bytes) }
                .err()
                .unwrap_or(CUDA_SUCCESS)
        };
        let copied = context.within(|| super::run(None, Stream::LEGACY, &work, &copy).check());
        let finished = (context.synchronize()).inspect_err(|_| context.wait_out(Stream::LEGACY));
        memory::unmap(alias.start, bytes).and(finished).and(copied)
    });
    lock().release_addresses(&alias);
    copied
}
