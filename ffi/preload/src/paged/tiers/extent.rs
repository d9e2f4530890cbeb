//! What all tiers share: memory that is owned, counted in bytes, and has an address of its own.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cuda_sys_shim::cuda::*;
use ulms_core::arena::{Arena, GRANULE};

use crate::driver::{self, Result, output};
use crate::paged::memory::{self, Memory};
use crate::runtime::lock;
use crate::statistics::count_up;

/// Addresses for our own use, apart from the program's so that those pack tightly.
pub type Aliases = Arc<Mutex<Arena>>;

/// One kind of memory for one device. Its counts are Relaxed, since they publish nothing.
pub struct Tier {
    device: CUdevice,
    location: CUmemLocation,
    handle_types: CUmemAllocationHandleType,
    aliases: Aliases,
    bytes: AtomicU64,
    /// The whole process's bytes of this kind, and their peak.
    statistics: [&'static AtomicU64; 2],
}

/// A piece of a tier. It goes back to the driver when it is dropped.
pub struct Extent {
    tier: Arc<Tier>,
    memory: Memory,
    bytes: u64,
    alias: u64,
    is_alias_mapped: bool,
}

impl Tier {
    /// Fails if the driver cannot make such memory in units that divide our pages.
    pub fn new(
        device: CUdevice,
        (location, handle_types): (CUmemLocation, CUmemAllocationHandleType),
        aliases: Aliases,
        statistics: [&'static AtomicU64; 2],
    ) -> Result<Arc<Self>> {
        let tier = Self {
            device,
            location,
            handle_types,
            aliases,
            bytes: AtomicU64::new(0),
            statistics,
        };
        let properties = tier.properties();
        // SAFETY: the properties are a reference, and `output` supplies the other pointer.
        let unit = output(|unit| unsafe {
            cuMemGetAllocationGranularity(unit, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM)
        })?;
        (GRANULE.is_multiple_of(unit as u64))
            .then(|| Arc::new(tier))
            .ok_or(CUDA_ERROR_NOT_SUPPORTED)
    }

    /// The size of all its extents.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn create(self: &Arc<Self>, bytes: u64) -> Result<Extent> {
        let aliases = lock(&self.aliases).reserve(bytes, bytes);
        let aliases = aliases.ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        let alias = aliases.start;
        let memory = Memory::create(bytes, &self.properties())
            .inspect_err(|_| lock(&self.aliases).release(aliases))?;
        self.bytes.fetch_add(bytes, Relaxed);
        count_up(self.statistics[0], self.statistics[1], bytes);
        Ok(Extent {
            tier: self.clone(),
            memory,
            bytes,
            alias,
            is_alias_mapped: false,
        })
    }

    fn properties(&self) -> CUmemAllocationProp {
        CUmemAllocationProp {
            type_: CU_MEM_ALLOCATION_TYPE_PINNED,
            location: self.location,
            requestedHandleTypes: self.handle_types,
            ..Default::default()
        }
    }
}

impl Extent {
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// The address for copies, which the program does not know. See [`Extent::map_alias`].
    pub fn alias(&self) -> u64 {
        self.alias
    }

    /// Makes the alias usable, if it is not yet.
    pub fn map_alias(&mut self) -> Result<u64> {
        if !self.is_alias_mapped {
            let access = [driver::access_for(self.tier.device)];
            self.memory.map_for(self.alias, self.bytes, &access)?;
            self.is_alias_mapped = true;
        }
        Ok(self.alias)
    }

    /// Until this succeeds, the driver would keep the memory even if it were dropped.
    pub fn unmap_alias(&mut self) -> Result {
        if self.is_alias_mapped {
            memory::unmap(self.alias, self.bytes)?;
            self.is_alias_mapped = false;
        }
        Ok(())
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        if self.unmap_alias().is_ok() {
            lock(&self.tier.aliases).release(self.alias..self.alias + self.bytes);
        }
        self.memory.release();
        self.tier.bytes.fetch_sub(self.bytes, Relaxed);
        self.tier.statistics[0].fetch_sub(self.bytes, Relaxed);
    }
}
