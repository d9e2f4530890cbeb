//! Changes to the tree. Each is one exchange on one slot, and a failed exchange means that
//! another thread's succeeded.

use super::{
    block::Block,
    node::{Link, Node, Slot, digit, reach_of},
};
use crate::epoch::Guard;
use alloc::{boxed::Box, vec::Vec};
use core::ops::Range;

/// What an insertion did.
#[derive(Debug)]
pub enum Insertion<'g, V> {
    /// It added this block, with one reference.
    New(&'g Block<V>),
    /// It found this block, and dropped the value it was given.
    Existing(&'g Block<V>),
}

impl<'g, V> Insertion<'g, V> {
    /// The block, new or not.
    pub fn block(&self) -> &'g Block<V> {
        let (Self::New(block) | Self::Existing(block)) = self;
        block
    }

    /// Whether the call added the block.
    pub fn is_new(&self) -> bool {
        matches!(self, Self::New(_))
    }
}

/// A map's root, and the guard that keeps what is reached from it allocated.
pub(super) struct Tree<'g, V> {
    pub(super) root: &'g Slot<V>,
    pub(super) guard: &'g Guard,
}

/// A slot, the node it is in (none for the root), and what it was seen to hold.
pub(super) struct Position<'g, V> {
    parent: Option<&'g Node<V>>,
    slot: &'g Slot<V>,
    pub(super) link: Link<'g, V>,
}

impl<'g, V> Position<'g, V> {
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

impl<'g, V: Send + Sync + 'static> Tree<'g, V> {
    /// The only place where blocks that begin at `start` can be. The digits that the tree skips go
    /// unchecked, so the place may hold another start.
    #[inline]
    pub(super) fn locate(&self, start: u64) -> Position<'g, V> {
        let mut place = Position::read(None, self.root);
        while let Some(node) = place.link.node() {
            place = place.below(node, start);
        }
        place
    }

    /// Adds a block, unless `suffices` accepts one with the same start. It must accept a block of
    /// the same bounds that is still present.
    #[inline]
    pub(super) fn link(
        &self,
        range: &Range<u64>,
        value: V,
        suffices: impl Fn(&Block<V>) -> bool,
    ) -> Insertion<'g, V> {
        let start = range.start;
        let mut value = Some(value);
        let mut new = Link::EMPTY;
        loop {
            let (place, index) = self.make_way(start, reach_of(start, range.end));
            let existing = place
                .link
                .find_block(|block| block.start() == start && suffices(block));
            if let Some(existing) = existing {
                // SAFETY: `new` is empty or was never published.
                unsafe { new.free() };
                return Insertion::Existing(existing);
            }
            if let Some(value) = value.take() {
                // SAFETY: the block is freed above, or by the collector after the guard has gone.
                new = unsafe {
                    Link::to_block(Box::into_raw(self.guard.boxed(Block::new(range, value))))
                };
            }
            let resident = match place.link.node() {
                Some(node) => Some(node.base()),
                None => place.link.find_block(|_| true).map(Block::start),
            };
            let linked = match resident {
                None => self.fill(&place, index, new),
                Some(resident) if resident == start => self.regroup(&place, new),
                Some(resident) => {
                    let fork = Node::fork([(start, new), (resident, place.link)], self.guard);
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
    fn make_way(&self, start: u64, reach: u64) -> (Position<'g, V>, usize) {
        let mut place = Position::read(None, self.root);
        let mut index = 0;
        while let Some(node) = place.covering_node(start) {
            let link = place.link;
            if link.reach() >= reach || place.slot.replace(link, link.with_reach(reach)) {
                index = digit(start, link.level());
                place = place.below(node, start);
            } else {
                place = Position::read(place.parent, place.slot);
            }
        }
        (place, index)
    }

    #[inline]
    fn fill(&self, place: &Position<'_, V>, index: usize, new: Link<'_, V>) -> bool {
        let Some(parent) = place.parent.filter(|_| !place.link.is_reserved()) else {
            return place.slot.replace(place.link, new);
        };
        let is_alive = parent.enter(index);
        let filled = is_alive && place.slot.replace(place.link, new);
        // The thread that emptied a dead node may be stalled, so finish its work.
        if !is_alive || (!filled && parent.leave()) {
            self.prune(parent);
        }
        filled
    }

    /// Takes out of the tree whatever removed blocks begin at `start`, last seen at `place`.
    #[inline]
    pub(super) fn unlink(&self, start: u64, mut place: Position<'g, V>) {
        let is_stale = |block: &Block<V>| block.start() == start && !block.is_present();
        while place.link.find_block(is_stale).is_some() && !self.regroup(&place, Link::RESERVED) {
            place = self.locate(start);
        }
    }

    /// Replaces the blocks at `place` with those of them that are present, plus `new` if any.
    #[inline]
    fn regroup(&self, place: &Position<'g, V>, new: Link<'g, V>) -> bool {
        if place.link.block().is_none_or(Block::is_present) {
            return self.regroup_several(place, new);
        }
        if !place.slot.replace(place.link, new) {
            return false;
        }
        // SAFETY: the exchange above unlinked the block.
        unsafe { place.link.retire(self.guard) };
        if new.is_empty() {
            self.vacate(place);
        }
        true
    }

    #[cold]
    fn regroup_several(&self, place: &Position<'g, V>, new: Link<'g, V>) -> bool {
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
            unsafe { unlinked.retire(self.guard) };
        }
        if kept.is_empty() {
            self.vacate(place);
        }
        true
    }

    /// After a slot was emptied: frees its node if that was the last.
    #[inline]
    fn vacate(&self, place: &Position<'_, V>) {
        if let Some(parent) = place.parent
            && !parent.has_filled_slot()
            && parent.cancel_reservations()
        {
            self.prune(parent);
        }
    }

    /// Unlinks a dead node, and the ancestors that die of that. A fork may have given the node a
    /// new parent, so the search starts at the root.
    #[cold]
    fn prune(&self, dead: &Node<V>) {
        let mut place = Position::read(None, self.root);
        while let Some(node) = place.covering_node(dead.base()) {
            if !node.is_dead() {
                place = place.below(node, dead.base());
            } else if place.slot.replace(place.link, Link::RESERVED) {
                // SAFETY: the exchange above unlinked the node.
                unsafe { place.link.retire(self.guard) };
                return self.vacate(&place);
            } else {
                place = Position::read(place.parent, place.slot);
            }
        }
    }
}

/// Puts a node or group that was just made into `place`, or frees it if the place has changed.
fn publish<V>(place: &Position<'_, V>, made: Link<'_, V>) -> bool {
    let published = place.slot.replace(place.link, made);
    if !published {
        // SAFETY: no other thread has seen it.
        unsafe { made.free() };
    }
    published
}
