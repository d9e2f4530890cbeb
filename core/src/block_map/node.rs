//! The tree's nodes, with a slot for each value of one digit of the start address, and their links.
//!
//! A link is a pointer and three small facts, in one word that one exchange replaces.
//!
//! | bits | meaning |
//! |---|---|
//! | 0 to 1 | the kind of target |
//! | 2 to 5 | a node's level, so that a descent need not wait for the node's header |
//! | up to 55 | the pointer; user addresses have at most 56 bits |
//! | 56 to 61 | the reach: no block below has a byte `2 << reach` or more past its own start |

use super::block::Block;
use crate::epoch::Guard;
use crate::sync::atomic::{
    AtomicU32, AtomicU64,
    Ordering::{Acquire, Relaxed, SeqCst},
};
use alloc::{boxed::Box, vec::Vec};
use core::{marker::PhantomData, ptr};

const KIND: u64 = 0b11;
const BLOCK: u64 = 1;
const NODE: u64 = 2;
const GROUP: u64 = 3;
const LEVEL_SHIFT: u32 = 2;
const LEVEL: u64 = 0b1111 << LEVEL_SHIFT;
const REACH_SHIFT: u32 = 56;
const BELOW_REACH: u64 = (1 << REACH_SHIFT) - 1;

/// Two or more blocks with one start, shortest first. Never changed once linked.
pub(super) struct Group<V>(Vec<*const Block<V>>);

/// Invariant: the target, and each block of a group, is allocated for all of `'g`.
pub(super) struct Link<'g, V>(u64, PhantomData<&'g Block<V>>);

impl<V> Clone for Link<'_, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Link<'_, V> {}

impl<'g, V> Link<'g, V> {
    pub(super) const EMPTY: Self = Self(0, PhantomData);
    /// Empty too, but still counted among its node's occupants, so refilling it costs one exchange.
    pub(super) const RESERVED: Self = Self(KIND + 1, PhantomData);

    fn new<T>(target: *const T, tag: u64, reach: u64) -> Self {
        let address = target.expose_provenance() as u64;
        assert!(address <= BELOW_REACH, "the allocator tags its pointers");
        Self(address | tag | reach << REACH_SHIFT, PhantomData)
    }

    /// # Safety
    /// `block` came from `Box::into_raw` and stays allocated while the link is used.
    #[inline]
    pub(super) unsafe fn to_block(block: *const Block<V>) -> Self {
        // SAFETY: the caller keeps the block allocated.
        let range = unsafe { &*block }.range();
        Self::new(block, BLOCK, reach_of(range.start, range.end))
    }

    /// Links blocks that have one start and come shortest first. A group is allocated for several.
    pub(super) fn to_blocks(blocks: &[Self]) -> Self {
        match *blocks {
            [] => Self::RESERVED,
            [only] => only,
            [.., longest] => {
                let group = Group(blocks.iter().map(|link| link.pointer(KIND)).collect());
                Self::new::<Group<V>>(Box::into_raw(Box::new(group)), GROUP, longest.reach())
            }
        }
    }

    pub(super) fn to_node(node: Box<Node<V>>, level: u32, reach: u64) -> Self {
        let tag = NODE | u64::from(level) << LEVEL_SHIFT;
        Self::new(Box::into_raw(node), tag, reach)
    }

    #[inline]
    fn pointer<T>(self, tag: u64) -> *const T {
        ptr::with_exposed_provenance((self.0 & BELOW_REACH & !tag) as usize)
    }

    #[inline]
    pub(super) fn is_empty(self) -> bool {
        self.0 & KIND == 0
    }

    #[inline]
    pub(super) fn is_reserved(self) -> bool {
        self.0 == Self::RESERVED.0
    }

    #[inline]
    pub(super) fn node(self) -> Option<&'g Node<V>> {
        // SAFETY: the tag gives the type, and the target is allocated for `'g`.
        (self.0 & KIND == NODE).then(|| unsafe { &*self.pointer(KIND | LEVEL) })
    }

    /// The target, if it is a block on its own.
    #[inline]
    pub(super) fn block(self) -> Option<&'g Block<V>> {
        // SAFETY: the tag gives the type, and the target is allocated for `'g`.
        (self.0 & KIND == BLOCK).then(|| unsafe { &*self.pointer(KIND) })
    }

    /// The members of a group, shortest first; none for any other target.
    #[inline]
    pub(super) fn group(self) -> impl DoubleEndedIterator<Item = Self> {
        let members: &'g [*const Block<V>] = if self.0 & KIND == GROUP {
            // SAFETY: the tag gives the type, and the target is allocated for `'g`.
            &unsafe { &*self.pointer::<Group<V>>(KIND) }.0
        } else {
            &[]
        };
        // SAFETY: a group's blocks are allocated for `'g` too.
        members
            .iter()
            .map(|&block| unsafe { Self::to_block(block) })
    }

    /// The shortest block here that is `wanted`, whether on its own or in a group.
    #[inline]
    pub(super) fn find_block(
        self,
        mut wanted: impl FnMut(&Block<V>) -> bool,
    ) -> Option<&'g Block<V>> {
        match self.block() {
            Some(block) => wanted(block).then_some(block),
            None => self
                .group()
                .filter_map(Self::block)
                .find(|block| wanted(block)),
        }
    }

    /// The level of the node that this links to.
    #[inline]
    pub(super) fn level(self) -> u32 {
        ((self.0 & LEVEL) >> LEVEL_SHIFT) as u32
    }

    #[inline]
    pub(super) fn reach(self) -> u64 {
        self.0 >> REACH_SHIFT
    }

    pub(super) fn with_reach(self, reach: u64) -> Self {
        Self(self.0 & BELOW_REACH | reach << REACH_SHIFT, PhantomData)
    }

    /// The lowest start that a block below this link can have if it contains `address`.
    #[inline]
    pub(super) fn lowest_start_reaching(self, address: u64) -> u64 {
        address.saturating_sub(u64::MAX >> (63 - self.reach()))
    }

    /// Frees the target alone, not what it links to.
    ///
    /// # Safety
    /// No other thread can reach the target, and no link to it is used again.
    pub(super) unsafe fn free(self) {
        // SAFETY: every target is a leaked box of the type in the tag, and the caller owns it.
        unsafe {
            match self.0 & KIND {
                BLOCK => drop(Box::from_raw(self.pointer::<Block<V>>(KIND).cast_mut())),
                GROUP => drop(Box::from_raw(self.pointer::<Group<V>>(KIND).cast_mut())),
                NODE => drop(Box::from_raw(
                    self.pointer::<Node<V>>(KIND | LEVEL).cast_mut(),
                )),
                _ => {}
            }
        }
    }
}

impl<V: Send + 'static> Link<'_, V> {
    /// Frees the target alone, once no reader can hold it.
    ///
    /// # Safety
    /// The caller's own exchange took the target out of the map.
    #[inline]
    pub(super) unsafe fn retire(self, guard: &Guard) {
        // SAFETY: every target is a leaked box of the type in the tag; only one exchange unlinks
        // it; and `V` may be dropped anywhere at any time.
        unsafe {
            match self.0 & KIND {
                BLOCK => guard.retire(self.pointer::<Block<V>>(KIND)),
                GROUP => guard.retire(self.pointer::<Group<V>>(KIND)),
                NODE => guard.retire(self.pointer::<Node<V>>(KIND | LEVEL)),
                _ => {}
            }
        }
    }
}

/// The reach of one block.
#[inline]
pub(super) fn reach_of(start: u64, end: u64) -> u64 {
    let last_offset = end.saturating_sub(start).saturating_sub(1);
    u64::from((last_offset | 1).ilog2())
}

/// A shared link. Invariant: a reference to a slot lives no longer than a guard that was taken
/// before the slot was reached, or than an exclusive borrow of the map.
pub(super) struct Slot<V>(AtomicU64, PhantomData<Owns<V>>);

/// A slot owns its blocks and, being shared and mutable, is invariant in their type.
type Owns<V> = (Box<Block<V>>, fn(V) -> V);

impl<V> Slot<V> {
    #[cfg(not(loom))]
    pub(super) const fn empty() -> Self {
        Self(AtomicU64::new(0), PhantomData)
    }

    pub(super) fn new(link: Link<'_, V>) -> Self {
        Self(AtomicU64::new(link.0), PhantomData)
    }

    #[inline]
    pub(super) fn load(&self) -> Link<'_, V> {
        // Acquire: pairs with the Release in `replace`, so the target is initialised.
        Link(self.0.load(Acquire), PhantomData)
    }

    #[inline]
    pub(super) fn is_filled(&self) -> bool {
        // Unmodelled: loom weakens SeqCst accesses. Of two threads that empty a node's last two
        // slots, one sees both empty; otherwise the node would stay until its next use.
        self.0.load(SeqCst) & KIND != 0
    }

    #[inline]
    #[must_use]
    pub(super) fn replace(&self, old: Link<'_, V>, new: Link<'_, V>) -> bool {
        // SeqCst: releases the new target to `load`. Relaxed on failure: the caller loads again.
        // Unmodelled: that it is also ordered before `is_filled`, which says why.
        self.0
            .compare_exchange(old.0, new.0, SeqCst, Relaxed)
            .is_ok()
    }
}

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
    pub(super) fn fork<'g>(branches: [(u64, Link<'g, V>); 2], guard: &Guard) -> Link<'g, V> {
        let [(start, link), (other_start, other_link)] = branches;
        let level = (start ^ other_start).ilog2() / DIGIT_BITS;
        let (index, other_index) = (digit(start, level), digit(other_start, level));
        let node = guard.boxed(Self {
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
