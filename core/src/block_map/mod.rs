//! A lock-free map from ranges of 64-bit addresses to values.
//!
//! Blocks may be of any length, empty too, and may touch, nest or overlap. A block's bounds are its
//! identity: no two have the same start and end.
//!
//! ```
//! use ulms_core::{block_map::BlockMap, epoch::Handle};
//!
//! let map = BlockMap::new();
//! let guard = &Handle::register().pin(); // or `epoch::pin()`, with the `std` feature
//! map.insert(0x1000..0x9000, "allocation", guard);
//! map.insert(0x2000..0x2400, "tensor", guard);
//! assert_eq!(map.find(0x2010, guard).map(|block| *block.value()), Some("tensor"));
//! map.remove(0x2000, guard);
//! assert_eq!(map.find(0x2010, guard).map(|block| *block.value()), Some("allocation"));
//! ```
//!
//! # Structure
//!
//! A radix tree over start addresses, six bits a level, with a node only where two paths part. A
//! block is linked once, however long it is. Each link bounds the length of the blocks below it,
//! which tells a search how far back to look. A node goes when its last occupant does, so there are
//! at most 11 nodes for each block that is present, and usually one for dozens. Blocks that share
//! a start share a list, which each change to them copies.
//!
//! # Consistency
//!
//! - **Calls that name a block by its bounds are linearizable**: [`insert`](BlockMap::insert),
//!   [`acquire`](BlockMap::acquire), [`release`](BlockMap::release),
//!   [`get_exact`](BlockMap::get_exact) and [`remove_block`](BlockMap::remove_block). So are
//!   [`get`](BlockMap::get) and [`remove`](BlockMap::remove) where blocks do not share a start.
//! - **Searches are atomic block by block, not as a whole.** [`find`](BlockMap::find),
//!   [`scan`](BlockMap::scan) and the calls built on it see every block that is present throughout
//!   the call, once, and no block that is absent throughout. A block that comes or goes meanwhile
//!   may be seen or not.
//! - A block is removed by exactly one call, which is the one that reports it.
//! - A block that a call returns stays readable until the guard is dropped, even if it is removed.
//!   Its value is dropped later, on any thread.
//!
//! # Progress
//!
//! Lookups and scans are wait-free. Changes are lock-free, given an allocator that is: a thread
//! stalled anywhere stops no other, though nothing is freed while it stays pinned.

mod block;
mod link;
mod node;
mod read;
#[cfg(all(feature = "std", not(any(loom, fuzzing))))]
mod recycler;
mod write;

/// Without threads' own storage, and under the checkers, which must see each block freed.
#[cfg(not(all(feature = "std", not(any(loom, fuzzing)))))]
mod recycler {
    pub(super) use core::mem::drop as recycle;

    pub(super) fn boxed<T>(value: T) -> alloc::boxed::Box<T> {
        value.into()
    }
}

pub use block::Block;

use crate::epoch::Guard;
use core::ops::Range;
use link::{Link, Slot};

/// See the [module](self).
pub struct BlockMap<V> {
    root: Slot<V>,
}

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

/// The direction of a scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// By rising start; a block comes before those inside it.
    Ascending,
    /// The reverse; a block comes after those inside it.
    Descending,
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
    fn root<'g>(&'g self, _: &'g Guard) -> &'g Slot<V> {
        &self.root
    }
}

/// In all of these, a range that ends before it starts is an empty range at its start.
impl<V: Send + Sync + 'static> BlockMap<V> {
    /// Adds a block, unless one has the same bounds.
    #[inline]
    pub fn insert<'g>(&'g self, range: Range<u64>, value: V, guard: &'g Guard) -> Insertion<'g, V> {
        let is_same = |block: &Block<V>| block.spans(&range) && block.is_present();
        self.link(&range, value, is_same, guard)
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
        self.link(&range, value, retain, guard)
    }

    /// Gives up a reference to the block with these bounds. The last one removes it.
    #[inline]
    pub fn release<'g>(&'g self, range: Range<u64>, guard: &'g Guard) -> Released<'g, V> {
        let place = self.locate(range.start, guard);
        let Some(block) = place.link.find_block(|block| block.spans(&range)) else {
            return Released::Unmatched;
        };
        match block.release() {
            None => Released::Unmatched,
            Some(0) => {
                self.unlink(range.start, place, guard);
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
        let link = self.locate(start, guard).link;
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
        read::innermost(self.root(guard).load(), address)
    }

    /// The block that starts last at or before `address`; the shortest, if several do.
    #[inline]
    pub fn preceding<'g>(&'g self, address: u64, guard: &'g Guard) -> Option<&'g Block<V>> {
        read::preceding(self.root(guard).load(), address)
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
        search.scan(self.root(guard).load(), &mut visit)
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
        let place = self.locate(start, guard);
        let block = place
            .link
            .find_block(|block| block.start() == start && block.release_all())?;
        self.unlink(start, place, guard);
        Some(block)
    }

    /// Removes a block that this map returned. False if it was removed already.
    #[inline]
    pub fn remove_block(&self, block: &Block<V>, guard: &Guard) -> bool {
        let removed = block.release_all();
        if removed {
            self.unlink(block.start(), self.locate(block.start(), guard), guard);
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
            let children = link.node().into_iter().flat_map(node::Node::children);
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
