//! Whether the job's data repays packing at all.

use crate::tuning::TUNING;

/// Packing goes in trials, and rests after one that saved next to nothing.
#[derive(Default)]
pub struct Payoff {
    evictions: usize,
    bytes: u64,
    saved: u64,
    /// Evictions until the next trial.
    rest: usize,
}

impl Payoff {
    /// Counts an eviction of the trial, in a job of `pages`.
    pub fn note_packed(&mut self, bytes: u64, saved: u64, pages: usize) {
        self.evictions += 1;
        self.bytes += bytes;
        self.saved += saved;
        if self.evictions >= TUNING.trial_evictions_per_page * pages {
            let has_failed = self.saved < self.bytes / TUNING.least_saving_divisor;
            *self = Self {
                rest: if has_failed {
                    TUNING.rest_factor * self.evictions
                } else {
                    0
                },
                ..Self::default()
            };
        }
    }

    /// Counts an eviction that took the plain way.
    pub fn note_plain(&mut self) {
        self.rest = self.rest.saturating_sub(1);
    }

    /// Whether to leave pages as they are for now.
    pub fn is_resting(&self) -> bool {
        self.rest > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packed_of_3400(saved: u64) -> usize {
        let mut payoff = Payoff::default();
        let is_packed = |_: &usize| {
            let is_resting = payoff.is_resting();
            if is_resting {
                payoff.note_plain();
            } else {
                payoff.note_packed(100, saved, 50);
            }
            !is_resting
        };
        (0..3400).filter(is_packed).count()
    }

    #[test]
    fn rests_only_when_next_to_nothing_is_saved() {
        assert_eq!(packed_of_3400(2), 200);
        assert_eq!(packed_of_3400(4), 3400);
    }
}
