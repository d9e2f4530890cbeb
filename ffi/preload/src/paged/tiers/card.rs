//! Frames, in the card's own memory.

use std::sync::Arc;

use cuda_sys_shim::cuda::*;
use ulms_core::paging::Tier;
use ulms_platform::Kind;
use ulms_settings::Claim;

use super::source::{Aliases, Owned, Source};
use crate::statistics::counters;

pub fn source(
    device: CUdevice,
    kind: Kind,
    aliases: Aliases,
    claim: &'static Claim,
) -> Arc<Source> {
    Arc::new(Source {
        device,
        tier: Tier::Card,
        kind,
        aliases,
        statistics: [&counters().device_bytes, &counters().peak_device_bytes],
        claimed: &claim.held,
    })
}

/// As many of `count` frames as the driver gives. A job that fits never maps their aliases.
pub fn create(source: &Arc<Source>, count: usize, page_bytes: u64) -> Vec<Owned> {
    Vec::from_iter((0..count).map_while(|_| source.create(page_bytes, u64::MAX).ok()))
}
