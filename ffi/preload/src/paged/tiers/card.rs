//! Frames, in the card's own memory.

use std::sync::Arc;

use cuda_sys_shim::cuda::*;
use ulms_core::paging::Tier;
use ulms_settings::Claim;

use super::source::{Aliases, Owned, Source};
use crate::driver::{self, Result, device_attribute};
use crate::statistics::counters;

pub fn source(device: CUdevice, aliases: Aliases, claim: &'static Claim) -> Result<Arc<Source>> {
    let sharing = CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
    let source = Source {
        device,
        tier: Tier::Card,
        location: driver::access_for(device).location,
        // Any allocation may later be sent to another process.
        handle_types: match device_attribute(device, sharing) {
            Ok(1) => CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            _ => CU_MEM_HANDLE_TYPE_NONE,
        },
        aliases,
        statistics: [&counters().device_bytes, &counters().peak_device_bytes],
        claimed: &claim.held,
    };
    source.check()
}

/// As many of `count` frames as the driver gives. A job that fits never maps their aliases.
pub fn create(source: &Arc<Source>, count: usize, page_bytes: u64) -> Vec<Owned> {
    Vec::from_iter((0..count).map_while(|_| source.create(page_bytes, u64::MAX).ok()))
}
