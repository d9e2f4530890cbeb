//! An interior node: a slot for each value of one digit of the start address.

use super::link::{Link, Slot};
use crate::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use alloc::boxed::Box;

/// Loom tracks every atomic, so its nodes are small; it then uses addresses below 2^32 only.
const DIGIT_BITS: u32 = if cfg!(loom) { 2 } else { 6 };
const FANOUT: usize = 1 << DIGIT_BITS;

/// 64 slots of 8 bytes and a header make 576 bytes. The alignment frees a link's low six bits.
#[repr(C, align(64))]
pub(super) struct Node<V> {
    /// The lowest start that belongs here: the digits above this node's own, then zeros.
    base: u64,
    /// A bit for each slot that has ever been filled, set before the slot is. Never cleared, as
    /// clearing would race with the next filling.
    used: AtomicU64,
    /// Slots that are filled, reserved or about to be filled. Zero means dead, for good: every slot stays empty,
    /// and any thread may unlink the node.
    occupants: AtomicU32,
    slots: [Slot<V>; FANOUT],
}

/// The digit of `address` that a node at `level` looks at.
#[inline]
pub(super) fn digit(address: u64, level: u32) -> usize {
    address.wrapping_shr(level * DIGIT_BITS) as usize % FANOUT
}

/// The bits in which the starts below one node at `level` may differ.
#[inline]
fn span(level: u32) -> u64 {
    (FANOUT as u64)
        .wrapping_shl(level * DIGIT_BITS)
        .wrapping_sub(1)
}

impl<V> Node<V> {
    /// Makes the node at which the paths to two starts part, holding a link for each.
    pub(super) fn fork<'g>(branches: [(u64, Link<'g, V>); 2]) -> Link<'g, V> {
        let [(start, link), (other_start, other_link)] = branches;
        let level = (start ^ other_start).ilog2() / DIGIT_BITS;
        let (index, other_index) = (digit(start, level), digit(other_start, level));
        let node = Box::new(Self {
            base: start & !span(level),
            used: AtomicU64::new(1 << index | 1 << other_index),
            occupants: AtomicU32::new(2),
            slots: core::array::from_fn(|slot| match slot {
                _ if slot == index => Slot::new(link),
                _ if slot == other_index => Slot::new(other_link),
                _ => Slot::new(Link::EMPTY),
            }),
        });
        Link::to_node(node, level, link.reach().max(other_link.reach()))
    }

    #[inline]
    pub(super) fn base(&self) -> u64 {
        self.base
    }

    #[inline]
    pub(super) fn covers(&self, start: u64, level: u32) -> bool {
        start ^ self.base <= span(level)
    }

    #[inline]
    pub(super) fn slot(&self, index: usize) -> &Slot<V> {
        &self.slots[index % FANOUT]
    }

    /// The highest start that belongs in slot `index`.
    #[inline]
    pub(super) fn last_start(&self, index: u32, level: u32) -> u64 {
        let next = u64::from(index + 1).wrapping_shl(level * DIGIT_BITS);
        self.base | next.wrapping_sub(1)
    }

    /// A bit for each slot that may hold a start from `lowest` to `highest`.
    #[inline]
    pub(super) fn candidates(&self, lowest: u64, highest: u64, level: u32) -> u64 {
        let lowest = lowest.max(self.base);
        let highest = highest.min(self.base | span(level));
        if lowest > highest {
            return 0;
        }
        self.used_up_to(digit(highest, level)) & (u64::MAX << digit(lowest, level))
    }

    /// A bit for each slot up to `index` that may be filled.
    #[inline]
    pub(super) fn used_up_to(&self, index: usize) -> u64 {
        self.used() & (u64::MAX >> (63 - index))
    }

    #[inline]
    pub(super) fn used(&self) -> u64 {
        // Relaxed: an insertion that happened before this call set its bit, and slots are
        // acquired one by one.
        self.used.load(Relaxed)
    }

    /// Keeps the node alive for a link about to go into slot `index`. False if it is dead.
    #[inline]
    #[must_use]
    pub(super) fn enter(&self, index: usize) -> bool {
        // Relaxed, both: the exchange that then fills the slot releases the bit, and the
        // count only decides, in its own modification order, when the node dies.
        if self.used() & 1 << index == 0 {
            self.used.fetch_or(1 << index, Relaxed);
        }
        self.occupants
            .fetch_update(Relaxed, Relaxed, |count| (count != 0).then(|| count + 1))
            .is_ok()
    }

    #[inline]
    pub(super) fn has_filled_slot(&self) -> bool {
        let mut used = self.used();
        while used != 0 && !self.slot(used.trailing_zeros() as usize).is_filled() {
            used &= used - 1;
        }
        used != 0
    }

    /// Gives up the reserved slots. True if the node died of it.
    #[cold]
    #[must_use]
    pub(super) fn cancel_reservations(&self) -> bool {
        self.slots.iter().any(|slot| {
            slot.load().is_reserved() && slot.replace(Link::RESERVED, Link::EMPTY) && self.leave()
        })
    }

    /// Undoes one `enter`. True if the node died of it.
    #[inline]
    #[must_use]
    pub(super) fn leave(&self) -> bool {
        // Relaxed: a dead node has nothing to publish, and the collector orders its freeing.
        self.occupants.fetch_sub(1, Relaxed) == 1
    }

    pub(super) fn is_dead(&self) -> bool {
        // Relaxed: see `leave`.
        self.occupants.load(Relaxed) == 0
    }

    pub(super) fn children(&self) -> impl Iterator<Item = Link<'_, V>> {
        self.slots.iter().map(Slot::load)
    }
}
