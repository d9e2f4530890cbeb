//! Bringing the forecast up to date, which the engine can do without holding up any launch.

use crate::forecast::{Forecast, Journal};

/// Fewer journal entries are not worth letting go of the pager for.
const WORTH_LENDING: usize = 512;
/// With this many waiting, whoever adds another makes the forecast catch up.
const MOST_UNLEARNED: usize = 1 << 14;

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
        self.journal.entries() >= WORTH_LENDING
    }

    pub(super) fn is_far_behind(&self) -> bool {
        self.journal.entries() >= MOST_UNLEARNED
    }
}
