//! The map's calls, each of which works through its range one cell at a time.

use super::{
    leaf::{Cell, Phase, ROWS, Tensor},
    tree::{Position, Tree},
};
use crate::{
    epoch::Guard,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};
use core::ops::Range;

/// See the [module](super). An empty or backward range holds nothing, and a call on it does nothing.
#[derive(Default)]
pub struct TensorMap {
    tree: Tree,
    /// Relaxed: whoever acquires a stamp also sees the time that it was made from.
    clock: AtomicU64,
}

impl TensorMap {
    /// An empty map. It allocates nothing, and can be a `static`.
    #[cfg(not(loom))]
    pub const fn new() -> Self {
        Self {
            tree: Tree::new(),
            clock: AtomicU64::new(0),
        }
    }

    /// True only if there is no tensor, live or dropped. It needs no guard.
    #[inline]
    pub fn is_vacant(&self) -> bool {
        self.tree.is_vacant()
    }

    /// Advances the clock by which releases are dated, and returns the new time. It starts at zero.
    pub fn tick(&self) -> u64 {
        self.clock.fetch_add(1, Relaxed) + 1
    }

    /// When a tensor was released, if it was. The answer is never too early. It is too late by a
    /// multiple of 65,536 ticks once that many have passed, because a leaf keeps only 16 bits.
    pub fn dropped_at(&self, tensor: &Tensor) -> Option<u64> {
        let now = self.now();
        tensor.is_dropped().then(|| now - tensor.age(now))
    }

    /// The tensor that contains `address`.
    #[inline]
    pub fn get(&self, address: u64, guard: &Guard) -> Option<Tensor> {
        let (piece, cell) = self.piece_at(address, guard);
        (!piece.is_gap() && address < piece.end).then(|| self.whole(piece, cell, guard))
    }

    /// Offers `visit` each tensor that overlaps `range`, in ascending order, and stops at its first
    /// answer. `visit` may change the map.
    pub fn scan<T>(
        &self,
        range: Range<u64>,
        guard: &Guard,
        mut visit: impl FnMut(Tensor) -> Option<T>,
    ) -> Option<T> {
        let mut next = range.start;
        while next < range.end {
            let Position { cell, rows, .. } = self.tree.locate(next, guard);
            for piece in rows.tensors(rows.row_of(next)..rows.row_of(range.end - 1) + 1) {
                let tensor = self.whole(piece, cell, guard);
                next = tensor.end;
                if let Some(answer) = visit(tensor) {
                    return Some(answer);
                }
            }
            next = next.max(cell.last.saturating_add(1));
        }
        None
    }

    /// The part of `within` around `address` that holds no tensor. The address must be in none.
    pub fn gap_around(&self, address: u64, within: Range<u64>, guard: &Guard) -> Range<u64> {
        let mut start = address;
        while start > within.start {
            let Position { cell, rows, .. } = self.tree.locate(start - 1, guard);
            if let Some(before) = rows.tensors(0..rows.row_of(start - 1) + 1).next_back() {
                start = start.min(before.end);
                break;
            }
            start = cell.first;
        }
        let next = self.scan(address..within.end, guard, |next| Some(next.start));
        start.max(within.start)..next.unwrap_or(within.end).max(address + 1)
    }

    /// Records a tensor as [`Phase::New`]. Live tensors that it overlaps are forgotten; dropped ones
    /// keep the parts outside it. So that splinters do not pile up, such a part may join the dropped
    /// tensor beyond it, if `may_join` allows that at the address where the two meet.
    #[inline]
    pub fn create(&self, range: Range<u64>, guard: &Guard, may_join: impl Fn(u64) -> bool) {
        self.write(Tensor::new(range, Phase::New), &may_join, guard);
    }

    /// As [`create`](Self::create), but leaves no tensor in `range`.
    pub fn clear(&self, range: Range<u64>, guard: &Guard) {
        self.write(Tensor::new(range, Phase::Gap), &|_| false, guard);
    }

    /// Marks the live tensor that begins at `start` as dropped, and returns its bounds.
    #[inline]
    pub fn release(&self, start: u64, guard: &Guard) -> Option<Range<u64>> {
        let dropped = |tensor: Tensor| {
            (tensor.start == start && tensor.is_live()).then(|| Tensor {
                phase: Phase::Dropped,
                stamp: self.now() as u16,
                ..tensor
            })
        };
        let (tensor, cell) = self.update(start, dropped, guard)?;
        self.for_each_cell(cell.last.saturating_add(1)..tensor.end, guard, |at| {
            (at.rows.live_row(tensor.range())).is_none_or(|row| self.change(at, row, tensor, guard))
        });
        Some(tensor.range())
    }

    /// Takes the tensor with these bounds from [`Phase::New`] to [`Phase::Claimed`], if there is one.
    /// Only its first address is sure to show the change.
    #[inline]
    pub fn claim(&self, range: Range<u64>, guard: &Guard) -> bool {
        let claimed = |tensor: Tensor| {
            (tensor.range() == range && tensor.phase == Phase::New).then_some(Tensor {
                phase: Phase::Claimed,
                ..tensor
            })
        };
        self.update(range.start, claimed, guard).is_some()
    }

    #[inline]
    fn now(&self) -> u64 {
        self.clock.load(Relaxed)
    }

    #[inline]
    fn piece_at(&self, address: u64, guard: &Guard) -> (Tensor, Cell) {
        let Position { cell, rows, .. } = self.tree.locate(address, guard);
        (rows.get(rows.row_of(address)), cell)
    }

    /// The true bounds of what a leaf lists.
    #[inline]
    fn whole(&self, piece: Tensor, cell: Cell, guard: &Guard) -> Tensor {
        if piece.is_live() {
            return piece;
        }
        self.join_dropped(piece, cell, guard)
    }

    /// A dropped tensor goes on past an edge of its cell if the leaves on both sides say so.
    fn join_dropped(&self, mut tensor: Tensor, cell: Cell, guard: &Guard) -> Tensor {
        let across = |edge: u64, address| {
            let (piece, cell) = self.piece_at(address, guard);
            (piece.is_dropped() && piece.start < edge && edge < piece.end).then_some((piece, cell))
        };
        let Cell {
            mut first,
            mut last,
        } = cell;
        while tensor.start < first {
            match across(first, first - 1) {
                Some((piece, cell)) => {
                    (tensor, first) = (piece.joined(tensor, self.now()), cell.first)
                }
                None => tensor.start = first,
            }
        }
        while last < tensor.end - 1 {
            match across(last + 1, last + 1) {
                Some((piece, cell)) => {
                    (tensor, last) = (tensor.joined(piece, self.now()), cell.last)
                }
                None => tensor.end = last + 1,
            }
        }
        tensor
    }

    /// Repeats `step` on each cell that `range` touches, until it says that the cell is done.
    #[inline]
    fn for_each_cell(
        &self,
        range: Range<u64>,
        guard: &Guard,
        step: impl Fn(&mut Position<'_>) -> bool,
    ) {
        let mut next = range.start;
        while next < range.end {
            let mut at = self.tree.locate(next, guard);
            if step(&mut at) {
                next = at.cell.last.saturating_add(1);
            }
        }
    }

    /// Changes the phase of the tensor at `address` in that one cell, unless `change` declines.
    #[inline]
    fn update(
        &self,
        address: u64,
        change: impl Fn(Tensor) -> Option<Tensor>,
        guard: &Guard,
    ) -> Option<(Tensor, Cell)> {
        loop {
            let at = self.tree.locate(address, guard);
            let row = at.rows.row_of(address);
            let new = change(at.rows.get(row))?;
            if self.change(&at, row, new, guard) {
                return Some((new, at.cell));
            }
        }
    }

    #[inline]
    fn change(&self, at: &Position<'_>, row: usize, new: Tensor, guard: &Guard) -> bool {
        at.rows.change(row, &new) || at.rows.is_frozen() && self.copy_with(at, row, new, guard)
    }

    /// Changes one row of a frozen leaf. The thread that froze it may be stalled, so none waits for it.
    #[cold]
    fn copy_with(&self, at: &Position<'_>, row: usize, new: Tensor, guard: &Guard) -> bool {
        self.tree.splice(at, row..row + 1, &[new], guard)
    }

    /// Writes a tensor or a gap over its range.
    #[inline]
    fn write(&self, new: Tensor, may_join: &impl Fn(u64) -> bool, guard: &Guard) {
        // What such a cell holds is of no interest: a tensor that sticks out is met at one end too.
        let is_inside = |cell: Cell| new.start < cell.first && cell.last < new.end - 1;
        let mut next = new.start;
        while next < new.end {
            let mut at = match next == new.start {
                true => self.tree.locate(next, guard),
                false => self.tree.descend(next, guard, is_inside),
            };
            let row = at.rows.row_of(new.start);
            // A caching allocator often hands out the very block that it got back.
            let is_back = !new.is_gap() && at.rows.get(row).range() == new.range();
            let is_done = if new.is_gap() && at.is_empty() || is_back && at.rows.change(row, &new) {
                true
            } else if is_inside(at.cell) {
                self.tree.fill(&at, new, guard)
            } else {
                self.overwrite(&mut at, row, new, may_join, guard)
            };
            if is_done {
                next = at.cell.last.saturating_add(1);
            }
        }
    }

    /// Tries to write `new` over one cell, in which its start falls in row `first`.
    #[inline(never)]
    fn overwrite(
        &self,
        at: &mut Position<'_>,
        mut first: usize,
        new: Tensor,
        may_join: &impl Fn(u64) -> bool,
        guard: &Guard,
    ) -> bool {
        let rows = at.rows.freeze();
        at.rows = rows;
        let mut last = rows.row_of(new.end - 1);
        let (mut left, mut right) = (rows.get(first), rows.get(last));
        for old in [left, right] {
            if old.is_live() && (old.start < new.start || new.end < old.end) {
                self.forget(old.range(), guard);
                return false;
            }
        }
        // A leaf keeps nothing that lies wholly outside its cell.
        let everything = Tensor::new(0..u64::MAX, Phase::Gap);
        if new.start <= at.cell.first {
            (first, left) = (0, everything);
        }
        if at.cell.last < new.end {
            (last, right) = (ROWS - 1, everything);
        }
        (left.end, right.start) = (new.start, new.end);
        let joins = |before: &Tensor, after: &Tensor| {
            before.is_dropped() && after.is_dropped() && may_join(after.start)
        };
        let (has_left, has_right) = (left.start < left.end, right.start < right.end);
        if has_left
            && first > 0
            && let before = rows.get(first - 1)
            && joins(&before, &left)
        {
            (first, left) = (first - 1, before.joined(left, self.now()));
        }
        if has_right
            && last < ROWS - 1
            && let after = rows.get(last + 1)
            && joins(&right, &after)
        {
            (last, right) = (last + 1, right.joined(after, self.now()));
        }
        let new = &[left, new, right][usize::from(!has_left)..2 + usize::from(has_right)];
        self.tree.splice(at, first..last + 1, new, guard)
    }

    /// Removes the live tensor with these bounds from every cell.
    #[cold]
    fn forget(&self, range: Range<u64>, guard: &Guard) {
        self.for_each_cell(range.clone(), guard, |at| {
            at.rows = at.rows.freeze();
            let gap = Tensor::new(range.clone(), Phase::Gap);
            (at.rows.live_row(range.clone())).is_none_or(|row| self.copy_with(at, row, gap, guard))
        });
    }
}
