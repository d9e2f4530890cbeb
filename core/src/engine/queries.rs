//! What an executor can ask the engine.

use alloc::vec::Vec;
use core::ops::Range;

use super::machine::{Engine, Phase};
use super::messages::{Grant, Shortage};
use super::traffic::Totals;
use crate::paging::{LEAST_SPARE_PAGES, Location, Ticket, Tier};

impl Engine {
    /// How much it knows of the GPU's work.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The size of its extents in a tier, free or in use.
    pub fn stock_bytes(&self, tier: Tier) -> u64 {
        self.bytes_of(self.count(tier))
    }

    /// The size of the frames that pages have, or that moves have taken.
    pub fn used_frame_bytes(&self) -> u64 {
        self.bytes_of(self.pager.frames_in_use())
    }

    /// What it may take off the card.
    pub fn grant(&self) -> Grant {
        let [host, disk] = [self.supply.host, self.supply.disk].map(|it| self.bytes_of(it));
        Grant { host, disk }
    }

    /// The size of the pages that the program needs or has been promised.
    pub fn needed_bytes(&self) -> u64 {
        self.bytes_of(self.demand.needed_pages())
    }

    /// What is left of the budget for frames.
    pub fn frame_budget(&self) -> u64 {
        self.bytes_of(self.demand.frame_limit())
    }

    /// The most that [`Engine::frame_budget`] can be, whatever room the card has.
    pub fn frame_ceiling(&self) -> u64 {
        self.bytes_of(self.demand.frame_ceiling())
    }

    /// The size of the frames that it would use on an empty card.
    pub fn wanted_bytes(&self) -> u64 {
        self.needed_bytes().min(self.frame_ceiling())
    }

    /// What is taken from the budget by memory that is not paged.
    pub fn charged_bytes(&self) -> u64 {
        self.demand.charged
    }

    /// The size of the pages that can be off the card with no further grant.
    pub fn room_off_the_card(&self) -> u64 {
        self.bytes_of(self.room_out())
    }

    /// How much more the program can have with no further grant.
    pub fn room(&self) -> u64 {
        let out = self.room_out().saturating_sub(LEAST_SPARE_PAGES);
        (self.frame_budget() + self.bytes_of(out)).saturating_sub(self.needed_bytes())
    }

    /// The further grant without which the program cannot have `bytes` more, whatever the card has.
    pub fn least_grant_for(&self, bytes: u64) -> u64 {
        match (self.needed_bytes().saturating_add(bytes)).saturating_sub(self.frame_ceiling()) {
            0 => 0,
            excess => (excess.saturating_add(self.bytes_of(LEAST_SPARE_PAGES)))
                .saturating_sub(self.room_off_the_card()),
        }
    }

    /// The bytes of frames that it wants [`Stocked`](super::Event::Stocked).
    pub fn frames_lacking(&self) -> u64 {
        let pages = self.demand.needed_pages() + self.demand.spare.len();
        let wanted = pages.min(self.demand.frame_limit());
        self.bytes_of(wanted.saturating_sub(self.count(Tier::Card)))
    }

    /// What it wants [`Granted`](super::Event::Granted) of the `available`, once it has what frames
    /// it can get. The disk comes last.
    pub fn grant_wanted(&self, available: Grant) -> Grant {
        let available = [available.host, available.disk].map(|it| it / self.demand.page_bytes);
        let (out, pages) = (self.room_wanted().1, self.demand.needed_pages());
        let more = (self.supply).more_for(out, pages, available.map(|it| it as usize));
        let [host, disk] = more.map(|it| self.bytes_of(it));
        Grant { host, disk }
    }

    /// Whether it wants any at all.
    pub fn lacks_grant(&self) -> bool {
        self.room_wanted().1 > self.supply.pages()
            || self.supply.disk_wanted(self.demand.needed_pages()) > self.supply.disk
    }

    /// The bytes of further grant that it cannot do without.
    pub fn least_grant_lacking(&self) -> u64 {
        self.bytes_of(self.room_wanted().0.saturating_sub(self.room_out()))
    }

    /// Whether the host has just refused memory, so that the rest of the grant is not counted on.
    pub fn is_host_refusing(&self) -> bool {
        self.supply.has_just_refused(Tier::Bank)
    }

    /// Whether there is room for every needed page, if the data packs as it does now.
    pub fn has_enough(&self) -> bool {
        self.least_grant_lacking() == 0
    }

    /// Whether an operation could be refused: the host's grant does not hold the overflow unpacked.
    pub fn may_refuse(&self) -> bool {
        self.room_wanted().0 > self.supply.host || self.is_host_refusing()
    }

    /// Whether an extent is being added or released, and so is in no count.
    pub fn is_stock_changing(&self) -> bool {
        self.supply.is_changing()
    }

    /// The same for frames alone.
    pub fn are_frames_changing(&self) -> bool {
        self.supply.tier(Tier::Card).changes > 0
    }

    /// Whether it has memory off the card, which it gives back as time passes if that goes unneeded.
    pub fn has_stock_off_the_card(&self) -> bool {
        [Tier::Slots, Tier::Bank, Tier::Disk].map(|it| self.count(it)) != [0; 3]
    }

    /// Why a waiting operation will never be admitted, if the engine has found that.
    pub fn refusal(&self, ticket: Ticket) -> Option<Shortage> {
        let (_, shortage) = self.refused.filter(|(it, _)| *it == ticket)?;
        Some(shortage)
    }

    /// The staging buffers that it would use while packing.
    pub fn staging_buffers(&self) -> usize {
        self.traffic.packer.most_buffers(self.usable_frames())
    }

    /// Whether paging must begin, because the live pages cannot all have frames.
    pub fn is_outgrown(&self) -> bool {
        let backed = (self.pager.frames_in_use()).saturating_sub(self.demand.spare.len());
        self.phase == Phase::Fitting && backed + self.unbacked.len() > self.usable_frames()
    }

    /// Whether every needed page can have a frame, dead or not.
    pub fn does_everything_fit(&self) -> bool {
        self.demand.needed_pages() <= self.usable_frames()
    }

    /// Whether the job could now run with no operation reported. Looks at each page.
    pub fn can_end_paging(&self, allows_gaps: bool) -> bool {
        let is_in_place = |it: Location| it.is_mapped() && it.is_in(Tier::Slots);
        (allows_gaps || self.does_everything_fit())
            && self.count(Tier::Card) <= self.demand.frame_limit()
            && self.demand.spare.is_empty()
            && self.spent.is_empty()
            && self.traffic.packer.is_idle()
            && self.is_idle()
            && self.pager.live_pages_resident()
            && !self.pager.locations().any(|(_, it)| is_in_place(it))
    }

    /// Whether some needed page has no frame. Looks at each.
    pub fn has_gaps(&self) -> bool {
        !self.demand.pages().all(|it| self.pager.is_resident(it))
    }

    /// Whether every needed page of `range` has a frame and is not moving.
    pub fn is_resident(&self, range: &Range<u64>) -> bool {
        (self.pages_of(range)).all(|it| self.pager.is_resident(it) || !self.demand.needs(it))
    }

    /// How many pages of `range` have yet to give up memory that no allocation needs.
    pub fn spare_pages_in(&self, range: &Range<u64>) -> usize {
        self.demand.spare.range(range.clone()).count()
    }

    /// Where a page is; during a move, where it was before.
    pub fn location(&self, page: u64) -> Option<Location> {
        self.pager.location(page)
    }

    /// The pages whose addresses lead to memory. No command may be unanswered.
    pub fn mapped_pages(&self) -> Vec<u64> {
        let mapped = self.pager.locations().filter(|(_, it)| it.is_mapped());
        let pages = mapped.map(|(page, _)| page);
        pages
            .filter(|&it| self.traffic.is_still_mapped(it))
            .collect()
    }

    /// Each needed page in address order, and whether it stays put for work from before paging.
    pub fn needed_pages(&self) -> impl Iterator<Item = (u64, bool)> {
        (self.demand.pages()).map(|page| (page, self.earlier.contains(&page)))
    }

    /// How many of the pages that a waiting operation needs are not in place. Looks at each.
    pub fn pages_awaited(&mut self, ticket: Ticket) -> usize {
        self.pager.pages_awaited(ticket)
    }

    /// Whether no page is moving.
    pub fn is_idle(&self) -> bool {
        self.pager.is_idle() && self.traffic.is_idle()
    }

    /// What has moved since the last call.
    pub fn take_totals(&mut self) -> Totals {
        core::mem::take(&mut self.traffic.totals)
    }

    /// The pages, blocks and expected uses that planning has gone through since the last call.
    pub fn take_planning_work(&mut self) -> u64 {
        self.pager.take_planning_work()
    }
}
