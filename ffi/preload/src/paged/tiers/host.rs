//! Slots, in pinned host memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cuda_sys_shim::cuda::*;
use ulms_core::packing::SpareSlots;

use super::extent::{Aliases, Extent, Tier};
use crate::driver::{Context, RelaxedCapture, Result, device_attribute};
use crate::paged::packing::Contents;
use crate::statistics::counters;

/// A page of host memory, with its alias mapped.
pub struct Slot {
    pub extent: Extent,
    pub contents: Contents,
}

pub struct Host {
    tier: Arc<Tier>,
    page_bytes: u64,
    pub free: SpareSlots<Slot>,
}

/// Pinning is mostly the kernel zeroing pages, which goes faster on several threads.
const PINNING_THREADS: usize = 8;
/// Less than this is not worth a thread.
const LEAST_BYTES_FOR_A_THREAD: u64 = 8 << 20;

impl Host {
    pub fn new(device: CUdevice, page_bytes: u64, aliases: Aliases) -> Result<Self> {
        let location = CUmemLocation {
            type_: CU_MEM_LOCATION_TYPE_HOST_NUMA,
            // A machine without NUMA answers -1, and wants node 0.
            id: device_attribute(device, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)?.max(0),
        };
        let statistics = [&counters().host_bytes, &counters().peak_host_bytes];
        Ok(Self {
            tier: Tier::new(
                device,
                (location, CU_MEM_HANDLE_TYPE_NONE),
                aliases,
                statistics,
            )?,
            page_bytes,
            free: SpareSlots::default(),
        })
    }

    /// Free or in use.
    pub fn slots(&self) -> usize {
        (self.tier.bytes() / self.page_bytes) as usize
    }

    /// Adds as many of `count` slots as the driver gives.
    pub fn add(&mut self, count: usize, context: Context) {
        let (tier, page_bytes, begun) = (&self.tier, self.page_bytes, AtomicUsize::new(0));
        let pin_one = |_| {
            let (mut extent, contents) = (tier.create(page_bytes).ok()?, Contents::default());
            extent.map_alias().ok().map(|_| Slot { extent, contents })
        };
        let pin_some = || {
            let _relaxed = RelaxedCapture::begin();
            // Relaxed: the counter only shares out the work.
            let share = (0..).take_while(|_| begun.fetch_add(1, Relaxed) < count);
            let slots = context.within(|| Ok(Vec::from_iter(share.filter_map(pin_one))));
            slots.unwrap_or_default()
        };
        let threads = (count as u64 * page_bytes / LEAST_BYTES_FOR_A_THREAD) as usize;
        std::thread::scope(|scope| {
            let spawn = |_| {
                std::thread::Builder::new()
                    .spawn_scoped(scope, pin_some)
                    .ok()
            };
            let helpers = (1..threads.min(PINNING_THREADS)).filter_map(spawn);
            let helpers: Vec<_> = crate::signals::without_signals(|| helpers.collect());
            self.free.extend(pin_some());
            let pinned = helpers.into_iter().filter_map(|helper| helper.join().ok());
            self.free.extend(pinned.flatten());
        });
    }

    /// Gives free slots back to the driver until there are `most` in all.
    pub fn shed(&mut self, most: usize) {
        let is_unmapped = |slot: &mut Slot| slot.extent.unmap_alias().is_ok();
        while self.slots() > most && self.free.pop_if(is_unmapped).is_some() {}
    }
}
