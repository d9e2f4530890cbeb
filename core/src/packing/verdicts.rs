//! Which pages are not worth packing, going by how it went before.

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

    /// The page was written out. True if it held the same last time, so a copy would have served.
    pub fn note_write(&mut self, page: u64, digest: u64) -> bool {
        self.of(page).digest.replace(digest) == Some(digest)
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
}
