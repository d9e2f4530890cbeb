//! Frames that the program's pages do without, for staging buffers and the shelf.

use super::machine::Engine;
use super::messages::Command;
use crate::paging::{LEAST_SPARE_SLOTS, Tier};
use crate::tuning::TUNING;

impl Engine {
    pub(super) fn frames_lent(&self) -> usize {
        self.traffic.packer.borrowed() + self.traffic.stock.shelf.frames()
    }

    /// Lends only what the program's pages have slots to make up for, and may ask for more of those.
    pub(super) fn lend_frames(&mut self) -> Option<Command> {
        let pages = self.pager.page_count() + self.demand.promised_pages;
        let (frames, slots) = (self.usable_frames(), self.count(Tier::Host));
        let room = (frames.checked_sub(pages))
            .unwrap_or_else(|| (frames + slots).saturating_sub(pages + LEAST_SPARE_SLOTS));
        // A postponed order has yet to take the frame that the pager has counted for it.
        let unused = self.count(Tier::Card) - self.pager.frames_in_use();
        let overflow = self.pager.peak_pages().saturating_sub(frames);
        let (packer, stock) = (&mut self.traffic.packer, &mut self.traffic.stock);
        let buffers = packer.buffers_wanted(frames, overflow).min(room);
        packer.balance(buffers, unused - stock.shelf.frames(), stock);

        self.shelf_wanted = match pages > frames {
            true => packer.shelf_wanted(frames),
            false => 0,
        };
        let lacking = self.slots_wanted().1.saturating_sub(slots);
        let shelf = self
            .shelf_wanted
            .saturating_sub(lacking)
            .min(room - buffers);
        self.resize_shelf(shelf, unused - self.traffic.packer.borrowed());
        self.announce_capacity();
        let at_once = self.demand.pages_for(TUNING.shelf_slot_bytes);
        self.ask_for_slots(lacking.min(self.shelf_wanted).min(at_once))
    }

    /// Goes as far as it can now. Pages and buffers leave `unused` frames.
    pub(super) fn resize_shelf(&mut self, frames: usize, unused: usize) {
        let stock = &mut self.traffic.stock;
        self.traffic.packer.shelf_frames = frames;
        while stock.shelf.frames() > frames
            && let Some(frame) = stock.shelf.take_empty()
        {
            stock.free(frame);
        }
        while stock.shelf.frames() < frames.min(unused)
            && let Some(frame) = stock.frames.pop()
        {
            stock.shelf.lend(frame);
        }
    }

    /// Begins to empty the frames that the shelf should not have.
    pub(super) fn spill_surplus(&mut self) {
        let shelf = &self.traffic.stock.shelf;
        let surplus = shelf
            .frames()
            .saturating_sub(self.traffic.packer.shelf_frames);
        if surplus > 0 {
            for page in shelf.pages_in_the_way(surplus.min(TUNING.copies_in_flight)) {
                self.pager
                    .spill(page)
                    .inspect(|&order| self.traffic.begin(order));
            }
        }
    }

    /// Whether the shelf is less full than the slots. The two then fill in step, so that the link is
    /// in use from the first eviction to the last fetch.
    pub(super) fn is_shelf_behind(&self) -> bool {
        let shelf = &self.traffic.stock.shelf;
        let frames = self.usable_frames().saturating_sub(self.frames_lent());
        let most_out = self.pager.peak_pages().saturating_sub(frames);
        shelf.frames_in_use() * most_out <= shelf.frames() * self.pager.slots_in_use()
    }
}
