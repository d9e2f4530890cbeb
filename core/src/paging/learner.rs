//! Bringing the forecast up to date, which the engine can do without holding up any launch.

use super::Pager;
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
}

impl Pager {
    /// Lends the forecast out, if it has enough to learn. The caller lets it catch up, and gives it
    /// back before it asks for another move. Borrowing is optional.
    pub fn lend_learner(&mut self) -> Option<Learner> {
        let is_due = self.learner.journal.entries() >= WORTH_LENDING && !self.is_learner_lent;
        self.is_learner_lent |= is_due;
        is_due.then(|| core::mem::take(&mut self.learner))
    }

    /// Takes back what [`Pager::lend_learner`] gave. Another pager's is dropped.
    pub fn return_learner(&mut self, mut learner: Learner) {
        if core::mem::take(&mut self.is_learner_lent) {
            learner.journal.append(&mut self.learner.journal);
            self.learner = learner;
        }
    }

    pub(super) fn journal(&mut self) -> &mut Journal {
        if self.learner.journal.entries() >= MOST_UNLEARNED && !self.is_learner_lent {
            self.learner.catch_up();
        }
        &mut self.learner.journal
    }
}
