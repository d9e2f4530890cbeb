//! Bringing the forecast up to date, which the engine can do without holding up any launch.

use super::Pager;
use crate::forecast::{Forecast, Journal};

/// Fewer journal entries are not worth letting go of the pager for.
const WORTH_LENDING: usize = 512;
/// If nobody has studied this many, whoever adds another does.
const MOST_UNSTUDIED: usize = 1 << 14;

/// A pager's forecast, with what it has yet to learn.
#[derive(Default)]
pub struct Study {
    pub(super) forecast: Forecast,
    pub(super) journal: Journal,
}

impl Study {
    /// Does the work, which needs no pager.
    pub fn run(&mut self) {
        self.forecast.study(&mut self.journal);
    }
}

impl Pager {
    /// Lends the forecast out, if it has enough to learn. The caller runs the study, and gives it
    /// back before it asks for another move.  Borrowing is optional.
    pub fn lend_study(&mut self) -> Option<Study> {
        let is_due = self.study.journal.entries() >= WORTH_LENDING && !self.is_study_lent;
        self.is_study_lent |= is_due;
        is_due.then(|| core::mem::take(&mut self.study))
    }

    /// Takes back what [`Pager::lend_study`] gave. Another pager's is dropped.
    pub fn return_study(&mut self, mut study: Study) {
        if core::mem::take(&mut self.is_study_lent) {
            study.journal.append(&mut self.study.journal);
            self.study = study;
        }
    }

    pub(super) fn journal(&mut self) -> &mut Journal {
        if self.study.journal.entries() >= MOST_UNSTUDIED && !self.is_study_lent {
            self.study.run();
        }
        &mut self.study.journal
    }
}
