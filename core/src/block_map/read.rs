//! Searches by address. They write nothing and never retry.

use super::{
    block::Block,
    node::{Link, digit},
};

/// The direction of a scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// By rising start; a block comes before those inside it.
    Ascending,
    /// The reverse; a block comes after those inside it.
    Descending,
}

/// The blocks that touch the addresses `first` to `last`, and start no lower than `lowest_start`.
pub(super) struct Search {
    pub(super) lowest_start: u64,
    pub(super) first: u64,
    pub(super) last: u64,
    pub(super) order: Order,
}

/// The innermost block that contains `address`. Most often that is the nearest block that starts at
/// or before it; anything else is left to the full scan.
#[inline]
pub(super) fn innermost<V>(root: Link<'_, V>, address: u64) -> Option<&Block<V>> {
    nearest(root, address)
        .filter(|block| block.range().contains(&address) && block.is_present())
        .or_else(|| last_of(root, address, address, |block| address < block.end()))
}

/// The block that starts last at or before `address`.
#[inline]
pub(super) fn preceding<V>(root: Link<'_, V>, address: u64) -> Option<&Block<V>> {
    nearest(root, address)
        .filter(|block| block.start() <= address && block.is_present())
        .or_else(|| last_of(root, 0, address, |_| true))
}

/// The block that starts last at or before `address`, if one descent finds it.
#[inline]
fn nearest<V>(root: Link<'_, V>, address: u64) -> Option<&Block<V>> {
    let mut link = root;
    while let Some(node) = link.node() {
        let level = link.level();
        // This load does not depend on the node's header, so their cache misses overlap.
        link = node.slot(digit(address, level)).load();
        let mut slots = if node.covers(address, level) {
            if link.node().is_some() {
                continue;
            }
            node.used_up_to(digit(address, level))
        } else {
            node.candidates(0, address, level)
        };
        // Whether the address's own slot is empty could not be predicted; the bitmap needs no guess.
        loop {
            let index = slots.checked_ilog2()?;
            link = node.slot(index as usize).load();
            if !link.is_empty() && link.block().is_none_or(|block| block.start() <= address) {
                break;
            }
            slots ^= 1 << index;
        }
    }
    link.block()
}

#[inline(never)]
fn last_of<V>(
    root: Link<'_, V>,
    first: u64,
    last: u64,
    is_wanted: impl Fn(&Block<V>) -> bool,
) -> Option<&Block<V>> {
    let search = Search {
        lowest_start: 0,
        first,
        last,
        order: Order::Descending,
    };
    search.scan(root, &mut |block| is_wanted(block).then_some(block))
}

impl Search {
    /// Offers `visit` each such block below `link`, until it answers. The recursion is at most as
    /// deep as an address has digits.
    pub(super) fn scan<'g, V, T>(
        &self,
        link: Link<'g, V>,
        visit: &mut impl FnMut(&'g Block<V>) -> Option<T>,
    ) -> Option<T> {
        let Some(node) = link.node() else {
            let mut members = link.group();
            let in_group = |member| self.offer(member, visit);
            return match self.order {
                _ if link.block().is_some() => self.offer(link, visit),
                Order::Ascending => members.rev().find_map(in_group),
                Order::Descending => members.find_map(in_group),
            };
        };
        let lowest = link.lowest_start_reaching(self.first);
        let mut candidates =
            node.candidates(lowest.max(self.lowest_start), self.last, link.level());
        while candidates != 0 {
            let index = match self.order {
                Order::Ascending => candidates.trailing_zeros(),
                Order::Descending => candidates.ilog2(),
            };
            candidates ^= 1 << index;
            let child = node.slot(index as usize).load();
            // Even a block at the very end of this slot may be too short to reach `first`.
            if child.is_empty()
                || node.last_start(index, link.level()) < child.lowest_start_reaching(self.first)
            {
                continue;
            }
            let answer = match child.block() {
                Some(_) => self.offer(child, visit),
                None => self.scan(child, visit),
            };
            if answer.is_some() {
                return answer;
            }
        }
        None
    }

    #[inline]
    fn offer<'g, V, T>(
        &self,
        link: Link<'g, V>,
        visit: &mut impl FnMut(&'g Block<V>) -> Option<T>,
    ) -> Option<T> {
        link.block()
            .filter(|block| self.lowest_start <= block.start() && block.start() <= self.last)
            .filter(|block| self.first < block.end() || self.first <= block.start())
            .filter(|block| block.is_present())
            .and_then(visit)
    }
}
