//! The program's time under a range of budgets.

use anyhow::{Result, ensure};
use rayon::prelude::*;
use serde_json::{Value, json};

use super::Replayer;
use crate::simulate::Outcome;

/// More than any trace may allocate.
const UNLIMITED: u64 = 1 << 50;
/// The budgets tried are these tenths of the peak.
const TENTHS: std::ops::RangeInclusive<u64> = 2..=9;
/// The suggested budget is the smallest with at most this slowdown.
pub const ACCEPTABLE_SLOWDOWN: f64 = 1.1;

pub struct Sweep {
    /// By rising budget.
    pub outcomes: Vec<Outcome>,
    /// The most that the program had allocated, in whole pages.
    pub peak: u64,
    unpaged_seconds: f64,
    chosen_budget: u64,
}

impl Sweep {
    pub fn new(replayer: &Replayer<'_>, chosen_budget: Option<u64>) -> Result<Self> {
        let unpaged = replayer.replay(UNLIMITED, |_| {})?;
        let (peak, unpaged_seconds) = (unpaged.peak_device_bytes, typical_step(&unpaged));
        let has_work = peak > 0 && unpaged_seconds > 0.0;
        ensure!(
            has_work,
            "{} has no GPU work on allocated memory",
            replayer.trace.display()
        );

        let share = |tenths| readable(peak * tenths / 10);
        let chosen_budget = chosen_budget.unwrap_or(share(5));
        let mut budgets: Vec<_> = TENTHS.map(share).chain([chosen_budget]).collect();
        budgets.sort_unstable();
        budgets.dedup();
        // The pass just made, one for each budget, and the caller's own.
        replayer
            .progress
            .set_length(replayer.progress.position() * (budgets.len() as u64 + 2));
        let replay = |&budget| replayer.replay(budget, |_| {});
        let mut outcomes = budgets.par_iter().map(replay).collect::<Result<Vec<_>>>()?;
        if !budgets.contains(&peak) {
            outcomes.push(Outcome {
                gpu_memory: peak,
                ..unpaged
            });
        }
        outcomes.sort_by_key(|outcome| outcome.gpu_memory);
        Ok(Self {
            outcomes,
            peak,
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

    pub fn slowdown(&self, outcome: &Outcome) -> f64 {
        typical_step(outcome) / self.unpaged_seconds
    }

    pub fn to_json(&self) -> Value {
        let budgets = self.outcomes.iter().map(|outcome| {
            json!({
                "gpu_memory": outcome.gpu_memory,
                "step_seconds": typical_step(outcome),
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

/// The median step, or the whole trace if no steps were found.
pub fn typical_step(outcome: &Outcome) -> f64 {
    let mut steps = outcome.step_seconds.clone();
    steps.sort_by(f64::total_cmp);
    steps[(steps.len() - 1) / 2]
}

/// Rounds up to a size that is shown exactly, so that it can be typed back in.
fn readable(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of(match bytes >> 30 {
        0 => 2 << 20,
        1..100 => 1 << 29,
        _ => 1 << 30,
    })
}
