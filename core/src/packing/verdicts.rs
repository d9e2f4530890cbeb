//! Which pages are worth packing, and whose copies are worth keeping, going by how it went before.

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

/// The first try has no fingerprint to match, so only the second shows that a page is hopeless.
const TRIES: u8 = 2;
/// Tries and skipped evictions together. After that the page may well hold other data.
const ROUND: u8 = 16;

#[derive(Default)]
struct Record {
    /// Since packing was last of use.
    evictions: u8,
    /// Part of its last fingerprint, which guides decisions and never stands for its data.
    digest: Option<u64>,
    /// It differed from its copy when it last left.
    has_changed: bool,
    has_ever_changed: bool,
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

/// A record for each page that has been evicted.
#[derive(Default)]
pub struct Verdicts(HashMap<u64, Record, FxBuildHasher>);

impl Verdicts {
    /// Counts an eviction, and says whether to pack.
    pub fn should_try(&mut self, page: u64) -> bool {
        let evictions = &mut self.of(page).evictions;
        core::mem::replace(evictions, (*evictions + 1) % ROUND) < TRIES
    }

    /// The page shrank, or had not changed.
    pub fn note_saving(&mut self, page: u64) {
        self.of(page).evictions = 0;
    }

    /// The page had to be unpacked to be read in place, which cost more than packing had saved.
    pub fn note_loss(&mut self, page: u64) {
        self.of(page).evictions = TRIES;
    }

    /// The page was written out.
    pub fn note_write(&mut self, page: u64, digest: u64) -> Write {
        let record = self.of(page);
        let before = record.digest.replace(digest);
        record.has_changed = before.is_some_and(|before| before != digest);
        if before == Some(digest) {
            Write::Repeat
        } else if record.has_changed && !core::mem::replace(&mut record.has_ever_changed, true) {
            Write::FirstChange
        } else {
            Write::Other
        }
    }

    /// The page was fetched. True if it is *steady*: expected to leave as it came, which is assumed
    /// until it does otherwise.
    pub fn note_fetch(&mut self, page: u64, digest: u64) -> bool {
        let record = self.of(page);
        record.digest = Some(digest);
        !record.has_changed
    }

    /// A block in the page was dropped, so what comes next has no past.
    pub fn note_drop(&mut self, page: u64) {
        if let Some(record) = self.0.get_mut(&page) {
            (record.digest, record.has_changed) = (None, false);
        }
    }

    /// Whether the page has moved while packing was on.
    pub fn knows(&self, page: u64) -> bool {
        self.0.contains_key(&page)
    }

    fn of(&mut self, page: u64) -> &mut Record {
        self.0.entry(page).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn a_page_is_steady_unless_it_changed_last_time() {
        let mut verdicts = Verdicts::default();
        let mut round_trip = |digest| {
            (
                verdicts.note_write(1, digest),
                verdicts.note_fetch(1, digest),
            )
        };
        assert_eq!(
            [5, 6, 6, 7].map(&mut round_trip),
            [
                (Write::Other, true),
                (Write::FirstChange, false),
                (Write::Repeat, true),
                (Write::Other, false)
            ]
        );
        verdicts.note_drop(1);
        assert_eq!(verdicts.note_write(1, 8), Write::Other);
        assert!(verdicts.note_fetch(1, 8));
    }
}
