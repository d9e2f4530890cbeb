//! The radix tree that divides the addresses into cells. Each change is one exchange on one slot.
//!
//! The root covers no more addresses than it has needed to. A *frozen* slot changes no more. An
//! empty node is frozen before it is unlinked, so that nothing put into it meanwhile is lost; a thread
//! that meets it finishes the work. A node that is written over whole is frozen afterwards, so that
//! one thread alone retires what is below it.

use super::leaf::{Cell, Leaf, ROWS, Rows, Tensor};
use crate::epoch::Guard;
use crate::sync::atomic::{
    AtomicUsize,
    Ordering::{Acquire, Relaxed, SeqCst},
};
use alloc::boxed::Box;
use core::{array, marker::PhantomData, ops::Range, ptr};

/// Narrow nodes keep leaves well filled after a split, so that most tensors lie in one.
const DIGIT_BITS: u32 = if cfg!(loom) { 1 } else { 2 };
const FANOUT: usize = 1 << DIGIT_BITS;
const EVERYTHING: Cell = Cell {
    first: 0,
    last: u64::MAX,
};

/// In a link: the target is a leaf, or nothing if the pointer is null.
const LEAF: usize = 1;
/// In a link: its slot changes no more.
const FROZEN: usize = 2;

/// Invariant: the target is a leaked box, and is allocated for all of `'g`.
#[derive(Clone, Copy)]
struct Link<'g>(usize, PhantomData<&'g Node>);

impl<'g> Link<'g> {
    const EMPTY: Self = Self(LEAF, PhantomData);

    #[inline]
    fn to_leaf(leaf: Box<Leaf>) -> Self {
        Self(Box::into_raw(leaf).expose_provenance() | LEAF, PhantomData)
    }

    /// Makes whatever is needed to hold the tensors that touch `cell`: nothing, a leaf or a node.
    fn to_tensors(mut cell: Cell, tensors: &[Tensor], guard: &'g Guard) -> Self {
        let (Some(lowest), Some(highest)) = (tensors.first(), tensors.last()) else {
            return Self::EMPTY;
        };
        if let Some(leaf) = Leaf::of(tensors, guard) {
            return Self::to_leaf(leaf);
        }
        if cell == EVERYTHING {
            (cell.first, cell.last) = (lowest.start, highest.end - 1);
        }
        let shift = (cell.first ^ cell.last).ilog2() / DIGIT_BITS * DIGIT_BITS;
        Node::link(cell.first, shift, guard, |cell| {
            let from = tensors.partition_point(|tensor| tensor.end <= cell.first);
            let to = tensors.partition_point(|tensor| tensor.start <= cell.last);
            Self::to_tensors(cell, &tensors[from..to], guard)
        })
    }

    #[inline]
    fn pointer<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.0 & !(LEAF | FROZEN))
    }

    #[inline]
    fn node(self) -> Option<&'g Node> {
        // SAFETY: the tag gives the type, and the target is allocated for `'g`.
        (self.0 & LEAF == 0).then(|| unsafe { &*self.pointer() })
    }

    #[inline]
    fn leaf(self) -> Option<&'g Leaf> {
        // SAFETY: the tag gives the type, and the target is null or is allocated for `'g`.
        (self.0 & LEAF != 0).then(|| unsafe { self.pointer::<Leaf>().as_ref() })?
    }

    #[inline]
    fn is_empty(self) -> bool {
        self.0 & !FROZEN == Self::EMPTY.0
    }

    #[inline]
    fn is_frozen(self) -> bool {
        self.0 & FROZEN != 0
    }

    /// Frees the target alone, once no reader can hold it.
    ///
    /// # Safety
    /// The caller took the target out of the tree, or made it and never linked it.
    #[inline]
    unsafe fn retire(self, guard: &Guard) {
        // SAFETY: the target is a leaked box of this type, which the caller alone gives up.
        unsafe {
            if self.leaf().is_some() {
                guard.retire(self.pointer::<Leaf>());
            } else if self.node().is_some() {
                guard.retire(self.pointer::<Node>());
            }
        }
    }

    /// As `retire`, with everything below the target.
    ///
    /// # Safety
    /// The caller took the target out of the tree.
    #[inline]
    unsafe fn retire_all(self, guard: &Guard) {
        #[cold]
        unsafe fn retire_children(node: &Node, guard: &Guard) {
            // SAFETY: no other thread can take out what a frozen slot holds.
            (node.slots.iter()).for_each(|slot| unsafe { slot.freeze().retire_all(guard) });
        }
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(node) = self.node() {
                retire_children(node, guard);
            }
            self.retire(guard);
        }
    }

    /// Frees the target and everything below it.
    ///
    /// # Safety
    /// No other thread can reach any of that, and no link to it is used again.
    unsafe fn free_all(self) {
        // SAFETY: each target is a leaked box that is linked once, and is freed after its children.
        unsafe {
            if let Some(node) = self.node() {
                node.slots.iter().for_each(|slot| slot.load().free_all());
                drop(Box::from_raw(self.pointer::<Node>()));
            } else if self.leaf().is_some() {
                drop(Box::from_raw(self.pointer::<Leaf>()));
            }
        }
    }
}

/// Invariant: a reference to a slot lives no longer than a guard that was taken before the slot
/// was reached, or than an exclusive borrow of the tree.
struct Slot(AtomicUsize);

impl Slot {
    #[inline]
    fn load(&self) -> Link<'_> {
        // Acquire: pairs with `replace`, so the target is initialised.
        Link(self.0.load(Acquire), PhantomData)
    }

    fn freeze(&self) -> Link<'_> {
        // Relaxed: the load that follows sees the last link, and acquires it.
        self.0.fetch_or(FROZEN, Relaxed);
        self.load()
    }

    #[inline]
    #[must_use]
    fn replace(&self, old: Link<'_>, new: Link<'_>) -> bool {
        // SeqCst: releases the target to `load`, and precedes the load in the hints' `News::add`.
        (self.0.compare_exchange(old.0, new.0, SeqCst, Relaxed)).is_ok()
    }

    /// As `replace`, but retires the target of `new` if that fails.
    ///
    /// # Safety
    /// The caller has just made that target.
    unsafe fn offer(&self, old: Link<'_>, new: Link<'_>, guard: &Guard) -> bool {
        let is_replaced = self.replace(old, new);
        if !is_replaced {
            // SAFETY: it was never linked.
            unsafe { new.retire(guard) };
        }
        is_replaced
    }
}

struct Node {
    slots: [Slot; FANOUT],
    first: u64,
    /// Each slot's cell is `1 << shift` addresses long.
    shift: u32,
}

/// The offset of the last address in a node whose slots have this shift.
#[inline]
fn span(shift: u32) -> u64 {
    u64::MAX >> (u64::BITS - DIGIT_BITS - shift)
}

#[inline]
fn digit(address: u64, shift: u32) -> usize {
    (address >> shift) as usize % FANOUT
}

/// The cell of `1 << shift` addresses that holds `address`.
#[inline]
fn cell_at(address: u64, shift: u32) -> Cell {
    let offsets = (1 << shift) - 1;
    Cell {
        first: address & !offsets,
        last: address | offsets,
    }
}

impl Node {
    /// Makes the node around `address` whose slots have this shift, with a link for each cell.
    fn link<'g>(
        address: u64,
        shift: u32,
        guard: &'g Guard,
        mut child: impl FnMut(Cell) -> Link<'g>,
    ) -> Link<'g> {
        let first = address & !span(shift);
        let slots = array::from_fn(|index| {
            let link = child(cell_at(first + ((index as u64) << shift), shift));
            Slot(AtomicUsize::new(link.0 & !FROZEN))
        });
        let node = guard.boxed(Self {
            slots,
            first,
            shift,
        });
        Link(Box::into_raw(node).expose_provenance(), PhantomData)
    }

    fn is_empty(&self) -> bool {
        self.slots.iter().all(|slot| slot.load().is_empty())
    }

    #[inline]
    fn covers(&self, address: u64) -> bool {
        address ^ self.first <= span(self.shift)
    }

    #[inline]
    fn slot(&self, address: u64) -> &Slot {
        &self.slots[digit(address, self.shift)]
    }
}

/// A cell, and what it was seen to hold.
pub(super) struct Position<'g> {
    pub(super) cell: Cell,
    pub(super) rows: Rows<'g>,
    /// None if the cell lies outside the root.
    slot: Option<&'g Slot>,
    link: Link<'g>,
}

impl Position<'_> {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.link.is_empty()
    }
}

pub(super) struct Tree {
    root: Slot,
}

impl Default for Tree {
    fn default() -> Self {
        let root = Slot(AtomicUsize::new(Link::EMPTY.0));
        Self { root }
    }
}

impl Tree {
    #[cfg(not(loom))]
    pub(super) const fn new() -> Self {
        let root = Slot(AtomicUsize::new(Link::EMPTY.0));
        Self { root }
    }

    #[inline]
    pub(super) fn is_vacant(&self) -> bool {
        self.root.load().is_empty()
    }

    /// The cell of the leaf that holds `address`.
    #[inline]
    pub(super) fn locate<'g>(&'g self, address: u64, guard: &'g Guard) -> Position<'g> {
        self.descend(address, guard, |_| false)
    }

    /// As `locate`, but stops at a divided cell that `is_enough`. That shows no rows.
    #[inline]
    pub(super) fn descend<'g>(
        &'g self,
        address: u64,
        _: &'g Guard,
        is_enough: impl Fn(Cell) -> bool,
    ) -> Position<'g> {
        let (mut slot, mut cell) = (Some(&self.root), EVERYTHING);
        let mut link = self.root.load();
        match link.node() {
            Some(root) if root.covers(address) => {
                // Counting the shift down spares each step a load that the next would wait for.
                let mut shift = root.shift + DIGIT_BITS;
                while let Some(node) = link.node()
                    && !is_enough(cell)
                {
                    shift -= DIGIT_BITS;
                    let below = &node.slots[digit(address, shift)];
                    (slot, link, cell) = (Some(below), below.load(), cell_at(address, shift));
                }
            }
            Some(root) => {
                (slot, link) = (None, Link::EMPTY);
                match address < root.first {
                    true => cell.last = root.first - 1,
                    false => cell.first = root.first + span(root.shift) + 1,
                }
            }
            None => {}
        }
        Position {
            cell,
            rows: Rows::of(link.leaf()),
            slot,
            link,
        }
    }

    /// Tries to put `new` in place of the rows `old` of a cell, whose leaf must be frozen.
    #[inline]
    #[must_use]
    pub(super) fn splice(
        &self,
        at: &Position<'_>,
        old: Range<usize>,
        new: &[Tensor],
        guard: &Guard,
    ) -> bool {
        self.exchange(at, guard, || {
            let adds_tensor = new.iter().any(Tensor::is_live);
            match adds_tensor.then(|| at.rows.spliced(old.clone(), new, guard)) {
                Some(Some(leaf)) => Link::to_leaf(leaf),
                _ => Self::remake(at, old, new, guard),
            }
        })
    }

    /// Tries to put `new` in place of everything in a cell.
    #[inline(never)]
    #[must_use]
    pub(super) fn fill(&self, at: &Position<'_>, new: Tensor, guard: &Guard) -> bool {
        self.exchange(at, guard, || match new.is_gap() {
            true => Link::EMPTY,
            false => Link::to_tensors(at.cell, &[new], guard),
        })
    }

    /// Tries to give a cell the contents that `make` allocates.
    #[inline]
    fn exchange<'g>(
        &self,
        at: &Position<'_>,
        guard: &Guard,
        make: impl FnOnce() -> Link<'g>,
    ) -> bool {
        let Some(slot) = at.slot.filter(|_| !at.link.is_frozen()) else {
            self.clear_way(at, guard);
            return false;
        };
        let new = make();
        if !slot.replace(at.link, new) {
            // SAFETY: it was never linked.
            unsafe { new.free_all() };
            return false;
        }
        // SAFETY: the exchange unlinked it.
        unsafe { at.link.retire_all(guard) };
        if new.is_empty() {
            self.prune(at.cell.first, guard);
        }
        true
    }

    /// A splice that may also split the cell, join gaps, or leave nothing.
    #[cold]
    fn remake<'g>(
        at: &Position<'_>,
        old: Range<usize>,
        new: &[Tensor],
        guard: &'g Guard,
    ) -> Link<'g> {
        let mut tensors = heapless::Vec::<_, { ROWS + 2 }>::new();
        tensors.extend(at.rows.tensors(0..old.start));
        tensors.extend(new.iter().copied().filter(|tensor| !tensor.is_gap()));
        tensors.extend(at.rows.tensors(old.end..ROWS));
        Link::to_tensors(at.cell, &tensors, guard)
    }

    /// Prepares for another try, where a cell had a frozen slot or none.
    #[cold]
    fn clear_way(&self, at: &Position<'_>, guard: &Guard) {
        if at.slot.is_some() {
            return self.prune(at.cell.first, guard);
        }
        let old = self.root.load();
        if let Some(root) = old.node()
            && !(root.covers(at.cell.first) && root.covers(at.cell.last))
        {
            let child = |cell: Cell| {
                if cell.first == root.first {
                    old
                } else {
                    Link::EMPTY
                }
            };
            let wider = Node::link(root.first, root.shift + DIGIT_BITS, guard, child);
            // SAFETY: it was made just above.
            unsafe { self.root.offer(old, wider, guard) };
        }
    }

    /// Unlinks the empty nodes on the way to `address`. One that was filled as it froze gives way
    /// to a copy.
    #[cold]
    fn prune(&self, address: u64, guard: &Guard) {
        loop {
            let (mut slot, mut link, mut parent) = (&self.root, self.root.load(), None);
            while let Some(node) = link.node()
                && node.covers(address)
                && !link.is_frozen()
            {
                parent = Some((slot, link, node));
                slot = node.slot(address);
                link = slot.load();
            }
            let Some((slot, old, node)) = parent.filter(|it| link.is_frozen() || it.2.is_empty())
            else {
                return;
            };
            node.slots.iter().for_each(|slot| _ = slot.freeze());
            let new = match node.is_empty() {
                true => Link::EMPTY,
                false => Node::link(node.first, node.shift, guard, |cell| {
                    node.slot(cell.first).load()
                }),
            };
            // SAFETY: `new` was made just above, and the exchange unlinks the node alone.
            unsafe {
                if slot.offer(old, new, guard) {
                    old.retire(guard);
                }
            }
        }
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        // SAFETY: the borrow is exclusive, and what the collector holds is no longer linked.
        unsafe { self.root.load().free_all() };
    }
}
