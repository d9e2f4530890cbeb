//! The tracked objects, by exact address. Not by range: programs track a struct and also a field.
//!
//! Programs track and untrack in every frame, and the usual request never comes here. So this is a
//! hash table in many locked parts, whose changes cost a fraction of the block map's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use rustc_hash::FxBuildHasher;

use super::{Object, hint, spread};
use crate::{Apart, lock};

const PART_BITS: u32 = 6;

pub(super) enum Entry {
    /// No kernel has been given it, so it is on the host. Its part's lock guards its hint.
    HostOnly {
        size: usize,
    },
    Shared(Arc<Object>),
}

type Part = HashMap<usize, Entry, FxBuildHasher>;

/// No part is locked during a transfer or a kernel.
static PARTS: [Apart<Mutex<Part>>; 1 << PART_BITS] =
    [const { Apart(Mutex::new(Part::with_hasher(FxBuildHasher))) }; 1 << PART_BITS];

#[inline]
fn part(address: usize) -> MutexGuard<'static, Part> {
    lock(&PARTS[spread(address, PART_BITS)].0)
}

/// Does nothing if the address is taken.
pub(super) fn insert(address: usize, size: usize) {
    let entry = Entry::HostOnly { size };
    part(address).entry(address).or_insert(entry);
}

/// Renews the hint of an object that is only on the host.
pub(super) fn request(address: usize) -> Option<Entry> {
    Some(match part(address).get(&address)? {
        &Entry::HostOnly { size } => {
            hint(address).vouch_for(address);
            Entry::HostOnly { size }
        }
        Entry::Shared(object) => Entry::Shared(Arc::clone(object)),
    })
}

/// Gives the object a lock of its own, if it has none yet, so that it can move.
pub(super) fn share(address: usize) -> Option<Arc<Object>> {
    let mut part = part(address);
    let entry = part.get_mut(&address)?;
    let object = match entry {
        Entry::HostOnly { size } => Arc::new(Object::on_host(address, *size, hint(address))),
        Entry::Shared(object) => return Some(Arc::clone(object)),
    };
    *entry = Entry::Shared(Arc::clone(&object));
    Some(object)
}

/// Withdraws the hint of an object that is only on the host.
pub(super) fn remove(address: usize) -> Option<Entry> {
    let mut part = part(address);
    let entry = part.remove(&address)?;
    if let Entry::HostOnly { .. } = entry {
        hint(address).withdraw();
    }
    Some(entry)
}
