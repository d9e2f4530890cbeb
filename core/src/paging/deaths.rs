//! Keeping dead data until the work that was queued before its death has completed.
//!
//! A framework drops a tensor while kernels that use it are still queued. If one of them reaches it
//! by a pointer that nobody saw, it must not find other data there.

use alloc::collections::BTreeSet;

use super::pages::{PageId, Pages};

/// Pages with dying sectors, each after its `dying_until`.
#[derive(Default)]
pub(super) struct Deaths {
    awaited: BTreeSet<(u64, PageId)>,
    overdue: BTreeSet<(u64, PageId)>,
}

impl Deaths {
    /// Kills `sectors`. `running` is the last operation to start, if any has yet to complete.
    pub fn add(&mut self, id: PageId, sectors: u64, running: Option<u64>, pages: &mut Pages) {
        let until = running.filter(|_| pages[id].data & sectors != 0);
        if let Some(until) = until {
            self.forget(id, pages);
            self.awaited.insert((until, id));
        }
        pages.mark(id, |page| {
            page.dead |= sectors;
            page.dying |= sectors;
            if until.is_some() {
                (page.dying_until, page.is_overdue) = (until, false);
            }
            page.bury_dying();
        });
    }

    pub fn forget(&mut self, id: PageId, pages: &Pages) {
        if let Some(until) = pages[id].dying_until {
            let _ = self.awaited.remove(&(until, id)) || self.overdue.remove(&(until, id));
        }
    }

    /// Every operation that started before `oldest` has completed.
    pub fn bury_before(&mut self, oldest: u64, pages: &mut Pages) {
        for queue in [&mut self.awaited, &mut self.overdue] {
            while let Some(&(_, id)) = queue.first().filter(|(until, _)| *until < oldest) {
                queue.pop_first();
                pages.mark(id, |page| {
                    (page.dying_until, page.is_overdue) = (None, false);
                    page.bury_dying();
                });
            }
        }
    }

    /// Stops waiting for the operations up to `last`, so their dying sectors move like any data.
    /// True if there were any.
    pub fn give_up_through(&mut self, last: u64, pages: &mut Pages) -> bool {
        let before = self.overdue.len();
        while let Some(&(until, id)) = self.awaited.first().filter(|(until, _)| *until <= last) {
            self.awaited.pop_first();
            self.overdue.insert((until, id));
            pages.mark(id, |page| page.is_overdue = true);
        }
        self.overdue.len() > before
    }
}
