//! Frames, in the card's own memory.

use std::sync::Arc;

use cuda_sys_shim::cuda::*;

use super::extent::{Aliases, Extent, Tier};
use crate::driver::{self, Result, device_attribute};
use crate::statistics::counters;

/// A page of device memory. A job that fits never maps its alias.
pub type Frame = Extent;

pub struct Card {
    tier: Arc<Tier>,
    page_bytes: u64,
    pub free: Vec<Frame>,
}

impl Card {
    pub fn new(device: CUdevice, page_bytes: u64, aliases: Aliases) -> Result<Self> {
        let sharing = CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
        // Any allocation may later be sent to another process.
        let handle_types = match device_attribute(device, sharing) {
            Ok(1) => CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            _ => CU_MEM_HANDLE_TYPE_NONE,
        };
        let kind = (driver::access_for(device).location, handle_types);
        let statistics = [&counters().device_bytes, &counters().peak_device_bytes];
        Ok(Self {
            tier: Tier::new(device, kind, aliases, statistics)?,
            page_bytes,
            free: Vec::new(),
        })
    }

    /// Free or in use.
    pub fn frames(&self) -> usize {
        (self.tier.bytes() / self.page_bytes) as usize
    }

    /// Adds as many of `count` frames as the driver gives.
    pub fn add(&mut self, count: usize) {
        let frames = (0..count).map_while(|_| self.tier.create(self.page_bytes).ok());
        self.free.extend(frames);
    }

    /// Gives free frames back to the driver until there are `most` in all.
    pub fn shed(&mut self, most: usize) {
        while self.frames() > most && (self.free.pop_if(|it| it.unmap_alias().is_ok())).is_some() {}
    }
}
