//! Bringing the forecast up to date, which the engine can do without holding up any launch.

use crate::forecast::{Forecast, Journal};
use crate::tuning::TUNING;

/// A pager's forecast, with what it has yet to learn.
#[derive(Default)]
pub struct Learner {
    pub(super) forecast: Forecast,
    pub(super) journal: Journal,
}

impl Learner {
    /// Does the work, which needs no pager.
    pub fn catch_up(&mut self) {
        self.forecast.catch_up(&mut self.journal);
    }

    pub(super) fn is_worth_lending(&self) -> bool {
        self.journal.entries() >= TUNING.entries_worth_lending
    }

    pub(super) fn is_far_behind(&self) -> bool {
        self.journal.entries() >= TUNING.most_unlearned_entries
    }
}
