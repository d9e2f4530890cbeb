//! Which piece leaves next: a dead one, or else the one that the forecast needs last.

use alloc::{collections::BTreeMap, vec::Vec};
use core::ops::Range;

use super::pieces::{CHUNK, Piece};
use crate::forecast::{Fate, Forecast, Outlook};
use crate::tuning::TUNING;

/// Tells whether a piece may lose its contents, given the number of its last operation.
pub trait IsDead: Fn(&Range<u64>, u64) -> bool {}
impl<F: Fn(&Range<u64>, u64) -> bool> IsDead for F {}

/// The pieces on the device, at one moment.
pub(super) struct Candidates<'a> {
    pub resident: &'a BTreeMap<u64, Piece>,
    pub in_flight: &'a BTreeMap<u64, u64>,
    pub clock: u64,
}

#[derive(Default)]
pub(super) struct Victims {
    /// The distance of each piece's next use, and its start. The best victim is last.
    ranked: Vec<(u64, u64)>,
    ranked_at: u64,
    outlook: Outlook,
}

impl Victims {
    /// A piece outside the window, with the number of its last operation.
    pub fn next(
        &mut self,
        now: &Candidates<'_>,
        forecast: &mut Forecast,
        is_dead: &impl IsDead,
    ) -> Option<(Range<u64>, u64)> {
        let is_fresh = now.clock - self.ranked_at < TUNING.ranking_operations;
        is_fresh.then(|| self.pop(now)).flatten().or_else(|| {
            self.rank(now, forecast, is_dead);
            self.pop(now)
        })
    }

    fn pop(&mut self, now: &Candidates<'_>) -> Option<(Range<u64>, u64)> {
        while let Some((_, start)) = self.ranked.pop() {
            if let Some(piece) = now.resident.get(&start)
                && piece.touched_at <= self.ranked_at
                && !piece.is_in_window(now.in_flight)
            {
                return Some((start..piece.end, piece.last_operation));
            }
        }
        None
    }

    fn rank(&mut self, now: &Candidates<'_>, forecast: &mut Forecast, is_dead: &impl IsDead) {
        forecast.predict(&mut self.outlook);
        let outlook = &self.outlook;
        let idle = || (now.resident.iter()).filter(|(_, piece)| !piece.is_in_window(now.in_flight));
        let starts: Vec<u64> = idle().map(|(&start, _)| start).collect();
        let mut nearest = alloc::vec![u64::MAX; starts.len()];
        for (block, fate) in &outlook.blocks {
            let first = starts.partition_point(|&start| start < block.start / CHUNK * CHUNK);
            let count = starts[first..].partition_point(|&start| start < block.end);
            for distance in &mut nearest[first..first + count] {
                *distance = fate.distance().min(*distance);
            }
        }
        let rank = |((&start, piece), nearest): ((&u64, &Piece), u64)| match nearest {
            _ if is_dead(&(start..piece.end), piece.last_operation) => (u64::MAX, start),
            u64::MAX => (
                Fate::by_idleness(now.clock - piece.touched_at).distance(),
                start,
            ),
            _ => (nearest, start),
        };
        let mut ranked: Vec<_> = idle().zip(nearest).map(rank).collect();
        ranked.sort_unstable();
        (self.ranked, self.ranked_at) = (ranked, now.clock);
    }
}
