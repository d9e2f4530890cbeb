//! The extents that the engine has been given: how many, which are free, and what its slots hold.

use alloc::vec::Vec;

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use super::messages::Fingerprint;
use super::shelf::Shelf;
use crate::packing::SpareSlots;
use crate::paging::{Extent, Sectors, Tier};

/// What a slot holds. It stays true while the slot is free.
#[derive(Clone, Copy, Default)]
pub(super) struct Contents {
    pub packed_bytes: Option<u64>,
    /// Known if the packing kernel has seen the page, whether or not it shrank.
    pub identity: Option<(Sectors, Fingerprint)>,
}

#[derive(Default)]
pub(super) struct Stock {
    /// By tier, free or in use.
    bytes: [u64; 2],
    pub frames: Vec<Extent>,
    pub slots: SpareSlots<Extent>,
    pub shelf: Shelf,
    /// By the start of each slot.
    contents: HashMap<u64, Contents, FxBuildHasher>,
}

impl Stock {
    pub fn bytes(&self, tier: Tier) -> u64 {
        self.bytes[tier as usize]
    }

    pub fn add(&mut self, extent: Extent) {
        self.bytes[extent.tier as usize] += extent.bytes;
        self.free(extent);
    }

    /// Takes back an extent whose contents are of no use.
    pub fn free(&mut self, extent: Extent) {
        match extent.tier {
            Tier::Card => self.frames.push(extent),
            Tier::Host => self.slots.extend([extent]),
        }
    }

    /// Gives up the least valuable free extent, if the tier has more than `most_bytes`.
    pub fn shed(&mut self, tier: Tier, most_bytes: u64) -> Option<Extent> {
        let extent = match tier {
            _ if self.bytes(tier) <= most_bytes => None,
            Tier::Card => self.frames.pop(),
            Tier::Host => self.slots.pop(),
        }?;
        self.bytes[tier as usize] -= extent.bytes;
        self.contents.remove(&extent.start);
        Some(extent)
    }

    pub fn contents(&self, slot: Extent) -> Contents {
        self.contents.get(&slot.start).copied().unwrap_or_default()
    }

    /// What would be read for a page that has this slot, which may be on the shelf instead.
    pub fn contents_for(&self, page: u64, slot: Extent) -> Contents {
        let on_shelf = self.shelf.get(page).map(|it| Contents {
            packed_bytes: Some(it.packed_bytes()),
            identity: Some(it.identity),
        });
        on_shelf.unwrap_or_else(|| self.contents(slot))
    }

    pub fn set_contents(&mut self, slot: Extent, contents: Contents) {
        self.contents.insert(slot.start, contents);
    }
}
