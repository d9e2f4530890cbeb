//! Keeping the host's copies of fetched pages, so that those which do not change are written once.

use std::ops::Range;

use ulms_core::paging::{LEAST_SPARE_SLOTS, Move, MoveKind};
use ulms_core::tuning::TUNING;

use crate::paged::device::Device;
use crate::paged::tiers::Slot;

impl Device {
    /// The slot with the page's last copy, or another. Rather than overwrite a copy that is likely to
    /// serve again, this pins more, but leaves half of the host limit for the other devices.
    pub fn take_slot(&mut self, page: u64) -> Option<Slot> {
        if let Some(context) = self.packer.context
            && let Some(prospect) = self.tiers.host.free.at_risk(page)
            && self.packer.verdicts.is_worth_a_slot(prospect)
        {
            let most = (self.needed_pages() + LEAST_SPARE_SLOTS).min(self.slot_limit() / 2);
            let count = most
                .saturating_sub(self.tiers.host.slots())
                .min(self.pages_for(TUNING.slot_growth_bytes));
            if count > 0 {
                self.tiers.host.add(count, context);
                self.announce_capacity();
            }
        }
        self.tiers.host.free.take_for(page)
    }

    /// Frees a page's slot, which may spare the page its next write.
    pub fn free_slot(&mut self, slot: Slot, Move { page, kind, .. }: Move) {
        if let Some((_, [digest, ..])) = slot.contents.identity.filter(|_| kind == MoveKind::Fetch)
        {
            let prospect = self.packer.verdicts.note_fetch(page, digest);
            self.tiers.host.free.keep(slot, page, prospect);
        } else {
            self.tiers.host.free.extend([slot]);
        }
    }

    /// A block has been dropped, so its pages will not come back as they left.
    pub fn forget_copies(&mut self, range: &Range<u64>) {
        for page in self.arena.pages_of(range) {
            self.tiers.host.free.forget(page);
            self.packer.verdicts.note_drop(page);
        }
    }

    /// Whether the page left before packing began.
    pub(super) fn lacks_fingerprint(&self, order: Move) -> bool {
        self.incoming(order).is_some() && !self.packer.verdicts.knows(order.page)
    }

    pub(super) fn shed_surplus_slots(&mut self) {
        let surplus = std::mem::take(&mut self.packer.surplus_slots);
        if surplus > 0
            && let Some(pager) = &self.pager
        {
            let needed = self.slots_wanted().1.max(pager.slots_in_use());
            self.tiers
                .host
                .shed(needed.max(self.tiers.host.slots().saturating_sub(surplus)));
            self.announce_capacity();
        }
    }
}
