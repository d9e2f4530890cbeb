//! Paging the memory that a program maps for itself.
//!
//! Its handles are only promises. Mapped once into a reservation of ours, a handle is an allocation
//! like any other. When the program needs more of it (an export, a second mapping), it gets real
//! memory, and stops paging.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{LazyLock, Mutex};

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashMap;
use ulms_core::arena::GRANULE;
use ulms_core::disjoint;

use super::allocations::Owner;
use super::device::{ordinal_at, owns};
use super::foreign::{Foreign, ForeignRange};
use super::memory::{self, Memory};
use super::state::lock;
use crate::driver::{self, Context, RelaxedCapture, Result, output};
use crate::{blocks, runtime};

pub type Handle = CUmemGenericAllocationHandle;

/// The driver's handles are addresses, which never have these bits.
const OURS: Handle = 0x756c << 48;

static MAPPINGS: LazyLock<Mutex<Mappings>> = LazyLock::new(Mutex::default);

#[derive(Default)]
pub(super) struct Mappings {
    pub handles: FxHashMap<Handle, Promise>,
    created: u64,
    /// What the program has mapped, by start: everything in our reservations, and our handles anywhere.
    pub mapped: BTreeMap<u64, (Range<u64>, Handle)>,
    /// Those of `mapped` that have moved into real memory, which the driver has yet to map.
    pub stranded: Vec<(Range<u64>, Memory)>,
    reservations: BTreeMap<u64, u64>,
}

pub(super) struct Promise {
    pub properties: CUmemAllocationProp,
    pub bytes: u64,
    pub home: Home,
    /// The program's references, and its mappings.
    users: usize,
}

// SAFETY: the properties' one pointer is for Windows, and is never followed.
unsafe impl Send for Promise {}

/// Where a handle's contents are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Home {
    Nowhere,
    /// In our allocation at this address. They stay there after an unmap, in case of another map.
    Paged(u64),
    Real(Memory),
}

pub fn is_ours(handle: Handle) -> bool {
    handle >> 48 == OURS >> 48
}

pub fn reserve(context: Context, bytes: u64, alignment: u64) -> Option<u64> {
    let mut mappings = runtime::lock(&MAPPINGS);
    let mut state = lock();
    let device = state.device(context.device().ok()?).ok()?;
    // Whole pages, so that nothing outside the reservation shares one with it.
    let length = bytes.checked_next_multiple_of(device.page_bytes)?;
    let placed = device
        .arena
        .reserve(length, alignment.max(device.page_bytes))?;
    state.allocations.has_reservations = true;
    blocks::track(placed.start..placed.start + bytes);
    mappings
        .reservations
        .insert(placed.start, placed.start + bytes);
    Some(placed.start)
}

pub fn unreserve(range: Range<u64>) -> Result {
    let _relaxed = RelaxedCapture::begin();
    let mut mappings = runtime::lock(&MAPPINGS);
    if mappings.reservations.get(&range.start) != Some(&range.end)
        || mappings.mapped_in(&range).next().is_some()
    {
        return Err(CUDA_ERROR_INVALID_VALUE);
    }
    mappings.evict_unmapped(&range)?;
    mappings.reservations.remove(&range.start);
    blocks::untrack(range.start);
    let mut state = lock();
    let end = range
        .end
        .next_multiple_of(state.device_at(range.start)?.page_bytes);
    state.release_addresses(&(range.start..end));
    Ok(())
}

/// Running out shows here, where PyTorch expects it, and not when the handle is mapped.
pub fn create(bytes: u64, properties: &CUmemAllocationProp) -> Result<Handle> {
    let _relaxed = RelaxedCapture::begin();
    let ordinal = properties.location.id;
    if properties.requestedHandleTypes.0 & !CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR.0 != 0 {
        // Programs find out whether fabric handles are permitted by trying to create one.
        Memory::create(GRANULE, properties)?.release();
    }
    let mut mappings = runtime::lock(&MAPPINGS);
    let mut state = lock();
    let context = state.context_on(ordinal)?;
    let device = state.device(ordinal)?;
    let pages = device.pages_for(bytes);
    device.check_room_for(pages)?;
    device.promised_pages += pages;
    device
        .stock_up(context)
        .inspect_err(|_| device.promised_pages -= pages)?;
    mappings.created += 1;
    let handle = OURS + mappings.created;
    mappings.handles.insert(
        handle,
        Promise {
            properties: *properties,
            bytes,
            home: Home::Nowhere,
            users: 1,
        },
    );
    Ok(handle)
}

pub fn release(handle: Handle) -> Result {
    let _relaxed = RelaxedCapture::begin();
    runtime::lock(&MAPPINGS).drop_user(handle)
}

pub fn retain(address: u64) -> Option<Handle> {
    let mut mappings = runtime::lock(&MAPPINGS);
    let (_, handle) = mappings
        .mapped_in(&(address..address.saturating_add(1)))
        .next()?;
    mappings.handles.get_mut(&handle)?.users += 1;
    Some(handle)
}

pub fn properties(handle: Handle) -> Result<CUmemAllocationProp> {
    Ok(runtime::lock(&MAPPINGS).promise(handle)?.properties)
}

/// The driver's handle for one of the program's.
pub fn make_real(handle: Handle) -> Result<Handle> {
    let _relaxed = RelaxedCapture::begin();
    runtime::lock(&MAPPINGS)
        .make_real(handle)
        .map(|memory| memory.0)
}

pub fn map(range: Range<u64>, offset: usize, handle: Handle, flags: u64) -> Result {
    let _relaxed = RelaxedCapture::begin();
    let mut mappings = runtime::lock(&MAPPINGS);
    if owns(range.start) {
        let is_reserved = mappings
            .reservations
            .range(..=range.start)
            .next_back()
            .is_some_and(|(_, &end)| range.end <= end);
        if !is_reserved
            || !range.start.is_multiple_of(GRANULE)
            || mappings.mapped_in(&range).next().is_some()
        {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
    }
    if !(is_ours(handle) && offset == 0 && flags == 0 && mappings.map_paged(&range, handle)?) {
        let real = mappings.make_real(handle)?;
        mappings.clear_for_real(&range)?;
        // SAFETY: the program's arguments, with the handle that its own stands for.
        unsafe {
            cuMemMap(
                range.start,
                (range.end - range.start) as usize,
                offset,
                real.0,
                flags,
            )
        }
        .check()?;
        note_real(&range, real);
    }
    if let Some(promise) = mappings.handles.get_mut(&handle) {
        promise.users += 1;
    }
    if is_ours(handle) || owns(range.start) {
        mappings.mapped.insert(range.start, (range, handle));
    }
    Ok(())
}

/// Records a mapping of real memory.
pub(super) fn note_real(range: &Range<u64>, real: Memory) {
    // SAFETY: `output` supplies the only pointer.
    let properties =
        output(|properties| unsafe { cuMemGetAllocationPropertiesFromHandle(properties, real.0) });
    let on_device = properties
        .ok()
        .map(|real| real.location)
        .filter(|location| location.type_ == CU_MEM_LOCATION_TYPE_DEVICE);
    let charged_to = on_device.map(|location| location.id);
    // Whether we may read it depends on the access that the program grants.
    lock().add_foreign(ForeignRange {
        range: range.clone(),
        kind: Foreign::Unbounded,
        context: None,
        charged_to,
    });
}

pub fn unmap(range: Range<u64>, forward: impl FnOnce() -> Result) -> Result {
    let _relaxed = RelaxedCapture::begin();
    let mut mappings = runtime::lock(&MAPPINGS);
    let mapped: Vec<_> = if owns(range.start) {
        mappings.covering(&range)?
    } else {
        mappings.mapped_in(&range).collect()
    };
    if !owns(range.start) {
        forward()?;
        lock().remove_foreign_in(&range);
    } else if mapped
        .iter()
        .any(|(part, _)| part.start < range.start || part.end > range.end)
    {
        return Err(CUDA_ERROR_INVALID_VALUE);
    }
    for (part, handle) in mapped {
        if let Some(index) = mappings.stranded.iter().position(|(it, _)| *it == part) {
            mappings.stranded.remove(index);
        } else if owns(part.start) && !mappings.is_paged(handle) {
            memory::unmap(part.start, part.end - part.start)?;
            lock().remove_foreign_in(&part);
        }
        mappings.mapped.remove(&part.start);
        if is_ours(handle) {
            mappings.drop_user(handle)?;
        }
    }
    Ok(())
}

pub fn set_access(range: Range<u64>, access: &[CUmemAccessDesc]) -> Result {
    let mappings = runtime::lock(&MAPPINGS);
    let owner = ordinal_at(range.start)
        .filter(|_| !access.is_empty())
        .ok_or(CUDA_ERROR_INVALID_VALUE)?;
    mappings
        .covering(&range)?
        .into_iter()
        .try_for_each(|(part, handle)| match mappings.is_paged(handle) {
            true => super::open_to_devices(owner, driver::devices_granted(access)),
            false => memory::grant(part.start, part.end - part.start, access),
        })
}

impl Mappings {
    pub fn promise(&mut self, handle: Handle) -> Result<&mut Promise> {
        self.handles
            .get_mut(&handle)
            .ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    fn is_paged(&self, handle: Handle) -> bool {
        self.handles
            .get(&handle)
            .is_some_and(|promise| matches!(promise.home, Home::Paged(_)))
    }

    fn mapped_in(&self, range: &Range<u64>) -> impl Iterator<Item = (Range<u64>, Handle)> {
        disjoint::overlapping(&self.mapped, range, |(part, _)| part.end).map(|(_, it)| it.clone())
    }

    /// The mappings in a range that the driver would require to be fully mapped.
    fn covering(&self, range: &Range<u64>) -> Result<Vec<(Range<u64>, Handle)>> {
        let mapped: Vec<_> = self.mapped_in(range).collect();
        let covered: u64 = mapped
            .iter()
            .map(|(part, _)| part.end.min(range.end) - part.start.max(range.start))
            .sum();
        (covered > 0 && covered == range.end - range.start)
            .then_some(mapped)
            .ok_or(CUDA_ERROR_INVALID_VALUE)
    }

    /// False if this mapping needs real memory.
    fn map_paged(&mut self, range: &Range<u64>, handle: Handle) -> Result<bool> {
        let &mut Promise {
            properties,
            bytes,
            home,
            ..
        } = self.promise(handle)?;
        let is_whole = bytes == range.end - range.start
            && ordinal_at(range.start) == Some(properties.location.id);
        if !is_whole || home != Home::Nowhere {
            return Ok(is_whole && home == Home::Paged(range.start));
        }
        self.evict_unmapped(range)?;
        let mut state = lock();
        let device = state.device_at(range.start)?;
        let (promised, pages) = (device.pages_for(bytes), device.whole_pages(range));
        if state.foreign.overlapping(&pages).next().is_some() {
            return Ok(false);
        }
        state.device_at(range.start)?.promised_pages -= promised;
        if let Err(error) = state.occupy(range) {
            state.device_at(range.start)?.promised_pages += promised;
            return Err(error);
        }
        state.add_allocation(range.clone(), bytes, Owner::Handle(handle));
        self.promise(handle)?.home = Home::Paged(range.start);
        Ok(true)
    }

    fn drop_user(&mut self, handle: Handle) -> Result {
        let promise = self.promise(handle)?;
        promise.users -= 1;
        if promise.users > 0 {
            return Ok(());
        }
        let mut state = lock();
        match promise.home {
            Home::Real(memory) => memory.release(),
            Home::Nowhere => {
                let device = state.device(promise.properties.location.id)?;
                device.promised_pages -= device.pages_for(promise.bytes);
            }
            Home::Paged(start) => state
                .remove_allocation(start)
                .into_iter()
                .for_each(|gone| state.vacate(&gone.placed)),
        }
        state.transitions.tidy_soon();
        self.handles.remove(&handle);
        Ok(())
    }
}
