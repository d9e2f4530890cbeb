//! The physical memory of one device, with a file for each tier.

mod card;
mod extent;
mod host;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use cuda_sys_shim::cuda::CUdevice;
use ulms_core::arena::Arena;

use self::card::Card;
pub use self::card::Frame;
use self::extent::Aliases;
use self::host::Host;
pub use self::host::Slot;
use crate::driver::Result;
use crate::runtime::lock;

pub struct Tiers {
    pub card: Card,
    pub host: Host,
    aliases: Aliases,
    page_bytes: u64,
}

impl Tiers {
    pub fn new(device: CUdevice, page_bytes: u64, aliases: Range<u64>) -> Result<Self> {
        let aliases = Arc::new(Mutex::new(Arena::new(aliases, page_bytes)));
        Ok(Self {
            card: Card::new(device, page_bytes, aliases.clone())?,
            host: Host::new(device, page_bytes, aliases.clone())?,
            aliases,
            page_bytes,
        })
    }

    /// Addresses for `count` pages of our own, or none.
    pub fn reserve_aliases(&self, count: usize) -> Vec<u64> {
        let mut arena = lock(&self.aliases);
        let aliases = arena.reserve(count as u64 * self.page_bytes, self.page_bytes);
        arena.pages_of(&aliases.unwrap_or_default()).collect()
    }
}
