//! The tensors that touch one cell of addresses.

use crate::epoch::Guard;
use crate::sync::atomic::{
    AtomicU16, AtomicU64,
    Ordering::{Acquire, Relaxed, Release, SeqCst},
};
use alloc::boxed::Box;
use core::{array, ops::Range};

/// As many as have their phases in one word. The checkers get few, so that their leaves split.
pub(super) const ROWS: usize = if cfg!(any(loom, fuzzing)) { 5 } else { 31 };
const PHASE_BITS: usize = 2;
const PHASE: u64 = (1 << PHASE_BITS) - 1;
/// The low bit of each row's phase.
const LOW_BITS: u64 = (u64::MAX / PHASE) >> PHASE_BITS;
/// Above the phases: they change no more, because the leaf is being copied.
const FROZEN: u64 = 1 << 63;
const ROWS_PER_CACHE_LINE: usize = 8;

/// What has become of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// There is none. The map's calls never return a gap.
    Gap,
    /// It is live, and has not been [claimed](super::TensorMap::claim).
    New,
    /// It is live.
    Claimed,
    /// It was released. New tensors may have cut it, or joined it to a dropped neighbour.
    Dropped,
}

/// What the map knows of one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// The first address.
    pub start: u64,
    /// The address after the last.
    pub end: u64,
    /// What has become of it.
    pub phase: Phase,
    /// The low bits of the time of its release.
    pub(super) stamp: u16,
}

impl Tensor {
    #[inline]
    pub(super) fn new(Range { start, end }: Range<u64>, phase: Phase) -> Self {
        Self {
            start,
            end,
            phase,
            stamp: 0,
        }
    }

    /// The addresses that it contains.
    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.start..self.end
    }

    /// Whether it has not been released.
    #[inline]
    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::New | Phase::Claimed)
    }

    #[inline]
    pub(super) fn is_dropped(&self) -> bool {
        self.phase == Phase::Dropped
    }

    #[inline]
    pub(super) fn is_gap(&self) -> bool {
        self.phase == Phase::Gap
    }

    /// The least time that can have passed since its release, when the clock shows `now`.
    #[inline]
    pub(super) fn age(&self, now: u64) -> u64 {
        (now as u16).wrapping_sub(self.stamp).into()
    }

    /// One dropped tensor from this one's start to the end of `next`, as young as the younger.
    #[inline]
    pub(super) fn joined(self, next: Self, now: u64) -> Self {
        Self {
            start: self.start,
            end: next.end,
            ..core::cmp::min_by_key(self, next, |tensor| tensor.age(now))
        }
    }
}

/// An aligned stretch of addresses whose length is a power of two, or what lies outside the tree.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Cell {
    pub(super) first: u64,
    pub(super) last: u64,
}

/// Rows that divide up all addresses: each begins where the one before ends, and holds a gap or a
/// tensor that touches the leaf's cell. Unused rows are empty gaps at the highest address, so a
/// search needs no length.
///
/// Bounds are not cut at the cell's edges. A live tensor's are exact. Beyond the cell, a dropped
/// one's only say that it may go on: what was carved from it there is in the other leaves alone.
#[repr(C)]
pub(super) struct Leaf {
    /// Two bits for each row, and [`FROZEN`].
    phases: AtomicU64,
    /// The last is always the highest address.
    ends: [u64; ROWS],
    /// Each is written before its row's phase turns to dropped, and means nothing otherwise.
    stamps: [AtomicU16; ROWS],
}

impl Leaf {
    /// A leaf of these tensors, which are in order, if they and their gaps fit.
    pub(super) fn of(tensors: &[Tensor], guard: &Guard) -> Option<Box<Self>> {
        let (mut gaps, mut end) = (0, 0);
        for tensor in tensors {
            (gaps, end) = (gaps + usize::from(end != tensor.start), tensor.end);
        }
        if tensors.len() + gaps + usize::from(end != u64::MAX) > ROWS {
            return None;
        }
        let mut leaf = Self::with_ends(&[u64::MAX; ROWS], guard);
        let (mut row, mut end, mut phases) = (0, 0, 0);
        for tensor in tensors {
            // This ends the gap before the tensor, and is written over if there is none.
            leaf.ends[row] = tensor.start;
            row += usize::from(end != tensor.start);
            phases |= leaf.set(row, tensor);
            (row, end) = (row + 1, tensor.end);
        }
        leaf.phases = AtomicU64::new(phases);
        Some(leaf)
    }

    #[inline]
    fn with_ends(ends: &[u64; ROWS], guard: &Guard) -> Box<Self> {
        Box::write(
            guard.allocate(),
            Self {
                phases: AtomicU64::new(0),
                ends: *ends,
                stamps: array::from_fn(|_| AtomicU16::new(0)),
            },
        )
    }

    /// Writes a row, except for its phase, which it returns as that row's bits.
    #[inline]
    #[must_use]
    fn set(&mut self, row: usize, tensor: &Tensor) -> u64 {
        (self.ends[row], self.stamps[row]) = (tensor.end, AtomicU16::new(tensor.stamp));
        (tensor.phase as u64) << (row * PHASE_BITS)
    }
}

/// A leaf, with its phases as they were at one moment. A cell with no leaf is one gap.
#[derive(Clone, Copy)]
pub(super) struct Rows<'g> {
    leaf: Option<&'g Leaf>,
    phases: u64,
}

impl<'g> Rows<'g> {
    #[inline]
    pub(super) fn of(leaf: Option<&'g Leaf>) -> Self {
        // Acquire: pairs with the exchange in `change`, so a dropped tensor has its stamp.
        let phases = leaf.map_or(0, |leaf| leaf.phases.load(Acquire));
        Self { leaf, phases }
    }

    /// Stops changes in place, which a copy would lose, and returns the final phases.
    #[inline]
    pub(super) fn freeze(self) -> Self {
        if let Some(leaf) = self.leaf {
            // Relaxed: the load that follows sees every change before this one, and acquires it.
            leaf.phases.fetch_or(FROZEN, Relaxed);
        }
        Self::of(self.leaf)
    }

    #[inline]
    pub(super) fn is_frozen(self) -> bool {
        self.phases & FROZEN != 0
    }

    /// The row that contains `address`. Counting beats a binary search: it has no branch, and its
    /// first step touches every cache line at once.
    #[inline]
    pub(super) fn row_of(self, address: u64) -> usize {
        const STEP: usize = if ROWS < ROWS_PER_CACHE_LINE {
            ROWS
        } else {
            ROWS_PER_CACHE_LINE
        };
        let Some(leaf) = self.leaf else { return 0 };
        let is_past = |row: usize| usize::from(leaf.ends[row] <= address);
        let lines: usize = (1..ROWS.div_ceil(STEP))
            .map(|line| is_past(line * STEP - 1))
            .sum();
        let rows: usize = (0..STEP - 1).map(|row| is_past(lines * STEP + row)).sum();
        (lines * STEP + rows).min(ROWS - 1)
    }

    #[inline]
    pub(super) fn get(self, row: usize) -> Tensor {
        let Some(leaf) = self.leaf else {
            let start = if row == 0 { 0 } else { u64::MAX };
            return Tensor::new(start..u64::MAX, Phase::Gap);
        };
        Tensor {
            start: leaf.ends.get(row.wrapping_sub(1)).map_or(0, |end| *end),
            end: leaf.ends[row],
            phase: match self.phases >> (row * PHASE_BITS) & PHASE {
                0 => Phase::Gap,
                1 => Phase::New,
                2 => Phase::Claimed,
                _ => Phase::Dropped,
            },
            // Acquire: pairs with `change`. The stamp may be of a later release, whose clock we must see.
            stamp: leaf.stamps[row].load(Acquire),
        }
    }

    /// The row of the live tensor with these bounds.
    #[inline]
    pub(super) fn live_row(self, range: Range<u64>) -> Option<usize> {
        let row = self.row_of(range.start);
        let tensor = self.get(row);
        (tensor.range() == range && tensor.is_live()).then_some(row)
    }

    pub(super) fn tensors(self, rows: Range<usize>) -> impl DoubleEndedIterator<Item = Tensor> {
        rows.map(move |row| self.get(row))
            .filter(|tensor| !tensor.is_gap())
    }

    /// Gives a row the phase and stamp of `tensor`. False if any phase has changed since it was read.
    #[inline]
    #[must_use]
    pub(super) fn change(self, row: usize, tensor: &Tensor) -> bool {
        let Some(leaf) = self.leaf.filter(|_| !self.is_frozen()) else {
            return false;
        };
        if tensor.is_dropped() {
            // Release: see `get`.
            leaf.stamps[row].store(tensor.stamp, Release);
        }
        let shift = row * PHASE_BITS;
        let phases = self.phases & !(PHASE << shift) | (tensor.phase as u64) << shift;
        // SeqCst: releases the stamp to `of`, and precedes the load in the hints' `News::add`.
        (leaf.phases)
            .compare_exchange(self.phases, phases, SeqCst, Relaxed)
            .is_ok()
    }

    /// A copy of the leaf with `new` in place of the rows `old`, if there is one and that fits.
    #[inline]
    pub(super) fn spliced(
        self,
        old: Range<usize>,
        new: &[Tensor],
        guard: &Guard,
    ) -> Option<Box<Leaf>> {
        let (leaf, after) = (self.leaf?, old.start + new.len());
        let moved = ROWS.checked_sub(after.max(old.end))?;
        // Whatever does not fit must be unused.
        let last_end = match new.last() {
            Some(last) if moved == 0 => last.end,
            _ => leaf.ends[old.end + moved - 1],
        };
        if last_end != u64::MAX {
            return None;
        }
        let mut phases = self.phases & ((1 << (old.start * PHASE_BITS)) - 1)
            | (self.phases & !FROZEN) >> (old.end * PHASE_BITS) << (after * PHASE_BITS);
        let mut copy = Leaf::with_ends(&leaf.ends, guard);
        copy.ends[after..][..moved].copy_from_slice(&leaf.ends[old.end..][..moved]);
        copy.ends[after + moved..].fill(u64::MAX);
        // Only a dropped tensor has both bits set, and only its stamp is worth copying.
        let mut dropped = phases & phases >> 1 & LOW_BITS;
        while dropped != 0 {
            let row = dropped.trailing_zeros() as usize / PHASE_BITS;
            let source = if row < after {
                row
            } else {
                row - after + old.end
            };
            // Relaxed: the final phases have been acquired, and with them these stamps.
            copy.stamps[row] = AtomicU16::new(leaf.stamps[source].load(Relaxed));
            dropped &= dropped - 1;
        }
        for (row, tensor) in (old.start..).zip(new) {
            phases |= copy.set(row, tensor);
        }
        copy.phases = AtomicU64::new(phases);
        Some(copy)
    }
}
