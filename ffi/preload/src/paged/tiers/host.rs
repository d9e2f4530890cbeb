//! Slots, in pinned host memory.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use cuda_sys_shim::cuda::*;
use ulms_core::paging::Tier;

use super::source::{Aliases, Owned, Source};
use crate::driver::{Context, RelaxedCapture, Result, device_attribute};
use crate::runtime::settings;
use crate::statistics::counters;

/// Pinning is mostly the kernel zeroing pages, which goes faster on several threads.
const PINNING_THREADS: usize = 8;
/// Less than this is not worth a thread.
const LEAST_BYTES_FOR_A_THREAD: u64 = 8 << 20;

/// Read when paging is first near, so that it reflects what the program has taken for itself.
pub static HOST_LIMIT: LazyLock<u64> = LazyLock::new(|| settings().host_limit());

/// How much more all devices together may pin.
pub fn host_room() -> u64 {
    HOST_LIMIT.saturating_sub(counters().host_bytes.load(Relaxed))
}

pub fn source(device: CUdevice, aliases: Aliases) -> Result<Arc<Source>> {
    let source = Source {
        device,
        tier: Tier::Host,
        location: CUmemLocation {
            type_: CU_MEM_LOCATION_TYPE_HOST_NUMA,
            // A machine without NUMA answers -1, and wants node 0.
            id: device_attribute(device, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)?.max(0),
        },
        handle_types: CU_MEM_HANDLE_TYPE_NONE,
        aliases,
        statistics: [&counters().host_bytes, &counters().peak_host_bytes],
    };
    source.check()
}

/// As many of `count` slots as the driver and the limit give, with their aliases mapped.
pub fn create(source: &Arc<Source>, count: usize, page_bytes: u64, context: Context) -> Vec<Owned> {
    let begun = AtomicUsize::new(0);
    let pin_one = |_| {
        let mut slot = source.create(page_bytes, *HOST_LIMIT).ok()?;
        slot.map_alias().ok().map(|()| slot)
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
        let mut slots = pin_some();
        slots.extend(
            helpers
                .into_iter()
                .filter_map(|it| it.join().ok())
                .flatten(),
        );
        slots
    })
}
