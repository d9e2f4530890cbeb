//! Noticing that a job goes round a loop which needs no paging, as after a rare long batch.

use hashbrown::HashSet;
use rustc_hash::FxBuildHasher;

use crate::tuning::TUNING;

#[derive(Default)]
pub(super) struct Loops {
    /// The pages in which operands have begun since the last move.
    pages: HashSet<u64, FxBuildHasher>,
    /// The quiet operation that last added one.
    grown_at: u64,
    /// A block has been created since. A loop that creates none is inside one library call, such as a
    /// recurrent layer's, and the rest of the step may well need paging.
    has_births: bool,
    /// It has found a loop, and no page has been added since. Moves do not change that.
    is_found: bool,
    /// Blocks created since the last move or the end of paging. No operation is reported after that
    /// end, so these measure its length.
    births: u64,
    /// The births that the last end of paging waited for.
    awaited: u64,
    /// Ends in a row that did not last.
    failures: u32,
}

impl Loops {
    pub fn count_births(&mut self, count: u64) {
        self.births += count;
        self.has_births |= count > 0;
    }

    /// Notes the pages of the `quiet`th operation since the last move.
    pub fn count_operation(&mut self, quiet: u64, pages: impl Iterator<Item = u64>) {
        if quiet == 1 && !self.is_found {
            self.pages.clear();
            self.births = 0;
        }
        for page in pages {
            if self.pages.insert(page) {
                (self.grown_at, self.has_births, self.is_found) = (quiet, false, false);
            }
        }
    }

    /// Whether the job is in one.
    pub fn find(&mut self, quiet: u64) -> bool {
        self.is_found |= self.has_births
            && quiet >= TUNING.quiet_in_a_loop << (2 * self.failures).min(16)
            && quiet >= TUNING.rounds_of_a_loop * self.grown_at;
        self.is_found
    }

    pub fn note_end(&mut self) {
        self.awaited = core::mem::take(&mut self.births);
    }

    /// Each end loses the forecast, so one that did not last makes the next wait longer.
    pub fn note_beginning(&mut self) {
        self.is_found = false;
        let has_lasted = self.births >= TUNING.pause_per_wait * self.awaited;
        self.failures = if has_lasted { 0 } else { self.failures + 1 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_counts_only_if_it_creates_blocks() {
        for creates in [false, true] {
            let mut loops = Loops::default();
            loops.count_births(1);
            for quiet in 1..=1024 {
                loops.count_operation(quiet, [quiet % 8].into_iter());
                if creates {
                    loops.count_births(1);
                }
            }
            assert_eq!(loops.find(1024), creates);
        }
    }
}
