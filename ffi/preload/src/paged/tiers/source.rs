//! What all tiers share: memory that is owned, counted in bytes, and has an address of its own.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cuda_sys_shim::cuda::*;
use ulms_core::arena::Arena;
use ulms_core::paging::{Extent, Tier};
use ulms_platform::Kind;

use crate::driver::{self, Result};
use crate::paged::addresses::widen;
use crate::paged::memory::{self, Memory};
use crate::runtime::lock;

/// Addresses for our own use, apart from the program's so that those pack tightly.
pub type Aliases = Arc<Mutex<Arena>>;

/// Where one device gets one kind of memory for a tier.
pub struct Source {
    pub device: CUdevice,
    pub tier: Tier,
    pub kind: Kind,
    pub aliases: Aliases,
    /// The whole process's bytes of this tier, and their peak. Relaxed, since they publish nothing.
    pub statistics: [&'static AtomicU64; 2],
    /// This device's bytes of it, for other jobs to see. Relaxed, as all of a claim is.
    pub claimed: &'static AtomicU64,
}

/// The memory of an extent. It goes back to the driver when this is dropped.
pub struct Owned {
    source: Arc<Source>,
    pub extent: Extent,
    pub memory: Memory,
    is_alias_mapped: bool,
}

impl Source {
    /// Fails rather than take the whole process past `limit`.
    pub fn create(self: &Arc<Self>, bytes: u64, limit: u64) -> Result<Owned> {
        let [total, peak] = self.statistics;
        let grow = |total: u64| Some(total + bytes).filter(|&total| total <= limit);
        let before = total.fetch_update(Relaxed, Relaxed, grow);
        let before = before.map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?;
        // First, so that no other job takes the card for smaller than it is.
        self.claimed.fetch_add(bytes, Relaxed);
        let aliases = widen(&mut lock(&self.aliases), self.device, bytes).reserve(bytes, bytes);
        let create = |aliases: std::ops::Range<u64>| {
            let (tier, start) = (self.tier, aliases.start);
            let memory = Memory::create(bytes, &self.kind.properties())
                .inspect_err(|_| lock(&self.aliases).release(aliases))?;
            peak.fetch_max(before + bytes, Relaxed);
            Ok(Owned {
                source: self.clone(),
                extent: Extent { tier, start, bytes },
                memory,
                is_alias_mapped: false,
            })
        };
        (aliases.ok_or(CUDA_ERROR_OUT_OF_MEMORY).and_then(create))
            .inspect_err(|_| self.count_down(bytes))
    }

    fn count_down(&self, bytes: u64) {
        self.statistics[0].fetch_sub(bytes, Relaxed);
        self.claimed.fetch_sub(bytes, Relaxed);
    }
}

impl Owned {
    /// Makes the extent's own address usable, if it is not yet.
    pub fn map_alias(&mut self) -> Result {
        if !self.is_alias_mapped {
            let access = [driver::access_for(self.source.device)];
            (self.memory).map_for(self.extent.start, self.extent.bytes, &access)?;
            self.is_alias_mapped = true;
        }
        Ok(())
    }

    /// Until this succeeds, the driver would keep the memory even if it were dropped.
    pub fn unmap_alias(&mut self) -> Result {
        if self.is_alias_mapped {
            memory::unmap(self.extent.start, self.extent.bytes)?;
            self.is_alias_mapped = false;
        }
        Ok(())
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let Extent { start, bytes, .. } = self.extent;
        if self.unmap_alias().is_ok() {
            lock(&self.source.aliases).release(start..start + bytes);
        }
        self.memory.release();
        self.source.count_down(bytes);
    }
}
