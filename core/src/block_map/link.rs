//! What a slot holds: a pointer and three small facts, in one word that one exchange replaces.
//!
//! | bits | meaning |
//! |---|---|
//! | 0 to 1 | the kind of target |
//! | 2 to 5 | a node's level, so that a descent need not wait for the node's header |
//! | up to 55 | the pointer; user addresses have at most 56 bits |
//! | 56 to 61 | the reach: no block below has a byte `2 << reach` or more past its own start |

use super::{Block, node::Node, recycler::recycle};
use crate::sync::atomic::{
    AtomicU64,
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
    pub(super) unsafe fn retire(self, guard: &crate::epoch::Guard) {
        // SAFETY: every target is a leaked box of the type in the tag; only one exchange unlinks
        // it; and `V` may be dropped anywhere at any time.
        unsafe {
            match self.0 & KIND {
                BLOCK => guard.retire(self.pointer::<Block<V>>(KIND), recycle),
                GROUP => guard.retire(self.pointer::<Group<V>>(KIND), drop),
                NODE => guard.retire(self.pointer::<Node<V>>(KIND | LEVEL), drop),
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

/// A shared link. Invariant: a reference to a slot lives no longer than a guard that was pinned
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
