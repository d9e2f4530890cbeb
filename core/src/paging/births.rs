//! Where and when new blocks are expected. A caching allocator mostly repeats its addresses.

use alloc::vec::Vec;

use super::pages::PageId;

struct Birth {
    distance: u64,
    page: PageId,
    /// The distance of the page's next birth, in this period or the next.
    next: u64,
}

/// Distances count from when the plan was made.
#[derive(Default)]
pub(super) struct Births {
    /// Nearest first.
    all: Vec<Birth>,
    /// For each page, the distance of its next birth that has not passed.
    next: Vec<u64>,
    passed: usize,
    /// Those before this have been seen to.
    served: usize,
}

impl Births {
    /// `births` gives each distance and page, nearest first.
    pub fn expect(&mut self, births: impl Iterator<Item = (u64, PageId)>, ids: usize, period: u64) {
        self.all.clear();
        let birth = |(distance, page)| Birth {
            distance,
            page,
            next: 0,
        };
        self.all.extend(births.map(birth));
        self.next.clear();
        self.next.resize(ids, u64::MAX);
        for birth in self.all.iter().rev() {
            self.next[birth.page as usize] = birth.distance + period;
        }
        for birth in self.all.iter_mut().rev() {
            birth.next = core::mem::replace(&mut self.next[birth.page as usize], birth.distance);
        }
        (self.passed, self.served) = (0, 0);
    }

    /// The operations up to `distance` have been submitted.
    pub fn pass(&mut self, distance: u64) {
        while let Some(birth) = self
            .all
            .get(self.passed)
            .filter(|it| it.distance <= distance)
        {
            self.next[birth.page as usize] = birth.next;
            self.passed += 1;
        }
        self.served = self.served.max(self.passed);
    }

    pub fn next_in(&self, page: PageId) -> Option<u64> {
        self.next
            .get(page as usize)
            .copied()
            .filter(|&it| it != u64::MAX)
    }

    /// The nearest birth, up to `distance`, whose page `lacks_memory`. Earlier ones are not looked at again.
    pub fn first_lacking(
        &mut self,
        distance: u64,
        lacks_memory: impl Fn(PageId) -> bool,
    ) -> Option<(u64, PageId)> {
        while let Some(birth) = self
            .all
            .get(self.served)
            .filter(|it| it.distance <= distance)
        {
            if lacks_memory(birth.page) {
                return Some((birth.distance, birth.page));
            }
            self.served += 1;
        }
        None
    }

    /// A page has lost its memory, so its births must be seen to again.
    pub fn look_again(&mut self) {
        self.served = self.passed;
    }
}
