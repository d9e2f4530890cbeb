//! The map's calls.

use super::{
    block::Block,
    node::{Link, Node, Slot},
    read::{self, Order},
    write::{Insertion, Tree},
};
use crate::epoch::Guard;
use core::ops::Range;

/// See the [module](super).
pub struct BlockMap<V> {
    root: Slot<V>,
}

/// What giving up a reference did.
#[derive(Debug)]
pub enum Released<'g, V> {
    /// No block has those bounds.
    Unmatched,
    /// The block has other references.
    Kept(&'g Block<V>),
    /// That was the last, and the block is removed. The caller sees whatever the other holders
    /// wrote before they released theirs.
    Last(&'g Block<V>),
}

impl<V> Default for BlockMap<V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<V> BlockMap<V> {
    /// An empty map. It allocates nothing, and can be a `static`.
    #[cfg(not(loom))]
    pub const fn new() -> Self {
        Self {
            root: Slot::empty(),
        }
    }

    /// An empty map. Loom's atomics cannot be made in a constant.
    #[cfg(loom)]
    pub fn new() -> Self {
        Self {
            root: Slot::new(Link::EMPTY),
        }
    }

    /// True only if no block is present. It needs no guard.
    #[inline]
    pub fn is_vacant(&self) -> bool {
        self.root.load().is_empty()
    }

    /// The only way into the tree: it ties everything reached from here to the guard.
    #[inline]
    fn tree<'g>(&'g self, guard: &'g Guard) -> Tree<'g, V> {
        let root = &self.root;
        Tree { root, guard }
    }
}

/// In all of these, a range that ends before it starts is an empty range at its start.
impl<V: Send + Sync + 'static> BlockMap<V> {
    /// Adds a block, unless one has the same bounds.
    #[inline]
    pub fn insert<'g>(&'g self, range: Range<u64>, value: V, guard: &'g Guard) -> Insertion<'g, V> {
        let is_same = |block: &Block<V>| block.spans(&range) && block.is_present();
        self.tree(guard).link(&range, value, is_same)
    }

    /// Adds a reference to the block with these bounds, or adds the block.
    #[inline]
    pub fn acquire<'g>(
        &'g self,
        range: Range<u64>,
        value: V,
        guard: &'g Guard,
    ) -> Insertion<'g, V> {
        let retain = |block: &Block<V>| block.spans(&range) && block.retain();
        self.tree(guard).link(&range, value, retain)
    }

    /// Gives up a reference to the block with these bounds. The last one removes it.
    #[inline]
    pub fn release<'g>(&'g self, range: Range<u64>, guard: &'g Guard) -> Released<'g, V> {
        let place = self.tree(guard).locate(range.start);
        let Some(block) = place.link.find_block(|block| block.spans(&range)) else {
            return Released::Unmatched;
        };
        match block.release() {
            None => Released::Unmatched,
            Some(0) => {
                self.tree(guard).unlink(range.start, place);
                Released::Last(block)
            }
            Some(_) => Released::Kept(block),
        }
    }

    /// The block that begins at `start`; the shortest, if several do.
    #[inline]
    pub fn get<'g>(&'g self, start: u64, guard: &'g Guard) -> Option<&'g Block<V>> {
        self.get_if(start, guard, |_| true)
    }

    /// The shortest block that begins at `start` and is `wanted`.
    #[inline]
    pub fn get_if<'g>(
        &'g self,
        start: u64,
        guard: &'g Guard,
        wanted: impl Fn(&Block<V>) -> bool,
    ) -> Option<&'g Block<V>> {
        let link = self.tree(guard).locate(start).link;
        link.find_block(|block| block.start() == start && block.is_present() && wanted(block))
    }

    /// The block with these bounds.
    #[inline]
    pub fn get_exact<'g>(&'g self, range: Range<u64>, guard: &'g Guard) -> Option<&'g Block<V>> {
        self.get_if(range.start, guard, |block| block.spans(&range))
    }

    /// The innermost block that contains `address`: of those that start last, the shortest.
    /// A descending [`scan`](Self::scan) of that one address goes on to the enclosing ones.
    #[inline]
    pub fn find<'g>(&'g self, address: u64, guard: &'g Guard) -> Option<&'g Block<V>> {
        read::innermost(self.tree(guard).root.load(), address)
    }

    /// The block that starts last at or before `address`; the shortest, if several do.
    #[inline]
    pub fn preceding<'g>(&'g self, address: u64, guard: &'g Guard) -> Option<&'g Block<V>> {
        read::preceding(self.tree(guard).root.load(), address)
    }

    /// Offers `visit` each block that overlaps `range`, and stops at its first answer. An empty
    /// block overlaps a range that holds its start. `visit` may change the map.
    #[inline]
    pub fn scan<'g, T>(
        &'g self,
        range: Range<u64>,
        order: Order,
        guard: &'g Guard,
        visit: impl FnMut(&'g Block<V>) -> Option<T>,
    ) -> Option<T> {
        self.scan_from(0, range, order, guard, visit)
    }

    /// As [`scan`](Self::scan), for the blocks that start no lower than `lowest_start`. That spares
    /// the look back, which passes every block within the length of the longest that has been near.
    #[inline]
    pub fn scan_from<'g, T>(
        &'g self,
        lowest_start: u64,
        range: Range<u64>,
        order: Order,
        guard: &'g Guard,
        mut visit: impl FnMut(&'g Block<V>) -> Option<T>,
    ) -> Option<T> {
        if range.is_empty() {
            return None;
        }
        let search = read::Search {
            lowest_start,
            first: range.start,
            last: range.end - 1,
            order,
        };
        search.scan(self.tree(guard).root.load(), &mut visit)
    }

    /// Visits every block that overlaps `range`, in ascending order.
    #[inline]
    pub fn for_each<'g>(
        &'g self,
        range: Range<u64>,
        guard: &'g Guard,
        mut visit: impl FnMut(&'g Block<V>),
    ) {
        self.scan(range, Order::Ascending, guard, |block| {
            visit(block);
            None::<()>
        });
    }

    /// Removes the block that [`get`](Self::get) finds, whatever its reference count.
    #[inline]
    pub fn remove<'g>(&'g self, start: u64, guard: &'g Guard) -> Option<&'g Block<V>> {
        let place = self.tree(guard).locate(start);
        let block = place
            .link
            .find_block(|block| block.start() == start && block.release_all())?;
        self.tree(guard).unlink(start, place);
        Some(block)
    }

    /// Removes a block that this map returned. False if it was removed already.
    #[inline]
    pub fn remove_block(&self, block: &Block<V>, guard: &Guard) -> bool {
        let removed = block.release_all();
        if removed {
            let tree = self.tree(guard);
            tree.unlink(block.start(), tree.locate(block.start()));
        }
        removed
    }

    /// Removes every block that overlaps `range`, and shows `removed` those that this call took.
    pub fn remove_overlapping<'g>(
        &'g self,
        range: Range<u64>,
        guard: &'g Guard,
        mut removed: impl FnMut(&'g Block<V>),
    ) {
        self.for_each(range, guard, |block| {
            if self.remove_block(block, guard) {
                removed(block);
            }
        });
    }
}

impl<V> Drop for BlockMap<V> {
    fn drop(&mut self) {
        /// # Safety
        /// The caller owns everything below `link`.
        unsafe fn free_tree<V>(link: Link<'_, V>) {
            let children = link.node().into_iter().flat_map(Node::children);
            // SAFETY: each target is linked once, and is freed after what it links to.
            unsafe {
                children
                    .chain(link.group())
                    .for_each(|child| free_tree(child));
                link.free();
            }
        }
        // SAFETY: the borrow is exclusive, and what the collector holds is no longer linked.
        unsafe { free_tree(self.root.load()) };
    }
}
