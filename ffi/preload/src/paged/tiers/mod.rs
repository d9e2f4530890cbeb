//! The physical memory behind one device's extents, with a file for each tier.

mod card;
mod host;
mod source;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashMap;
use ulms_core::arena::Arena;
use ulms_core::paging::{Extent, Tier};
use ulms_platform::{Kind, Kinds};
use ulms_settings::Claim;

pub use self::host::{host_limit, host_room};
use self::source::{Owned, Source};
use super::memory::Memory;
use super::patience;
use crate::driver::{Context, Result};
use crate::runtime::lock;

pub struct Tiers {
    card: Arc<Source>,
    host: Vec<Arc<Source>>,
    page_bytes: u64,
    owned: Mutex<FxHashMap<Extent, Owned>>,
}

impl Tiers {
    pub fn new(
        device: CUdevice,
        kinds: &Kinds,
        page_bytes: u64,
        aliases: Range<u64>,
        claim: &'static Claim,
    ) -> Self {
        let aliases = Arc::new(Mutex::new(Arena::new(aliases, page_bytes)));
        let host = |&kind| host::source(device, kind, aliases.clone(), claim);
        Self {
            card: card::source(device, kinds.card, aliases.clone(), claim),
            host: kinds.host.iter().map(host).collect(),
            page_bytes,
            owned: Mutex::default(),
        }
    }

    pub fn kind_of_frames(&self) -> Kind {
        self.card.kind
    }

    /// Extents of one page each, as many as can be had within `bytes`.
    pub fn create(&self, tier: Tier, bytes: u64, context: Context) -> Vec<Extent> {
        let count = (bytes / self.page_bytes) as usize;
        let created = match tier {
            _ if count == 0 => return Vec::new(),
            Tier::Card => card::create(&self.card, count, self.page_bytes),
            Tier::Host => host::create(&self.host, count, self.page_bytes, context),
        };
        let extents = Vec::from_iter(created.iter().map(|it| it.extent));
        lock(&self.owned).extend(created.into_iter().map(|it| (it.extent, it)));
        extents
    }

    /// After a failure the extent is still there.
    pub fn release(&self, extent: Extent) -> Result {
        self.with(extent, Owned::unmap_alias)?;
        let owned = lock(&self.owned).remove(&extent);
        drop(owned);
        Ok(())
    }

    pub fn memory(&self, extent: Extent) -> Result<Memory> {
        self.with(extent, |owned| Ok(owned.memory))
    }

    /// The address at which the GPU can use an extent, whatever page it holds.
    pub fn alias(&self, extent: Extent) -> Result<u64> {
        self.with(extent, Owned::map_alias).map(|()| extent.start)
    }

    /// Best done while the link is idle, since each mapping waits for it. A move makes up for a failure.
    pub fn map_aliases(&self) {
        let _ = lock(&self.owned)
            .values_mut()
            .try_for_each(Owned::map_alias);
    }

    pub fn comes_free(&self) -> bool {
        patience::comes_free(&self.owned)
    }

    fn with<T>(&self, extent: Extent, body: impl FnOnce(&mut Owned) -> Result<T>) -> Result<T> {
        body((lock(&self.owned).get_mut(&extent)).ok_or(CUDA_ERROR_INVALID_VALUE)?)
    }
}
