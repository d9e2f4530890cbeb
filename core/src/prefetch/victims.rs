//! Which piece leaves next: a dead one, or else the one that the forecast needs last.

use alloc::vec::Vec;
use core::ops::Range;

use super::{IsDead, Prefetcher, pieces::CHUNK};
use crate::forecast::{Fate, Outlook};

/// A ranking looks at every piece, so it serves this many operations.
const RANKING_LIFE: u64 = 16;

#[derive(Default)]
pub(super) struct Victims {
    /// The distance of each piece's next use, and its start. The best victim is last.
    ranked: Vec<(u64, u64)>,
    ranked_at: u64,
    outlook: Outlook,
}

impl Prefetcher {
    /// A piece outside the window, with the number of its last operation.
    pub(super) fn next_victim(&mut self, is_dead: &impl IsDead) -> Option<(Range<u64>, u64)> {
        let is_fresh = self.clock - self.victims.ranked_at < RANKING_LIFE;
        is_fresh.then(|| self.pop_victim()).flatten().or_else(|| {
            self.rank(is_dead);
            self.pop_victim()
        })
    }

    fn pop_victim(&mut self) -> Option<(Range<u64>, u64)> {
        while let Some((_, start)) = self.victims.ranked.pop() {
            if let Some(piece) = self.resident.get(&start)
                && piece.touched_at <= self.victims.ranked_at
                && !self.is_in_window(piece)
            {
                return Some((start..piece.end, piece.last_operation));
            }
        }
        None
    }

    fn rank(&mut self, is_dead: &impl IsDead) {
        self.forecast.predict(&mut self.victims.outlook);
        let outlook = &self.victims.outlook;
        let idle = || (self.resident.iter()).filter(|(_, piece)| !self.is_in_window(piece));
        let starts: Vec<u64> = idle().map(|(&start, _)| start).collect();
        let mut nearest = alloc::vec![u64::MAX; starts.len()];
        for (block, fate) in &outlook.blocks {
            let first = starts.partition_point(|&start| start < block.start / CHUNK * CHUNK);
            let count = starts[first..].partition_point(|&start| start < block.end);
            for distance in &mut nearest[first..first + count] {
                *distance = fate.distance().min(*distance);
            }
        }
        let rank = |((&start, piece), nearest): ((&u64, &super::Piece), u64)| match nearest {
            _ if is_dead(&(start..piece.end), piece.last_operation) => (u64::MAX, start),
            u64::MAX => (
                Fate::by_idleness(self.clock - piece.touched_at).distance(),
                start,
            ),
            _ => (nearest, start),
        };
        let mut ranked: Vec<_> = idle().zip(nearest).map(rank).collect();
        ranked.sort_unstable();
        (self.victims.ranked, self.victims.ranked_at) = (ranked, self.clock);
    }
}
