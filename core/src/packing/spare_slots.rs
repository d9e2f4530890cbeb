//! Free slots, some of which still hold a copy of the page that they last served.

use alloc::collections::BTreeMap;

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use super::Prospect;

/// The prospect of a slot's copy, if it has one, and then when it was freed.
type Rank = (Option<Prospect>, u64);

/// A page that needs a slot takes the least valuable.
pub struct SpareSlots<Slot> {
    ranked: BTreeMap<Rank, (Slot, Option<u64>)>,
    copies: HashMap<u64, Rank, FxBuildHasher>,
    clock: u64,
}

impl<Slot> Default for SpareSlots<Slot> {
    fn default() -> Self {
        let (ranked, copies, clock) = Default::default();
        Self {
            ranked,
            copies,
            clock,
        }
    }
}

impl<Slot> SpareSlots<Slot> {
    /// Adds a slot that holds a copy of `page`.
    pub fn keep(&mut self, slot: Slot, page: u64, prospect: Prospect) {
        self.forget(page);
        let rank = self.add(slot, Some(page), Some(prospect));
        self.copies.insert(page, rank);
    }

    /// The page has died, so its copy is of no use.
    pub fn forget(&mut self, page: u64) {
        let slot = self.take_copy(page);
        self.extend(slot);
    }

    /// The slot with the page's copy, or else the least valuable one.
    pub fn take_for(&mut self, page: u64) -> Option<Slot> {
        self.take_copy(page).or_else(|| self.pop())
    }

    /// The prospect of the other page whose copy [`SpareSlots::take_for`] would overwrite.
    pub fn at_risk(&self, page: u64) -> Option<Prospect> {
        let (prospect, _) = self.ranked.keys().next()?;
        prospect.filter(|_| !self.copies.contains_key(&page))
    }

    /// The least valuable slot.
    pub fn pop(&mut self) -> Option<Slot> {
        let (_, (slot, page)) = self.ranked.pop_first()?;
        page.and_then(|page| self.copies.remove(&page));
        Some(slot)
    }

    fn take_copy(&mut self, page: u64) -> Option<Slot> {
        Some(self.ranked.remove(&self.copies.remove(&page)?)?.0)
    }

    fn add(&mut self, slot: Slot, page: Option<u64>, worth: Option<Prospect>) -> Rank {
        self.clock += 1;
        self.ranked.insert((worth, self.clock), (slot, page));
        (worth, self.clock)
    }
}

/// Adds blank slots.
impl<Slot> Extend<Slot> for SpareSlots<Slot> {
    fn extend<Slots: IntoIterator<Item = Slot>>(&mut self, slots: Slots) {
        for slot in slots {
            self.add(slot, None, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_gets_its_own_copy_or_the_least_valuable_slot() {
        let mut slots = SpareSlots::default();
        slots.keep("steady", 1, Prospect::Steady);
        slots.keep("old", 2, Prospect::Untested);
        slots.keep("own", 3, Prospect::Untested);
        slots.keep("new", 4, Prospect::Untested);
        slots.keep("dead", 5, Prospect::Steady);
        slots.keep("stale", 6, Prospect::Changing);
        slots.extend(["blank"]);
        slots.forget(5);
        assert_eq!(slots.at_risk(9), None);
        let taken = [3, 3, 9, 9, 9, 2].map(|page| slots.take_for(page).unwrap());
        assert_eq!(taken, ["own", "blank", "dead", "stale", "old", "new"]);
        assert_eq!(
            [9, 1].map(|page| slots.at_risk(page)),
            [Some(Prospect::Steady), None]
        );
        assert_eq!(slots.take_for(9), Some("steady"));
        assert_eq!(slots.take_for(1), None);
    }
}
