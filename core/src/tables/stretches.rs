//! Stretches of memory, each with the blocks that it points into.

use alloc::{collections::BTreeMap, vec::Vec};
use core::ops::Range;

use crate::disjoint;

/// Past this many, a guess is replaced by reading the memory.
const MOST_GUESSES: usize = 32;

/// The addresses that a stretch of memory holds, as a range for each block that it points into. A
/// range, since the block may later be carved into several.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Targets {
    /// These were read from it.
    Known(Vec<Range<u64>>),
    /// At most these.
    Guessed(Vec<Range<u64>>),
    /// Any; it must be read before a kernel uses it.
    Unknown,
}

impl Targets {
    /// The addresses, if any are on record.
    pub fn ranges(&self) -> &[Range<u64>] {
        match self {
            Self::Known(ranges) | Self::Guessed(ranges) => ranges,
            Self::Unknown => &[],
        }
    }

    /// At most `ranges`; or any, if those are too many to be worth fetching on a guess.
    pub fn guess(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        let mut distinct: Vec<Range<u64>> = Vec::new();
        for range in ranges {
            match distinct.binary_search_by_key(&(range.start, range.end), |it| (it.start, it.end))
            {
                Ok(_) => {}
                Err(_) if distinct.len() == MOST_GUESSES => return Self::Unknown,
                Err(index) => distinct.insert(index, range),
            }
        }
        Self::Guessed(distinct)
    }

    fn merged(self, other: &Self) -> Self {
        if self == Self::Unknown || *other == Self::Unknown {
            return Self::Unknown;
        }
        Self::guess(self.ranges().iter().chain(other.ranges()).cloned())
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
pub(super) struct Stretches {
    /// By start; no two overlap.
    tables: BTreeMap<u64, Table>,
}

impl Stretches {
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
    pub fn add(&mut self, mut range: Range<u64>, targets: Targets, stamp: Stamp) {
        let mut targets = match targets {
            Targets::Known(none) | Targets::Guessed(none) if none.is_empty() => return,
            _ if range.is_empty() => return,
            other => other,
        };
        // A kernel that is launched on the same blocks again brings no news.
        if let Some(table) = self.tables.get_mut(&range.start)
            && table.end == range.end
            && matches!(targets, Targets::Guessed(_))
            && table.targets == targets
        {
            table.stamp = stamp;
            return;
        }
        for (start, table) in self.take_overlapping(&range) {
            targets = targets.merged(&table.targets);
            range = range.start.min(start)..range.end.max(table.end);
        }
        self.tables.insert(
            range.start,
            Table {
                end: range.end,
                targets,
                stamp,
            },
        );
    }

    /// Forgets what `range` held, except for what was added after `stamp`.
    pub fn clear_up_to(&mut self, range: &Range<u64>, stamp: Stamp) {
        for (start, table) in self.take_overlapping(range) {
            let (has_head, has_tail) = (start < range.start, table.end > range.end);
            // Splitting a long list at each small write would copy it over and over.
            let is_costly = has_head && has_tail && table.targets.ranges().len() > MOST_GUESSES;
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
