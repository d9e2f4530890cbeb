//! The physical memory of one device: frames on the card, and slots in pinned host memory.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_sys_shim::cuda::*;
use ulms_core::arena::{Arena, GRANULE};
use ulms_core::packing::SpareSlots;

use super::packing::Contents;
use crate::driver::{self, Context, RelaxedCapture, Result, device_attribute, output};
use crate::statistics::counters;

/// Pinning is mostly the kernel zeroing pages, which goes faster on several threads.
const PINNING_THREADS: usize = 8;
/// Less than this is not worth a thread.
const LEAST_BYTES_FOR_A_THREAD: u64 = 8 << 20;

/// A page of physical memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Memory(pub CUmemGenericAllocationHandle);

/// A page of device memory. Copies use an address of its own, which the program does not know.
#[derive(Clone, Copy)]
pub struct Frame {
    pub memory: Memory,
    alias: u64,
    /// A job that fits does without.
    is_alias_mapped: bool,
}

impl Frame {
    pub fn alias(&mut self, bytes: u64, device: CUdevice) -> Result<u64> {
        if !self.is_alias_mapped {
            (self.memory).map_for(self.alias, bytes, &[driver::access_for(device)])?;
            self.is_alias_mapped = true;
        }
        Ok(self.alias)
    }
}

/// A page of host memory, always mapped at an address of its own for copies to use.
#[derive(Clone, Copy)]
pub struct Slot {
    pub memory: Memory,
    pub alias: u64,
    pub contents: Contents,
}

impl Memory {
    pub fn create(bytes: u64, properties: &CUmemAllocationProp) -> Result<Self> {
        // SAFETY: the properties are a reference, and `output` supplies the other pointer.
        output(|handle| unsafe { cuMemCreate(handle, bytes as usize, properties, 0) }).map(Self)
    }

    /// The mapping is of no use until [`grant`].
    pub fn map(self, address: u64, bytes: u64) -> Result {
        // SAFETY: the driver refuses addresses that are not reserved, or are mapped already.
        unsafe { cuMemMap(address, bytes as usize, 0, self.0, 0) }.check()
    }

    /// Leaves nothing mapped if it fails.
    pub fn map_for(self, address: u64, bytes: u64, access: &[CUmemAccessDesc]) -> Result {
        self.map(address, bytes)?;
        grant(address, bytes, access).inspect_err(|_| _ = unmap(address, bytes))
    }

    /// Read and write access for whatever the memory belongs to: for a slot, the host.
    pub fn access_at_home(self) -> Result<CUmemAccessDesc> {
        // SAFETY: `output` supplies the only pointer.
        let properties =
            output(|it| unsafe { cuMemGetAllocationPropertiesFromHandle(it, self.0) })?;
        Ok(CUmemAccessDesc {
            location: properties.location,
            flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        })
    }

    pub fn release(self) {
        // SAFETY: the driver checks the handle, and keeps the memory for as long as it is mapped.
        let _ = driver::insist(|| unsafe { cuMemRelease(self.0) }.check());
    }
}

pub fn grant(address: u64, bytes: u64, access: &[CUmemAccessDesc]) -> Result {
    // SAFETY: the array is a slice.
    unsafe { cuMemSetAccess(address, bytes as usize, access.as_ptr(), access.len()) }.check()
}

/// No queued work may touch the range: the driver does not wait for any.
pub fn unmap(address: u64, bytes: u64) -> Result {
    // SAFETY: these addresses are the GPU's, so no host memory is affected.
    driver::insist(|| unsafe { cuMemUnmap(address, bytes as usize) }.check())
}

/// Adds to a statistic and to its peak.
pub fn count_up(now: &AtomicU64, peak: &AtomicU64, bytes: u64) {
    peak.fetch_max(now.fetch_add(bytes, Relaxed) + bytes, Relaxed);
}

pub struct Stock {
    page_bytes: u64,
    /// Addresses for frames and slots, apart from the program's so that those pack tightly.
    aliases: Arena,
    frame_properties: CUmemAllocationProp,
    slot_properties: CUmemAllocationProp,
    pub free_frames: Vec<Frame>,
    pub free_slots: SpareSlots<Slot>,
    /// Free or in use.
    pub frames: usize,
    pub slots: usize,
}

// SAFETY: the properties' one pointer is for Windows, and is null.
unsafe impl Send for Stock {}

impl Stock {
    /// Fails if the driver cannot make both kinds of memory in units that divide our pages.
    pub fn new(device: CUdevice, page_bytes: u64, aliases: Range<u64>) -> Result<Self> {
        let located = |type_, id| CUmemAllocationProp {
            type_: CU_MEM_ALLOCATION_TYPE_PINNED,
            location: CUmemLocation { type_, id },
            ..Default::default()
        };
        let mut frame_properties = located(CU_MEM_LOCATION_TYPE_DEVICE, device);
        if device_attribute(
            device,
            CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
        ) == Ok(1)
        {
            // Any allocation may later be sent to another process.
            frame_properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        }
        // A machine without NUMA answers -1, and wants node 0.
        let node = device_attribute(device, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)?.max(0);
        let slot_properties = located(CU_MEM_LOCATION_TYPE_HOST_NUMA, node);
        for properties in [&frame_properties, &slot_properties] {
            // SAFETY: the properties are a reference, and `output` supplies the other pointer.
            let unit = output(|unit| unsafe {
                cuMemGetAllocationGranularity(unit, properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM)
            })?;
            if !GRANULE.is_multiple_of(unit as u64) {
                return Err(CUDA_ERROR_NOT_SUPPORTED);
            }
        }
        let (free_frames, free_slots) = Default::default();
        Ok(Self {
            page_bytes,
            aliases: Arena::new(aliases, page_bytes),
            frame_properties,
            slot_properties,
            free_frames,
            free_slots,
            frames: 0,
            slots: 0,
        })
    }

    /// Addresses for `count` pages of our own, or none.
    pub fn reserve_aliases(&mut self, count: usize) -> Vec<u64> {
        let aliases = self
            .aliases
            .reserve(count as u64 * self.page_bytes, self.page_bytes);
        self.aliases
            .pages_of(&aliases.unwrap_or_default())
            .collect()
    }

    /// Adds as many of `count` frames as the driver gives.
    pub fn add_frames(&mut self, count: usize) {
        for _ in 0..count {
            let Some(aliases) = self.aliases.reserve(self.page_bytes, self.page_bytes) else {
                return;
            };
            let Ok(memory) = Memory::create(self.page_bytes, &self.frame_properties) else {
                return self.aliases.release(aliases);
            };
            self.free_frames.push(Frame {
                memory,
                alias: aliases.start,
                is_alias_mapped: false,
            });
            self.frames += 1;
            count_up(
                &counters().device_bytes,
                &counters().peak_device_bytes,
                self.page_bytes,
            );
        }
    }

    /// Gives free frames back to the driver until there are `most` in all.
    pub fn shed_frames(&mut self, most: usize) {
        while self.frames > most
            && let Some(frame) = (self.free_frames).pop_if(|frame| {
                !frame.is_alias_mapped || unmap(frame.alias, self.page_bytes).is_ok()
            })
        {
            frame.memory.release();
            self.aliases
                .release(frame.alias..frame.alias + self.page_bytes);
            self.frames -= 1;
            counters().device_bytes.fetch_sub(self.page_bytes, Relaxed);
        }
    }

    /// Adds as many of `count` slots as the driver gives.
    pub fn add_slots(&mut self, count: usize, context: Context) {
        let (page_bytes, arena) = (self.page_bytes, &mut self.aliases);
        let Some(aliases) = arena.reserve(count as u64 * page_bytes, page_bytes) else {
            return;
        };
        let (next, node, device) = (
            AtomicU64::new(aliases.start),
            self.slot_properties.location,
            self.frame_properties.location.id,
        );
        let pin_some = || {
            let _relaxed = RelaxedCapture::begin();
            let properties = CUmemAllocationProp {
                type_: CU_MEM_ALLOCATION_TYPE_PINNED,
                location: node,
                ..Default::default()
            };
            // Relaxed: the counter only shares out the work.
            let aliases = std::iter::repeat_with(|| next.fetch_add(page_bytes, Relaxed))
                .take_while(|alias| *alias < aliases.end);
            let slots = aliases
                .filter_map(|alias| Slot::create(alias, page_bytes, &properties, device).ok());
            context
                .within(|| Ok(slots.collect::<Vec<_>>()))
                .unwrap_or_default()
        };
        let helpers = (((aliases.end - aliases.start) / LEAST_BYTES_FOR_A_THREAD) as usize)
            .clamp(1, PINNING_THREADS)
            - 1;
        let mut slots = std::thread::scope(|scope| {
            let spawn = |_| {
                std::thread::Builder::new()
                    .spawn_scoped(scope, pin_some)
                    .ok()
            };
            let helpers: Vec<_> =
                crate::signals::without_signals(|| (0..helpers).filter_map(spawn).collect());
            let mut slots = pin_some();
            slots.extend(
                helpers
                    .into_iter()
                    .filter_map(|helper| helper.join().ok())
                    .flatten(),
            );
            slots
        });
        slots.sort_unstable_by_key(|slot| slot.alias);
        let unused = |alias: &u64| {
            slots
                .binary_search_by_key(alias, |slot| slot.alias)
                .is_err()
        };
        arena
            .pages_of(&aliases)
            .filter(unused)
            .for_each(|alias| arena.release(alias..alias + page_bytes));
        self.slots += slots.len();
        count_up(
            &counters().host_bytes,
            &counters().peak_host_bytes,
            slots.len() as u64 * page_bytes,
        );
        self.free_slots.extend(slots);
    }

    /// Gives free slots back to the driver until there are `most` in all.
    pub fn shed_slots(&mut self, most: usize) {
        while self.slots > most
            && let Some(slot) = self
                .free_slots
                .pop_if(|slot| unmap(slot.alias, self.page_bytes).is_ok())
        {
            slot.memory.release();
            self.aliases
                .release(slot.alias..slot.alias + self.page_bytes);
            self.slots -= 1;
            counters().host_bytes.fetch_sub(self.page_bytes, Relaxed);
        }
    }
}

impl Slot {
    fn create(
        alias: u64,
        bytes: u64,
        properties: &CUmemAllocationProp,
        device: CUdevice,
    ) -> Result<Self> {
        let memory = Memory::create(bytes, properties)?;
        memory
            .map_for(alias, bytes, &[driver::access_for(device)])
            .inspect_err(|_| memory.release())?;
        Ok(Self {
            memory,
            alias,
            contents: Contents::default(),
        })
    }
}
