//! The time that each kernel and each block cost in one simulation.

use std::cmp::Reverse;
use std::collections::HashMap;

use crate::simulate::{Event, Work};

/// An address in the trace, and a size.
pub type Block = (u64, u64);

/// The operations charged to a kernel or a block. Times are in nanoseconds.
#[derive(Clone, Copy)]
pub struct Cost {
    pub count: u64,
    pub running: u64,
    pub stalled: u64,
    pub last: Work,
}

#[derive(Default)]
pub struct Costs {
    pub by_work: HashMap<Work, Cost>,
    /// Only the operations that waited for the block.
    pub by_block: HashMap<Block, Cost>,
}

impl Costs {
    pub fn add(&mut self, event: &Event<'_>) {
        let Event::Operation {
            work,
            start,
            end,
            stall,
            missing,
        } = *event
        else {
            return;
        };
        let one = Cost {
            count: 1,
            running: end - start,
            stalled: stall,
            last: work,
        };
        let charge = |cost: &mut Cost| {
            cost.count += 1;
            cost.running += one.running;
            cost.stalled += stall;
            cost.last = work;
        };
        self.by_work.entry(work).and_modify(charge).or_insert(one);
        if let Some(block) = missing.filter(|_| stall > 0) {
            self.by_block.entry(block).and_modify(charge).or_insert(one);
        }
    }
}

/// Those that stalled longest first, then those that ran longest. The key settles ties.
pub fn ranked<Key: Ord + Copy>(costs: &HashMap<Key, Cost>) -> impl Iterator<Item = (&Key, &Cost)> {
    let mut rows = Vec::from_iter(costs);
    rows.sort_unstable_by_key(|&(&key, cost)| (Reverse((cost.stalled, cost.running)), key));
    rows.into_iter()
}
