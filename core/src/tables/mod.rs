//! Which memory holds addresses, so that a launch also gets the blocks it reaches through them.
//!
//! An address gets into memory by a copy, which the engine sees, or from a kernel that was given it.
//! [`Habits`] learns which kernels do that, and [`Tables`] records the outcome of both.

mod habits;
mod stretches;

pub use habits::{Habits, Position};
pub use stretches::{Stamp, Targets};

use alloc::{sync::Arc, vec::Vec};
use core::ops::Range;

use rangemap::RangeMap;

use crate::reach::Clues;
use stretches::Stretches;

/// Every stretch of memory that may hold addresses. Memory not on record holds none.
#[derive(Default)]
pub struct Tables {
    found: Stretches,
    /// What custom kernels could have written since the memory was last read, whatever their habits.
    suspected: Stretches,
    /// From uploads and close readings. A kernel may have changed the memory since.
    clues: RangeMap<u64, (Arc<Clues>, Stamp)>,
    stamp: Stamp,
}

/// What a copy takes from one record to the same or another.
#[derive(Default)]
pub struct Copied {
    found: Option<Targets>,
    suspected: Option<Targets>,
    clues: Vec<(Range<u64>, Arc<Clues>)>,
}

impl Tables {
    /// Whether any table overlaps `range`.
    #[inline]
    pub fn any_in(&self, range: &Range<u64>) -> bool {
        self.found.any_in(range)
    }

    /// The tables that overlap `range`, last first.
    pub fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = (Range<u64>, &Targets)> {
        self.found.overlapping(range)
    }

    /// Notes that `range` may hold `targets`, besides whatever it held.
    pub fn add(&mut self, range: Range<u64>, targets: Targets) {
        self.stamp += 1;
        self.found.add(range, targets, self.stamp);
    }

    /// Notes that a custom kernel was given `blocks`, so `holder` may now point at the others.
    pub fn suspect(&mut self, holder: &Range<u64>, blocks: &[Range<u64>]) {
        self.stamp += 1;
        let others = blocks.iter().filter(|&other| other != holder).cloned();
        (self.suspected).add(holder.clone(), Targets::guess(others), self.stamp);
    }

    /// What `range` is suspected of pointing at.
    pub fn suspicions(&self, range: &Range<u64>) -> Option<Targets> {
        self.suspected.copy_of(range)
    }

    /// Replaces the clues of a range that is not empty by those that it held at `stamp`. Later
    /// ones stay.
    pub fn set_clues(&mut self, range: Range<u64>, clues: Option<Clues>, stamp: Stamp) {
        let later = (self.clues.overlapping(&range)).filter(|(_, (_, at))| *at > stamp);
        let later = Vec::from_iter(later.map(|(part, kept)| (part.clone(), kept.clone())));
        match clues {
            Some(clues) => self.clues.insert(range, (Arc::new(clues), stamp)),
            None => self.clues.remove(range),
        }
        self.clues.extend(later);
    }

    /// The clues that were found in `range`.
    pub fn clues_in(&self, range: &Range<u64>) -> impl Iterator<Item = &Clues> {
        self.clues
            .overlapping(range.clone())
            .map(|(_, (it, _))| &**it)
    }

    /// Notes that `range` was overwritten, freed or given to a new tensor.
    pub fn clear(&mut self, range: &Range<u64>) {
        self.clear_up_to(range, self.stamp);
        if !range.is_empty() && self.clues.overlaps(range) {
            self.clues.remove(range.clone());
        }
    }

    /// The stamp of the latest change.
    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// Notes that `range` has been searched, and keeps only what was added after `stamp`.
    pub fn clear_up_to(&mut self, range: &Range<u64>, stamp: Stamp) {
        self.found.clear_up_to(range, stamp);
        self.suspected.clear_up_to(range, stamp);
    }

    /// What a copy of `from` holds, if it begins at `to`.
    pub fn read(&self, from: &Range<u64>, to: &Range<u64>) -> Copied {
        let clues = self
            .clues
            .overlapping(from.clone())
            .map(|(range, (clues, _))| {
                let moved = |at: u64| (to.start + at.saturating_sub(from.start)).min(to.end);
                (moved(range.start)..moved(range.end), clues.clone())
            });
        Copied {
            found: self.found.copy_of(from),
            suspected: self.suspected.copy_of(from),
            clues: clues.filter(|(range, _)| !range.is_empty()).collect(),
        }
    }

    /// Notes that `to` was written; all of it if `is_dense`.
    pub fn write(&mut self, to: &Range<u64>, copied: Copied, is_dense: bool) {
        if is_dense {
            self.clear(to);
        }
        self.stamp += 1;
        let Copied {
            found,
            suspected,
            clues,
        } = copied;
        for (stretches, targets) in [(&mut self.found, found), (&mut self.suspected, suspected)] {
            if let Some(targets) = targets {
                stretches.add(to.clone(), targets, self.stamp);
            }
        }
        let stamp = self.stamp;
        (self.clues).extend(clues.into_iter().map(|(range, it)| (range, (it, stamp))));
    }
}

#[cfg(test)]
#[expect(
    clippy::single_range_in_vec_init,
    reason = "targets are lists of ranges"
)]
mod tests {
    use super::{Targets::*, *};
    use alloc::vec;

    fn copy(tables: &mut Tables, from: Range<u64>, to: Range<u64>) {
        tables.write(&to, tables.read(&from, &to), true);
    }

    fn all(tables: &Tables) -> Vec<(Range<u64>, Targets)> {
        tables
            .overlapping(&(0..u64::MAX))
            .map(|(range, targets)| (range, targets.clone()))
            .collect()
    }

    #[test]
    fn overlapping_writes_keep_both_sets_of_targets() {
        let mut tables = Tables::default();
        tables.add(0..16, Known(vec![7..8]));
        tables.add(8..32, Known(vec![5..6, 7..8]));
        tables.add(32..40, Known(vec![]));
        copy(&mut tables, 24..64, 100..140);
        copy(&mut tables, 32..64, 200..232);
        let both = Guessed(vec![5..6, 7..8]);
        assert_eq!(all(&tables), [(100..140, both.clone()), (0..32, both)]);
    }

    #[test]
    fn a_buffer_written_for_ever_is_read_again_instead_of_growing() {
        let mut tables = Tables::default();
        (0..1000).for_each(|address| tables.add(0..8, Guessed(vec![address..address + 1])));
        assert_eq!(all(&tables), [(0..8, Unknown)]);
    }

    #[test]
    fn clearing_the_middle_keeps_both_ends() {
        let mut tables = Tables::default();
        tables.add(0..64, Unknown);
        tables.clear(&(16..24));
        assert_eq!(all(&tables), [(24..64, Unknown), (0..16, Unknown)]);
    }

    #[test]
    fn a_scan_does_not_erase_a_later_write() {
        let mut tables = Tables::default();
        tables.add(0..8, Unknown);
        let scan_began = tables.stamp();
        tables.add(8..16, Guessed(vec![3..4]));
        tables.clear_up_to(&(0..16), scan_began);
        assert_eq!(all(&tables), [(8..16, Guessed(vec![3..4]))]);
    }

    #[test]
    fn a_suspicion_follows_copies_until_the_memory_is_searched() {
        let mut tables = Tables::default();
        tables.suspect(&(0..8), &[0..8, 64..128]);
        copy(&mut tables, 0..8, 16..24);
        tables.clear_up_to(&(0..8), tables.stamp());
        assert_eq!(tables.suspicions(&(0..8)), None);
        assert_eq!(tables.suspicions(&(16..24)), Some(Guessed(vec![64..128])));
    }
}
