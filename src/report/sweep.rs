//! The program's time under a range of budgets.

use std::ops::{Range, RangeInclusive};

use anyhow::{Result, ensure};
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::simulate::{Event, Outcome, Speeds, Trace};

/// More than any trace may allocate.
const UNLIMITED: u64 = 1 << 50;
/// The budgets tried are these tenths of the peak.
const TENTHS: RangeInclusive<u64> = 2..=9;
/// One with no limit, one for each tenth, and one for a budget of the user's.
pub const MOST_REPLAYS: usize = (*TENTHS.end() - *TENTHS.start()) as usize + 3;
/// The suggested budget is the smallest with at most this slowdown.
pub const ACCEPTABLE_SLOWDOWN: f64 = 1.1;

pub struct Sweep {
    /// By rising budget.
    pub outcomes: Vec<Outcome>,
    /// The most that the program had allocated, in whole pages.
    pub peak: u64,
    /// When the median step of the [chosen](Self::chosen) outcome ran, if there are steps.
    pub median_step: Option<Range<u64>>,
    unpaged_seconds: f64,
    chosen_budget: u64,
}

impl Sweep {
    /// The progress bar is left expecting one more replay, the caller's own.
    pub fn new(trace: &Trace<'_>, speeds: Speeds, chosen_budget: Option<u64>) -> Result<Self> {
        let (unpaged, _) = replay(trace, UNLIMITED, speeds)?;
        let (peak, unpaged_seconds) = (unpaged.peak_device_bytes, unpaged.median_step_seconds());
        ensure!(
            peak > 0 && unpaged_seconds > 0.0,
            "{} has no GPU work on allocated memory",
            trace.path.display()
        );

        let share = |tenths| readable(peak * tenths / 10);
        let chosen_budget = chosen_budget.unwrap_or(share(5));
        let mut budgets: Vec<_> = TENTHS.map(share).chain([chosen_budget]).collect();
        budgets.sort_unstable();
        budgets.dedup();
        trace.expect_replays(budgets.len() + 1);
        let replays = budgets
            .par_iter()
            .map(|&bytes| replay(trace, bytes, speeds));
        let (mut outcomes, mut median_steps): (Vec<_>, Vec<_>) = replays.collect::<Result<_>>()?;
        if !budgets.contains(&readable(peak)) {
            outcomes.push(Outcome {
                gpu_memory: readable(peak),
                ..unpaged
            });
        }
        outcomes.sort_by_key(|outcome| outcome.gpu_memory);
        let chosen = budgets.partition_point(|&bytes| bytes < chosen_budget);
        Ok(Self {
            outcomes,
            peak,
            median_step: median_steps.swap_remove(chosen),
            unpaged_seconds,
            chosen_budget,
        })
    }

    /// The outcome for the budget that is shown in detail.
    pub fn chosen(&self) -> &Outcome {
        self.first(|outcome| outcome.gpu_memory == self.chosen_budget)
    }

    pub fn suggested(&self) -> &Outcome {
        self.first(|outcome| self.slowdown(outcome) <= ACCEPTABLE_SLOWDOWN)
    }

    /// Whether the suggested budget holds the whole program, since all paging costs too much.
    pub fn suggests_no_paging(&self) -> bool {
        self.suggested().gpu_memory >= self.peak
    }

    pub fn slowdown(&self, outcome: &Outcome) -> f64 {
        outcome.median_step_seconds() / self.unpaged_seconds
    }

    pub fn to_json(&self) -> Value {
        let budgets = self.outcomes.iter().map(|outcome| {
            json!({
                "gpu_memory": outcome.gpu_memory,
                "step_seconds": outcome.median_step_seconds(),
                "slowdown": self.slowdown(outcome),
                "peak_host_bytes": outcome.peak_host_bytes,
            })
        });
        json!({
            "peak_allocated_bytes": self.peak,
            "suggested_gpu_memory": self.suggested().gpu_memory,
            "budgets": Value::from_iter(budgets),
        })
    }

    fn first(&self, wanted: impl Fn(&&Outcome) -> bool) -> &Outcome {
        self.outcomes
            .iter()
            .find(wanted)
            .unwrap_or(&self.outcomes[self.outcomes.len() - 1])
    }
}

/// Also tells when the median step ran.
fn replay(trace: &Trace<'_>, budget: u64, speeds: Speeds) -> Result<(Outcome, Option<Range<u64>>)> {
    let mut boundaries = Vec::new();
    let mut outcomes = trace.replay(&[budget], speeds, &mut |event| {
        if let Event::Step { time } = event {
            boundaries.push(time);
        }
    })?;
    let outcome = outcomes.remove(0);
    let step = boundaries.windows(2).nth(outcome.median_step());
    Ok((outcome, step.map(|step| step[0]..step[1])))
}

/// Rounds up to a size that is shown exactly, so that it can be typed back in.
fn readable(bytes: u64) -> u64 {
    const GIB: u64 = 1 << 30;
    match bytes / GIB {
        0 => bytes.max(1).next_multiple_of(2 << 20),
        1..5 => (bytes * 10).div_ceil(GIB) * GIB / 10,
        5..100 => bytes.next_multiple_of(GIB / 2),
        _ => bytes.next_multiple_of(GIB),
    }
}

#[cfg(test)]
mod tests {
    use ulms_settings::{Amount, Size};

    use super::*;

    #[test]
    fn a_budget_as_shown_is_the_budget_that_was_tried() {
        for bytes in (1..2000u64).map(|root| root.pow(3) * 37) {
            let budget = readable(bytes);
            assert!(budget >= bytes);
            assert_eq!(Size(budget).to_string().parse(), Ok(Amount::Bytes(budget)));
        }
    }
}
