//! The time that each kernel, each block and each kind of data cost in one simulation.

use std::cmp::Reverse;
use std::hash::Hash;
use std::ops::AddAssign;

use rustc_hash::FxHashMap;

use crate::simulate::{Age, Event, Missing, Work};

/// Some operations. Times are in nanoseconds.
#[derive(Clone, Copy)]
pub struct Cost {
    pub count: u64,
    /// What they would take with all the memory they want.
    pub running: u64,
    /// What waiting for pages, and working across the link, adds to that.
    pub lost: u64,
    pub last: Work,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        *self = Self {
            count: self.count + other.count,
            running: self.running.saturating_add(other.running),
            lost: self.lost.saturating_add(other.lost),
            last: other.last,
        }
    }
}

/// Why an operation lost time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cause {
    /// It waited for a block of this age.
    Waiting(Age),
    /// It needed more than the budget at once.
    AcrossTheLink,
}

#[derive(Default)]
pub struct Costs {
    pub by_work: FxHashMap<Work, Cost>,
    /// These two have only the operations that lost time.
    pub by_block: FxHashMap<Missing, Cost>,
    pub by_cause: FxHashMap<Cause, Cost>,
}

impl Costs {
    pub fn add(&mut self, event: &Event<'_>) {
        let Event::Operation {
            work,
            start,
            end,
            stall,
            across_the_link,
            missing,
        } = *event
        else {
            return;
        };
        let cost = Cost {
            count: 1,
            running: (end - start).saturating_sub(across_the_link),
            lost: stall.saturating_add(across_the_link),
            last: work,
        };
        charge(&mut self.by_work, work, cost);
        if let Some(block) = missing.filter(|_| cost.lost > 0) {
            let cause = match across_the_link {
                0 => Cause::Waiting(block.age),
                _ => Cause::AcrossTheLink,
            };
            charge(&mut self.by_block, block, cost);
            charge(&mut self.by_cause, cause, cost);
        }
    }
}

pub fn charge<Key: Hash + Eq>(costs: &mut FxHashMap<Key, Cost>, key: Key, cost: Cost) {
    (costs.entry(key).and_modify(|total| *total += cost)).or_insert(cost);
}

/// Those that lost most first, then those that ran longest. The key settles ties.
pub fn ranked<Key: Ord + Copy>(
    costs: &FxHashMap<Key, Cost>,
) -> impl Iterator<Item = (Key, Cost)> + use<Key> {
    let mut rows = Vec::from_iter(costs.iter().map(|(&key, &cost)| (key, cost)));
    rows.sort_unstable_by_key(|&(key, cost)| (Reverse((cost.lost, cost.running)), key));
    rows.into_iter()
}
