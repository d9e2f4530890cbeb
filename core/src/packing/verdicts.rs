//! Which pages are worth packing, and whose copies are worth keeping, going by how it went before.

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use crate::tuning::TUNING;

/// Whether a fetched page is likely to leave as it came, least likely first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Prospect {
    /// It differed when it was last written out.
    Changing,
    /// It has left only once.
    #[default]
    Untested,
    /// It has left twice with the same data.
    Steady,
}

/// How a page that was written out compares with the time before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// It holds the same, so a copy would have served.
    Repeat,
    /// It has changed, which it had never been seen to do.
    FirstChange,
    /// It has changed again, or holds new blocks.
    Other,
}

#[derive(Default)]
struct Record {
    /// Since packing was last of use.
    evictions: u8,
    /// Part of its last fingerprint, which guides decisions and never stands for its data.
    digest: Option<u64>,
    prospect: Prospect,
    has_ever_changed: bool,
}

/// A record for each page that has moved while packing was on.
#[derive(Default)]
pub struct Verdicts {
    records: HashMap<u64, Record, FxBuildHasher>,
    /// Pages that have ever changed, and untested ones that turned out not to.
    changed: usize,
    steady: usize,
}

impl Verdicts {
    /// Counts an eviction, and says whether to pack.
    pub fn should_try(&mut self, page: u64) -> bool {
        let evictions = &mut self.of(page).evictions;
        core::mem::replace(evictions, (*evictions + 1) % TUNING.round_evictions)
            < TUNING.tries_per_page
    }

    /// The page shrank, or had not changed.
    pub fn note_saving(&mut self, page: u64) {
        self.of(page).evictions = 0;
    }

    /// The page had to be unpacked to be read in place, which cost more than packing had saved.
    pub fn note_loss(&mut self, page: u64) {
        self.of(page).evictions = TUNING.tries_per_page;
    }

    /// The page's copy served. A changing page stays so: weights in training do this between updates.
    pub fn note_unchanged(&mut self, page: u64) {
        let record = self.of(page);
        if record.prospect == Prospect::Untested {
            record.prospect = Prospect::Steady;
            self.steady += 1;
        }
    }

    /// The page was written out.
    pub fn note_write(&mut self, page: u64, digest: u64) -> Write {
        let record = self.of(page);
        let Some(before) = record.digest.replace(digest) else {
            return Write::Other;
        };
        if before == digest {
            record.prospect = Prospect::Steady;
            return Write::Repeat;
        }
        record.prospect = Prospect::Changing;
        if core::mem::replace(&mut record.has_ever_changed, true) {
            return Write::Other;
        }
        self.changed += 1;
        Write::FirstChange
    }

    /// The page was fetched.
    pub fn note_fetch(&mut self, page: u64, digest: u64) -> Prospect {
        let record = self.of(page);
        record.digest = Some(digest);
        record.prospect
    }

    /// A block in the page was dropped, so what comes next has no past.
    pub fn note_drop(&mut self, page: u64) {
        if let Some(record) = self.records.get_mut(&page) {
            (record.digest, record.prospect) = (None, Prospect::Untested);
        }
    }

    /// Whether the page has a record.
    pub fn knows(&self, page: u64) -> bool {
        self.records.contains_key(&page)
    }

    /// Whether to pin more memory rather than lose a copy. Pinning costs as much as a dozen writes.
    pub fn is_worth_a_slot(&self, prospect: Prospect) -> bool {
        match prospect {
            Prospect::Changing => false,
            Prospect::Untested => {
                self.changed
                    <= TUNING.changes_tolerated + self.steady / TUNING.steady_pages_per_change
            }
            Prospect::Steady => true,
        }
    }

    fn of(&mut self, page: u64) -> &mut Record {
        self.records.entry(page).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::{Prospect::*, Write::*, *};

    #[test]
    fn a_hopeless_page_is_tried_now_and_then() {
        let mut verdicts = Verdicts::default();
        let tried = (0..34).filter(|_| verdicts.should_try(1));
        assert!(tried.eq([0, 1, 16, 17, 32, 33]));
        assert!(verdicts.should_try(2));
        verdicts.note_saving(1);
        assert!(verdicts.should_try(1));
        verdicts.note_loss(1);
        assert!(!verdicts.should_try(1));
    }

    #[test]
    fn a_page_is_judged_by_its_last_write() {
        let mut verdicts = Verdicts::default();
        let round_trip = |digest| {
            (
                verdicts.note_write(1, digest),
                verdicts.note_fetch(1, digest),
            )
        };
        assert_eq!(
            [5, 6, 6, 7].map(round_trip),
            [
                (Other, Untested),
                (FirstChange, Changing),
                (Repeat, Steady),
                (Other, Changing)
            ]
        );
        verdicts.note_unchanged(1);
        assert_eq!(verdicts.note_fetch(1, 7), Changing);
        verdicts.note_drop(1);
        assert_eq!(
            (verdicts.note_write(1, 8), verdicts.note_fetch(1, 8)),
            (Other, Untested)
        );
    }

    #[test]
    fn untested_pages_are_judged_by_the_others() {
        let mut verdicts = Verdicts::default();
        for page in 0..10 {
            assert_eq!(verdicts.is_worth_a_slot(Untested), page <= 4);
            verdicts.note_write(page, 0);
            verdicts.note_write(page, 1);
        }
        (10..50).for_each(|page| verdicts.note_unchanged(page));
        assert!(verdicts.is_worth_a_slot(Untested));
    }
}
