//! Which memory holds addresses, so that a launch also gets the blocks it reaches through them.
//!
//! An address gets into memory by a copy, which the engine sees, or from a kernel that was given it.
//! [`Habits`] learns which kernels do that, and [`Tables`] records the outcome of both.

mod habits;

pub use habits::{Habits, Position};

use alloc::{collections::BTreeMap, vec::Vec};
use core::ops::Range;

use crate::disjoint;

/// Past this many, a guess is replaced by reading the memory.
const MOST_GUESSES: usize = 32;

/// The addresses that a stretch of memory holds: one for each block that it points into.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Targets {
    /// These were read from it.
    Known(Vec<u64>),
    /// At most these.
    Guessed(Vec<u64>),
    /// Any; it must be read before a kernel uses it.
    Unknown,
}

impl Targets {
    /// The addresses, if any are on record.
    pub fn addresses(&self) -> &[u64] {
        match self {
            Self::Known(addresses) | Self::Guessed(addresses) => addresses,
            Self::Unknown => &[],
        }
    }

    /// At most `addresses`; or any, if those are too many to be worth fetching on a guess.
    pub fn guess(addresses: impl IntoIterator<Item = u64>) -> Self {
        let mut distinct = Vec::new();
        for address in addresses {
            match distinct.binary_search(&address) {
                Ok(_) => {}
                Err(_) if distinct.len() == MOST_GUESSES => return Self::Unknown,
                Err(index) => distinct.insert(index, address),
            }
        }
        Self::Guessed(distinct)
    }

    fn merged(self, other: &Self) -> Self {
        if self == Self::Unknown || *other == Self::Unknown {
            return Self::Unknown;
        }
        Self::guess(self.addresses().iter().chain(other.addresses()).copied())
    }
}

/// Orders changes, so that a scan does not erase what was written while it ran.
pub type Stamp = u64;

#[derive(Clone)]
struct Table {
    end: u64,
    targets: Targets,
    stamp: Stamp,
}

/// Every stretch of memory that may hold addresses. Memory not on record holds none.
#[derive(Default)]
pub struct Tables {
    /// By start; no two overlap.
    tables: BTreeMap<u64, Table>,
    stamp: Stamp,
}

impl Tables {
    /// Whether any table overlaps `range`.
    #[inline]
    pub fn any_in(&self, range: &Range<u64>) -> bool {
        !self.tables.is_empty() && self.overlapping(range).next().is_some()
    }

    /// The tables that overlap `range`, last first.
    pub fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = (Range<u64>, &Targets)> {
        disjoint::overlapping(&self.tables, range, |table| table.end)
            .map(|(start, table)| (start..table.end, &table.targets))
    }

    /// Notes that `range` may hold `targets`, besides whatever it held.
    pub fn add(&mut self, mut range: Range<u64>, targets: Targets) {
        let mut targets = match targets {
            Targets::Known(none) | Targets::Guessed(none) if none.is_empty() => return,
            _ if range.is_empty() => return,
            other => other,
        };
        for (start, table) in self.take_overlapping(&range) {
            targets = targets.merged(&table.targets);
            range = range.start.min(start)..range.end.max(table.end);
        }
        self.stamp += 1;
        self.tables.insert(
            range.start,
            Table {
                end: range.end,
                targets,
                stamp: self.stamp,
            },
        );
    }

    /// Notes that `range` was overwritten, freed or given to a new tensor.
    pub fn clear(&mut self, range: &Range<u64>) {
        self.clear_up_to(range, self.stamp);
    }

    /// The stamp of the latest change.
    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// Like [`Tables::clear`], but keeps what was added after `stamp`.
    pub fn clear_up_to(&mut self, range: &Range<u64>, stamp: Stamp) {
        for (start, table) in self.take_overlapping(range) {
            let (has_head, has_tail) = (start < range.start, table.end > range.end);
            // Splitting a long list at each small write would copy it over and over.
            let is_costly = has_head && has_tail && table.targets.addresses().len() > MOST_GUESSES;
            if table.stamp > stamp || is_costly {
                self.tables.insert(start, table);
                continue;
            }
            if has_head {
                self.tables.insert(
                    start,
                    Table {
                        end: range.start,
                        ..table.clone()
                    },
                );
            }
            if has_tail {
                self.tables.insert(range.end, table);
            }
        }
    }

    /// What a copy of `range` holds; `None` if no address.
    pub fn copy_of(&self, range: &Range<u64>) -> Option<Targets> {
        let mut tables = self.overlapping(range).map(|(_, targets)| targets);
        let first = tables.next()?.clone();
        Some(tables.fold(first, Targets::merged))
    }

    fn take_overlapping(&mut self, range: &Range<u64>) -> Vec<(u64, Table)> {
        let starts: Vec<u64> = self
            .overlapping(range)
            .map(|(range, _)| range.start)
            .collect();
        starts
            .into_iter()
            .filter_map(|start| self.tables.remove_entry(&start))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Targets::*, *};
    use alloc::vec;

    fn all(tables: &Tables) -> Vec<(Range<u64>, Targets)> {
        tables
            .overlapping(&(0..u64::MAX))
            .map(|(range, targets)| (range, targets.clone()))
            .collect()
    }

    #[test]
    fn overlapping_writes_keep_both_sets_of_targets() {
        let mut tables = Tables::default();
        tables.add(0..16, Known(vec![7]));
        tables.add(8..32, Known(vec![5, 7]));
        tables.add(32..40, Known(vec![]));
        assert_eq!(all(&tables), [(0..32, Guessed(vec![5, 7]))]);
        assert_eq!(tables.copy_of(&(24..64)), Some(Guessed(vec![5, 7])));
        assert_eq!(tables.copy_of(&(32..64)), None);
    }

    #[test]
    fn a_buffer_written_for_ever_is_read_again_instead_of_growing() {
        let mut tables = Tables::default();
        (0..1000).for_each(|address| tables.add(0..8, Guessed(vec![address])));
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
        tables.add(8..16, Guessed(vec![3]));
        tables.clear_up_to(&(0..16), scan_began);
        assert_eq!(all(&tables), [(8..16, Guessed(vec![3]))]);
    }
}
