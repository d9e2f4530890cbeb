//! Integers that lead from one block's address into another block.

use alloc::vec::Vec;
use core::ops::Range;

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use crate::epoch::Guard;
use crate::tables::Position;
use crate::tracker::{Block, Kind, Tracker};

/// An offset counts elements of one of these sizes.
pub(super) const SCALES: [i64; 5] = [1, 2, 4, 8, 16];
/// No two blocks are further apart than this.
pub(super) const LARGEST_OFFSET: u64 = 1 << 44;
/// A kernel with more pointers than this is given its blocks one by one, so later ones are no bases.
const MOST_BASES: usize = 16;

/// Some bytes of a kernel's arguments, read as a number.
#[derive(Clone, Copy)]
pub struct Integer {
    /// A small number: the same for these bytes in every launch, and for no others.
    pub key: u32,
    /// Sign-extended.
    pub value: i64,
}

/// Which of one kernel's integer arguments may be offsets from which of its pointers.
///
/// A size or a seed can look like an offset in any one launch. But an offset leads into a block in
/// use every time, so a pairing is ruled out the first time that it does not.
#[derive(Default)]
pub struct Offsets {
    /// For each pointer and each integer's key, a bit for each of the [`SCALES`].
    ruled_out: HashMap<Position, Vec<u8>, FxBuildHasher>,
}

impl Offsets {
    /// Visits the other blocks that `integers` lead to from `pointers`. With `is_deferred` the
    /// kernel runs later, as in a graph, so a dropped block counts and nothing is ruled out.
    pub fn follow(
        &mut self,
        tracker: &Tracker,
        pointers: impl Iterator<Item = (Position, u64)>,
        integers: &[Integer],
        is_deferred: bool,
        guard: &Guard,
        mut visit: impl FnMut(Position, Block),
    ) {
        let keys = integers.iter().map(|it| it.key as usize + 1).max();
        let Some(keys) = keys else { return };
        for (position, base) in pointers.take(MOST_BASES) {
            let (own, mut visited) = (own_range(tracker, base, guard), 0..0);
            let by_key = self.ruled_out.entry(position).or_default();
            by_key.resize(keys.max(by_key.len()), 0);
            let possible = integers
                .iter()
                .filter(|integer| integer.value.unsigned_abs() < LARGEST_OFFSET);
            for integer in possible {
                let ruled_out = &mut by_key[integer.key as usize];
                let scaled = |scale| base.wrapping_add_signed(integer.value * scale);
                let [nearest, .., furthest] = SCALES.map(scaled);
                let holds_all =
                    |block: &Range<u64>| block.contains(&nearest) && block.contains(&furthest);
                if *ruled_out == (1 << SCALES.len()) - 1 || holds_all(&own) || holds_all(&visited) {
                    continue;
                }
                for (bit, target) in SCALES.map(scaled).into_iter().enumerate() {
                    if *ruled_out >> bit & 1 != 0
                        || own.contains(&target)
                        || visited.contains(&target)
                    {
                        continue;
                    }
                    let counts =
                        |it: &Block| it.is_in_use() || is_deferred && it.kind == Kind::Dropped;
                    match tracker.resolve(target, guard).filter(counts) {
                        Some(block) => {
                            visited = block.range.clone();
                            visit(position, block);
                        }
                        None => *ruled_out |= u8::from(!is_deferred) << bit,
                    }
                }
            }
        }
    }
}

/// Where an offset from `base` can lead without leaving its block.
pub(super) fn own_range(tracker: &Tracker, base: u64, guard: &Guard) -> Range<u64> {
    (tracker.resolve(base, guard)).map_or(0..0, |block| block.range)
}
