//! Changes to the tree. Each is one exchange on one slot, and a failed exchange means that
//! another thread's succeeded.

use super::{
    Block, BlockMap, Insertion,
    link::{Link, Slot, reach_of},
    node::{Node, digit},
    recycler::boxed,
};
use crate::epoch::Guard;
use alloc::{boxed::Box, vec::Vec};
use core::ops::Range;

/// A slot, the node it is in (none for the root), and what it was seen to hold.
pub(super) struct Place<'g, V> {
    parent: Option<&'g Node<V>>,
    slot: &'g Slot<V>,
    pub(super) link: Link<'g, V>,
}

impl<'g, V> Place<'g, V> {
    #[inline]
    fn read(parent: Option<&'g Node<V>>, slot: &'g Slot<V>) -> Self {
        let link = slot.load();
        Self { parent, slot, link }
    }

    /// One step towards `start`, into the node that this place links to.
    #[inline]
    fn below(&self, node: &'g Node<V>, start: u64) -> Self {
        Self::read(Some(node), node.slot(digit(start, self.link.level())))
    }

    #[inline]
    fn covering_node(&self, start: u64) -> Option<&'g Node<V>> {
        self.link
            .node()
            .filter(|node| node.covers(start, self.link.level()))
    }
}

impl<V: Send + Sync + 'static> BlockMap<V> {
    /// The only place where blocks that begin at `start` can be. The digits that the tree skips go
    /// unchecked, so the place may hold another start.
    #[inline]
    pub(super) fn locate<'g>(&'g self, start: u64, guard: &'g Guard) -> Place<'g, V> {
        let mut place = Place::read(None, self.root(guard));
        while let Some(node) = place.link.node() {
            place = place.below(node, start);
        }
        place
    }

    /// Adds a block, unless `suffices` accepts one with the same start. It must accept a block of
    /// the same bounds that is still present.
    #[inline]
    pub(super) fn link<'g>(
        &'g self,
        range: &Range<u64>,
        value: V,
        suffices: impl Fn(&Block<V>) -> bool,
        guard: &'g Guard,
    ) -> Insertion<'g, V> {
        let start = range.start;
        let mut value = Some(value);
        let mut new = Link::EMPTY;
        loop {
            let (place, index) = self.make_way(start, reach_of(start, range.end), guard);
            let existing = place
                .link
                .find_block(|block| block.start() == start && suffices(block));
            if let Some(existing) = existing {
                // SAFETY: `new` is empty or was never published.
                unsafe { new.free() };
                return Insertion::Existing(existing);
            }
            if let Some(value) = value.take() {
                // SAFETY: the block is freed above, or by the collector after `guard` has gone.
                new = unsafe { Link::to_block(Box::into_raw(boxed(Block::new(range, value)))) };
            }
            let resident = match place.link.node() {
                Some(node) => Some(node.base()),
                None => place.link.find_block(|_| true).map(Block::start),
            };
            let linked = match resident {
                None => self.fill(&place, index, new, guard),
                Some(resident) if resident == start => self.regroup(&place, new, guard),
                Some(resident) => {
                    let fork = Node::fork([(start, new), (resident, place.link)]);
                    publish(&place, fork)
                }
            };
            if linked && let Some(block) = new.block() {
                return Insertion::New(block);
            }
        }
    }

    /// Descends to where `start` belongs, raising each link on the way to `reach`, and returns the
    /// place with its index. The reach is part of the link, so a fork cannot copy a stale one.
    #[inline]
    fn make_way<'g>(&'g self, start: u64, reach: u64, guard: &'g Guard) -> (Place<'g, V>, usize) {
        let mut place = Place::read(None, self.root(guard));
        let mut index = 0;
        while let Some(node) = place.covering_node(start) {
            let link = place.link;
            if link.reach() >= reach || place.slot.replace(link, link.with_reach(reach)) {
                index = digit(start, link.level());
                place = place.below(node, start);
            } else {
                place = Place::read(place.parent, place.slot);
            }
        }
        (place, index)
    }

    #[inline]
    fn fill(&self, place: &Place<'_, V>, index: usize, new: Link<'_, V>, guard: &Guard) -> bool {
        let Some(parent) = place.parent.filter(|_| !place.link.is_reserved()) else {
            return place.slot.replace(place.link, new);
        };
        let is_alive = parent.enter(index);
        let filled = is_alive && place.slot.replace(place.link, new);
        // The thread that emptied a dead node may be stalled, so finish its work.
        if !is_alive || (!filled && parent.leave()) {
            self.prune(parent, guard);
        }
        filled
    }

    /// Takes out of the tree whatever removed blocks begin at `start`, last seen at `place`.
    #[inline]
    pub(super) fn unlink<'g>(&'g self, start: u64, mut place: Place<'g, V>, guard: &'g Guard) {
        let is_stale = |block: &Block<V>| block.start() == start && !block.is_present();
        while place.link.find_block(is_stale).is_some()
            && !self.regroup(&place, Link::RESERVED, guard)
        {
            place = self.locate(start, guard);
        }
    }

    /// Replaces the blocks at `place` with those of them that are present, plus `new` if any.
    #[inline]
    fn regroup<'g>(&self, place: &Place<'g, V>, new: Link<'g, V>, guard: &Guard) -> bool {
        if place.link.block().is_none_or(Block::is_present) {
            return self.regroup_several(place, new, guard);
        }
        if !place.slot.replace(place.link, new) {
            return false;
        }
        // SAFETY: the exchange above unlinked the block.
        unsafe { place.link.retire(guard) };
        if new.is_empty() {
            self.vacate(place, guard);
        }
        true
    }

    #[cold]
    fn regroup_several<'g>(&self, place: &Place<'g, V>, new: Link<'g, V>, guard: &Guard) -> bool {
        let single = place.link.block().map(|_| place.link);
        let (mut kept, removed): (Vec<_>, Vec<_>) = (place.link.group().chain(single))
            .partition(|member| member.block().is_some_and(Block::is_present));
        if let Some(block) = new.block() {
            let is_shorter = |member: &Link<V>| member.block().map(Block::end) < Some(block.end());
            kept.insert(kept.partition_point(is_shorter), new);
        }
        let replacement = Link::to_blocks(&kept);
        let replaced = match kept.len() {
            0 | 1 => place.slot.replace(place.link, replacement),
            _ => publish(place, replacement),
        };
        if !replaced {
            return false;
        }
        let old_group = single.is_none().then_some(place.link);
        for unlinked in removed.into_iter().chain(old_group) {
            // SAFETY: the exchange above unlinked the old group and the blocks that were not kept.
            unsafe { unlinked.retire(guard) };
        }
        if kept.is_empty() {
            self.vacate(place, guard);
        }
        true
    }

    /// After a slot was emptied: frees its node if that was the last.
    #[inline]
    fn vacate(&self, place: &Place<'_, V>, guard: &Guard) {
        if let Some(parent) = place.parent
            && !parent.has_filled_slot()
            && parent.cancel_reservations()
        {
            self.prune(parent, guard);
        }
    }

    /// Unlinks a dead node, and the ancestors that die of that. A fork may have given the node a
    /// new parent, so the search starts at the root.
    #[cold]
    fn prune(&self, dead: &Node<V>, guard: &Guard) {
        let mut place = Place::read(None, self.root(guard));
        while let Some(node) = place.covering_node(dead.base()) {
            if !node.is_dead() {
                place = place.below(node, dead.base());
            } else if place.slot.replace(place.link, Link::RESERVED) {
                // SAFETY: the exchange above unlinked the node.
                unsafe { place.link.retire(guard) };
                return self.vacate(&place, guard);
            } else {
                place = Place::read(place.parent, place.slot);
            }
        }
    }
}

/// Puts a node or group that was just made into `place`, or frees it if the place has changed.
fn publish<V>(place: &Place<'_, V>, made: Link<'_, V>) -> bool {
    let published = place.slot.replace(place.link, made);
    if !published {
        // SAFETY: no other thread has seen it.
        unsafe { made.free() };
    }
    published
}
