//! How much of the card is better spent on packed pages, found by trying.
//!
//! A larger shelf keeps more off the link, but has more pages move. Which counts for more depends on
//! how the job reuses its memory, so a size is kept only if the job has run faster with it.

use core::time::Duration;

use crate::tuning::TUNING;

/// Some whole periods of the job.
#[derive(Clone, Copy, Default)]
struct Window {
    operations: u64,
    time: Duration,
    /// The part of it that paging has cost.
    lost: Duration,
}

impl Window {
    fn per_operation(&self, time: Duration) -> f64 {
        time.as_secs_f64() / self.operations.max(1) as f64
    }
}

#[derive(Clone, Copy, Default)]
enum Stage {
    /// Measuring the size that is kept.
    #[default]
    Kept,
    /// The job is getting used to the size on trial.
    Settling(Window),
    /// Measuring that size against the last window of the one kept.
    Trying(Window),
}

/// A search for the best size, which counts in steps from zero.
#[derive(Default)]
pub struct Trials {
    kept: usize,
    size: usize,
    stage: Stage,
    window: Window,
    /// The operation at which the window may end.
    period_end: u64,
    is_shrinking: bool,
    /// Windows until the next trial, and as many as followed the last one that failed.
    rest: (u32, u32),
}

impl Trials {
    /// The size for now.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Time has passed, and paging has cost the job `lost`.
    pub fn pass(&mut self, time: Duration, lost: Duration) {
        self.window.time += time;
        self.window.lost += lost;
        // A size that leaves the job too few frames can be very slow.
        if let Stage::Settling(kept) | Stage::Trying(kept) = self.stage
            && self.window.lost > 2 * kept.time
        {
            self.fail();
        }
    }

    /// Counts an operation of a job with this `period`. `may_pay` says whether to try a larger size.
    pub fn count(&mut self, period: u64, may_pay: impl FnOnce() -> bool) {
        self.window.operations += 1;
        if self.window.operations < self.period_end {
            return;
        } else if self.window.time < TUNING.shelf_trial {
            return self.period_end += period.max(1);
        }
        let window = core::mem::take(&mut self.window);
        self.period_end = period;
        let least_gain = window.per_operation(window.time / TUNING.shelf_gain_divisor);
        let lost = window.per_operation(window.lost);
        match self.stage {
            Stage::Settling(kept) => return self.stage = Stage::Trying(kept),
            // When in doubt, the smaller size wins.
            Stage::Trying(kept) => match kept.per_operation(kept.lost) - lost {
                gain if gain > least_gain || (self.is_shrinking && gain > -least_gain / 2.0) => {
                    (self.kept, self.rest, self.stage) = (self.size, (0, 0), Stage::Kept)
                }
                _ => return self.fail(),
            },
            Stage::Kept if self.rest.0 > 0 => return self.rest.0 -= 1,
            Stage::Kept => {}
        }
        let may_grow = self.kept < TUNING.shelf_steps && lost > 2.0 * least_gain && may_pay();
        self.is_shrinking = self.kept > 0 && (self.is_shrinking || !may_grow);
        if self.is_shrinking || may_grow {
            self.size = if self.is_shrinking {
                self.kept - 1
            } else {
                self.kept + 1
            };
            self.stage = Stage::Settling(window);
        }
    }

    fn fail(&mut self) {
        let rest = (2 * self.rest.1).clamp(2, TUNING.longest_shelf_rest);
        (self.size, self.stage, self.rest) = (self.kept, Stage::Kept, (rest, rest));
        self.is_shrinking = !self.is_shrinking;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs steps that wait for so many milliseconds at each size, and counts those at each.
    fn steps_by_size(trials: &mut Trials, waits: [u64; 5], may_pay: bool) -> [usize; 5] {
        let mut steps = [0; 5];
        for _ in 0..1000 {
            steps[trials.size()] += 1;
            for _ in 0..10 {
                let lost = Duration::from_millis(waits[trials.size()]) / 10;
                trials.pass(lost + Duration::from_millis(100), lost);
                trials.count(10, || may_pay);
            }
        }
        steps
    }

    #[test]
    fn settles_on_the_best_size_and_follows_the_job() {
        let trials = &mut Trials::default();
        assert!(steps_by_size(trials, [900, 600, 300, 500, 900], true)[2] > 950);
        assert!(steps_by_size(trials, [0; 5], true)[0] > 500);
    }

    #[test]
    fn a_size_that_does_harm_is_seldom_tried_and_a_hopeless_one_never() {
        let steps = |waits, may_pay| steps_by_size(&mut Trials::default(), waits, may_pay)[0];
        assert!(steps([500, 90_000, 0, 0, 0], true) > 985);
        assert_eq!(steps([500, 0, 0, 0, 0], false), 1000);
        assert_eq!(steps([10, 0, 0, 0, 0], true), 1000);
    }
}
