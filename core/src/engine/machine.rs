//! What the engine makes of events. Its commands are chosen in `orders`.

use alloc::collections::{BTreeSet, VecDeque};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use rangemap::RangeSet;

use super::demand::Demand;
use super::lanes::Lanes;
use super::latches::Latches;
use super::loops::Loops;
use super::messages::{Event, Shortage};
use super::packer::Packing;
use super::supply::Supply;
use super::traffic::Traffic;
use crate::epoch::Guard;
use crate::paging::{
    LEAST_SPARE_PAGES, Location, Move, Operation, Pager, Ticket, Tier, pages_of, room_for,
};
use crate::tuning::TUNING;

/// How much an engine knows of the GPU's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Nothing, so every live page keeps a frame.
    Fitting,
    /// What was queued since paging began, so the pages from before stay put.
    Starting,
    /// All of it.
    Paging,
}

/// See the [module](super).
pub struct Engine {
    pub(super) demand: Demand,
    pub(super) pager: Pager,
    pub(super) traffic: Traffic,
    pub(super) supply: Supply,
    pub(super) latches: Arc<Latches>,
    pub(super) phase: Phase,
    lanes: Lanes,
    /// Submitted, and not yet admitted.
    pub(super) waiting: Vec<Ticket>,
    /// The one that lacked room when there was last nothing to do.
    pub(super) starved: Option<Ticket>,
    /// The last one for whose sake the tiers were asked afresh.
    pub(super) retried: Option<Ticket>,
    /// The one that has been refused, until it is cancelled.
    pub(super) refused: Option<(Ticket, Shortage)>,
    /// Orders that wait for a staging buffer, for room, or for a shift of their page.
    pub(super) postponed: VecDeque<Move>,
    /// While fitting: live pages that have yet to be given a frame.
    pub(super) unbacked: BTreeSet<u64>,
    /// While starting: the pages from before, each with an anchor.
    pub(super) earlier: BTreeSet<u64>,
    /// What graphs have spent. Paging cannot end until it is live again, since no report will say so.
    pub(super) spent: RangeSet<u64>,
    /// The frames that the shelf would have, given room for the pages that it displaces.
    pub(super) shelf_wanted: usize,
    pub(super) is_tidying: bool,
    /// The pages of the bank that should go to the disk next, the best last.
    pub(super) coldest: Vec<u64>,
    /// The pager's frames, pages off the card and staging buffers, as it was last told them.
    capacity: Option<(usize, usize, usize)>,
    pub(super) quiet_operations: u64,
    /// Whether to propose the end of paging, and if so whether gaps are allowed.
    pub(super) ending: Option<bool>,
    times_begun: u32,
    loops: Loops,
}

impl Engine {
    /// An engine with no pages and no stock, for a job that fits. `page_bytes` is a power of two,
    /// at least 64.
    pub fn new(budget: u64, page_bytes: u64, packing: Packing) -> Self {
        Self {
            demand: Demand::new(budget, page_bytes),
            pager: Pager::new(page_bytes),
            traffic: Traffic::new(page_bytes, packing),
            supply: Supply::default(),
            latches: Arc::new(Latches::new(page_bytes)),
            phase: Phase::Fitting,
            lanes: Lanes::default(),
            waiting: Vec::new(),
            starved: None,
            retried: None,
            refused: None,
            postponed: VecDeque::new(),
            unbacked: BTreeSet::new(),
            earlier: BTreeSet::new(),
            spent: RangeSet::new(),
            shelf_wanted: 0,
            is_tidying: false,
            coldest: Vec::new(),
            capacity: None,
            quiet_operations: 0,
            ending: None,
            times_begun: 0,
            loops: Loops::default(),
        }
    }

    /// For launching threads, which use them without the engine.
    pub fn latches(&self) -> Arc<Latches> {
        self.latches.clone()
    }

    /// Announces an operation that has not latched its pages. Once it is admitted it must be
    /// [`Event::Queued`], or in any case be [`Event::Cancelled`]. There is no ticket while fitting.
    pub fn submit(&mut self, operation: Operation<'_>) -> Option<Ticket> {
        let (ticket, is_ready) = self.open_ticket(operation)?;
        self.waiting.extend((!is_ready).then_some(ticket));
        Some(ticket)
    }

    /// Whether a submitted operation has yet to be admitted.
    pub fn is_waiting(&self, ticket: Ticket) -> bool {
        self.waiting.contains(&ticket)
    }

    fn open_ticket(&mut self, operation: Operation<'_>) -> Option<(Ticket, bool)> {
        if self.phase == Phase::Fitting {
            return None;
        }
        self.traffic.count_operation(self.pager.period());
        self.supply.count_operation();
        self.quiet_operations += 1;
        let quiet = self.quiet_operations;
        let page_mask = !(self.demand.page_bytes - 1);
        let pages = operation
            .touches
            .iter()
            .map(|it| it.range.start & page_mask);
        self.loops.count_operation(quiet, pages);
        if quiet.is_multiple_of(TUNING.quiet_when_fitting) {
            let long = TUNING.quiet_with_gaps << (2 * (self.times_begun - 1)).min(8);
            let is_looping = !self.does_everything_fit() && self.loops.find(quiet);
            if is_looping {
                self.pager.settle();
            }
            let allows_gaps = quiet.is_multiple_of(long) || is_looping || self.ending == Some(true);
            self.ending = (allows_gaps || self.does_everything_fit()).then_some(allows_gaps);
            if self.ending.is_some() {
                let spent = core::mem::take(&mut self.spent);
                spent
                    .into_iter()
                    .for_each(|it| self.pager.block_created(it));
            }
        }
        let ticket = self.pager.submit(operation);
        Some((ticket, self.pager.is_ready(ticket)))
    }

    /// Takes note of an event. Ask for commands afterwards.
    ///
    /// The events that launching threads have sent so far come before the answer to a command:
    /// a block that was created before its page was unmapped may have been written.
    pub fn apply(&mut self, event: Event<'_>, guard: &Guard) {
        let is_fitting = self.phase == Phase::Fitting;
        match event {
            Event::Created(range) => {
                self.loops.count_births(1);
                match is_fitting {
                    true => self.want_frames(&range),
                    false => self.pager.block_created(range),
                }
            }
            Event::CreatedInPlace(count) => self.loops.count_births(count),
            Event::Dropped(_) | Event::Spent(_) | Event::Freed(_) if is_fitting => {}
            Event::Dropped(range) => {
                self.forget_contents(&range);
                self.pager.block_dropped(range);
            }
            Event::Spent(range) => {
                self.forget_contents(&range);
                self.spent
                    .extend((!range.is_empty()).then(|| range.clone()));
                self.pager.block_freed(range);
            }
            Event::Freed(range) => self.pager.block_freed(range),
            Event::Anchored(range) => self.pager.anchor(range),
            Event::Unanchored(range) => self.pager.unanchor(range),

            Event::Started(operation, position) => {
                if let Some((ticket, is_ready)) = self.open_ticket(operation) {
                    debug_assert!(is_ready, "latched pages are resident");
                    self.lanes.add(ticket, position);
                }
                self.latches.release(operation.touches, guard);
            }
            Event::Queued(ticket, position) => self.lanes.add(ticket, position),
            Event::Cancelled(ticket) => {
                self.waiting.retain(|&other| other != ticket);
                self.refused.take_if(|(it, _)| *it == ticket);
                self.pager.complete(ticket);
            }
            Event::Expedited(ticket) => self.pager.expedite(ticket),
            Event::OpenEnded(ticket) => self.pager.mark_open_ended(ticket),
            Event::Finished(position) => {
                while let Some(ticket) = self.lanes.pop_through(position) {
                    self.pager.complete(ticket);
                }
            }

            Event::Done { page, succeeded } if self.traffic.shifts.has(page) => {
                self.end_shift(page, succeeded, guard)
            }
            Event::Done { page, succeeded } => {
                self.traffic
                    .done(page, succeeded, |it| self.demand.needs(it));
                self.end_moves(guard);
            }
            Event::Ran {
                page,
                report,
                is_withdrawn,
            } => {
                self.traffic
                    .ran(page, report, is_withdrawn, self.is_shelf_behind());
                self.end_moves(guard);
            }
            Event::BufferFreed(buffer) => self.traffic.packer.free_buffer(buffer),
            Event::BuffersLoaded(buffers) => self.traffic.packer.load(buffers),
            Event::StockChanged(tier) => self.supply.end_change(tier, self.count(tier)),
            Event::TimePassed(time) => {
                self.supply.pass(time, self.pager.period());
                (self.traffic).pass(time, !self.waiting.is_empty() && self.lanes.is_empty())
            }
            other => self.resize(other),
        }
    }

    fn end_shift(&mut self, page: u64, succeeded: bool, guard: &Guard) {
        let to = (self.traffic.shifts).end(page, succeeded, &mut self.traffic.stock);
        if to == Some(Tier::Disk) {
            self.supply.note_outcome(Tier::Disk, succeeded);
        } else if !succeeded {
            self.cancel_postponed(|it| it == page, guard);
        }
    }

    /// Its pages will not come back as they left.
    fn forget_contents(&mut self, range: &Range<u64>) {
        for page in self.pages_of(range) {
            self.traffic.stock.forget_copies(page);
            self.traffic.packer.verdicts.note_drop(page);
        }
        self.forget_spent(range);
    }

    fn forget_spent(&mut self, range: &Range<u64>) {
        if !range.is_empty() && self.spent.overlaps(range) {
            self.spent.remove(range.clone());
        }
    }

    /// The events after which the pager's pages or its capacity may differ.
    fn resize(&mut self, event: Event<'_>) {
        match event {
            Event::Occupied(range) => {
                self.demand.occupy(&range);
                self.supply.has_asked = false;
            }
            Event::Vacated(range) => {
                self.forget_spent(&range);
                (self.demand.vacate(&range).into_iter()).for_each(|page| self.make_spare(page))
            }
            Event::Promised(bytes) => self.demand.promised_pages += self.demand.pages_for(bytes),
            Event::Unpromised(bytes) => self.demand.promised_pages -= self.demand.pages_for(bytes),
            Event::Charged(bytes) => self.demand.charged += bytes,
            Event::Refunded(bytes) => self.demand.charged -= bytes,
            Event::Limited(bytes) => {
                self.demand.allowed = (bytes / self.demand.page_bytes) as usize
            }
            Event::Granted(grant) => {
                self.supply.host += self.demand.pages_for(grant.host);
                self.supply.disk += self.demand.pages_for(grant.disk);
                self.supply.has_asked &= grant.host == 0;
            }
            Event::Stocked(extent) => self.traffic.stock.add(extent),
            Event::Tidy => {
                self.is_tidying = self.phase == Phase::Fitting;
                self.supply.tidy(self.is_tidying);
            }
            Event::PagingBegan => self.begin_paging(),
            Event::EarlierWorkFinished if self.phase == Phase::Starting => {
                self.let_earlier_pages_go();
                self.phase = Phase::Paging;
            }
            Event::PagingEnded => self.end_paging(),
            _ => {}
        }
        self.reconsider();
    }

    /// Brings up to date all that follows from the pages needed, the frames and the grant.
    pub(super) fn reconsider(&mut self) {
        let replaceable = self.room_out().saturating_sub(LEAST_SPARE_PAGES);
        self.demand.irreplaceable =
            (self.demand.needed_pages().saturating_sub(replaceable)).min(self.count(Tier::Card));
        if self.has_enough() {
            self.supply.overdraft = self.room_wanted().0.saturating_sub(self.supply.pages());
            for page in core::mem::take(&mut self.demand.unprovided) {
                self.pager.add_page(page, None);
                if self.phase != Phase::Fitting {
                    self.pager.block_freed(self.page_range(page));
                }
            }
        }
        self.announce_capacity();
    }

    fn want_frames(&mut self, range: &Range<u64>) {
        let is_gap = |&page: &u64| self.demand.needs(page) && !self.pager.uses_frame(page);
        self.unbacked.extend(self.pages_of(range).filter(is_gap));
    }

    fn make_spare(&mut self, page: u64) {
        self.unbacked.remove(&page);
        if self.earlier.remove(&page) {
            self.pager.unanchor(self.page_range(page));
        }
        if self.phase != Phase::Fitting {
            self.pager.block_freed(self.page_range(page));
        }
        self.forget_if_bare(page);
    }

    /// A spare page lasts only as long as its memory.
    pub(super) fn forget_if_bare(&mut self, page: u64) {
        if self.pager.location(page).is_none() && self.pager.remove_page(page) {
            self.demand.spare.remove(&page);
            self.traffic.stock.forget(page);
        }
    }

    /// True if any move has ended.
    pub(super) fn end_moves(&mut self, guard: &Guard) -> bool {
        let mut has_ended = false;
        loop {
            let is_recalled = |page| match self.phase {
                Phase::Fitting => self.demand.needs(page),
                _ => self.earlier.contains(&page) || self.pager.is_recalled(page),
            };
            let ended = (self.traffic).next_ended(is_recalled, self.demand.needed_pages());
            let Some((page, location)) = ended else {
                return has_ended;
            };
            self.finish_move(page, location, guard);
            has_ended = true;
        }
    }

    pub(super) fn finish_move(&mut self, page: u64, location: Option<Location>, guard: &Guard) {
        self.pager.finish_move(page, location);
        if location.is_some_and(|it| it.is_in(Tier::Card)) {
            self.latches.open(page, guard);
        } else if !self.demand.needs(page) {
            self.forget_if_bare(page);
        } else if self.phase == Phase::Fitting {
            self.unbacked.insert(page);
        } else if self.earlier.remove(&page) {
            self.pager.unanchor(self.page_range(page));
        }
    }

    /// The pager then chooses anew.
    pub(super) fn cancel_postponed(&mut self, is_chosen: impl Fn(u64) -> bool, guard: &Guard) {
        for order in core::mem::take(&mut self.postponed) {
            match is_chosen(order.page) {
                true => self.finish_move(order.page, order.from, guard),
                false => self.postponed.push_back(order),
            }
        }
    }

    fn begin_paging(&mut self) {
        if self.phase != Phase::Fitting {
            return;
        }
        self.pager.forget_work();
        self.earlier = (self.demand.pages())
            .filter(|&it| self.pager.uses_frame(it))
            .collect();
        for &page in &self.earlier {
            self.pager.anchor(self.page_range(page));
        }
        for &page in &self.demand.spare {
            self.pager.block_freed(self.page_range(page));
        }
        self.unbacked.clear();
        (self.phase, self.is_tidying, self.capacity) = (Phase::Starting, false, None);
        self.quiet_operations = 0;
        self.times_begun += 1;
        self.loops.note_beginning();
    }

    fn let_earlier_pages_go(&mut self) {
        for page in core::mem::take(&mut self.earlier) {
            self.pager.unanchor(self.page_range(page));
        }
    }

    fn end_paging(&mut self) {
        self.loops.note_end();
        self.let_earlier_pages_go();
        // The pages off the card are dead.
        let out = (self.pager.locations()).filter(|(_, it)| !it.is_in(Tier::Card));
        for (page, location) in Vec::from_iter(out) {
            location.extent().inspect(|&it| self.traffic.stock.free(it));
            self.pager.finish_move(page, None);
        }
        (self.demand.pages()).for_each(|page| self.traffic.stock.forget(page));
        self.traffic.packer.packed_pages.clear();
        self.traffic.packer.balance(0, 0, &mut self.traffic.stock);
        self.resize_shelf(0, 0);
        (self.traffic.packer.trials, self.shelf_wanted) = Default::default();
        self.pager.forget_work();
        self.lanes = Lanes::default();
        self.waiting.clear();
        (self.phase, self.ending, self.capacity) = (Phase::Fitting, None, None);
    }

    pub(super) fn announce_capacity(&mut self) {
        let buffers = self.traffic.packer.claimed;
        let shelf =
            (self.traffic.packer.shelf_frames).max(self.traffic.stock.shelf.space.extents());
        let frames = self.usable_frames().saturating_sub(buffers + shelf);
        let capacity = (frames, self.most_out(), buffers);
        if self.capacity.replace(capacity) != Some(capacity) {
            self.pager.set_capacity(frames, capacity.1);
            self.pager.set_copies_in_flight(match buffers {
                0 => TUNING.copies_in_flight,
                _ => TUNING.copies_in_flight_when_packing.max(buffers / 2),
            });
        }
    }

    pub(super) fn pages_of(&self, range: &Range<u64>) -> impl Iterator<Item = u64> + use<> {
        pages_of(range, self.demand.page_bytes)
    }

    fn page_range(&self, page: u64) -> Range<u64> {
        page..page + self.demand.page_bytes
    }

    /// The extents of a tier, free or in use.
    pub(super) fn count(&self, tier: Tier) -> usize {
        self.traffic.stock.count(tier)
    }

    pub(super) fn bytes_of(&self, pages: usize) -> u64 {
        pages as u64 * self.demand.page_bytes
    }

    pub(super) fn usable_frames(&self) -> usize {
        self.count(Tier::Card).min(self.demand.frame_limit())
    }

    /// The pages that should have room off the card: the least that works, and enough to be fast
    /// with no more frames than are allowed.
    pub(super) fn room_wanted(&self) -> (usize, usize) {
        let beside = |frames| room_for(self.demand.needed_pages(), frames, self.demand.page_bytes);
        let least = beside(self.usable_frames()).0;
        match beside(self.usable_frames().min(self.demand.allowed)).1 {
            0 => (least, 0),
            enough => (least, enough + self.staging_buffers() + self.shelf_wanted),
        }
    }

    /// The pages that are taken to have it: those granted, and those that packing makes room for.
    pub(super) fn room_out(&self) -> usize {
        let stock = &self.traffic.stock;
        let saved = (stock.bank.saved_bytes() + stock.disk.saved_bytes()) / stock.page_bytes;
        let credit = (saved as usize).saturating_sub(self.traffic.packer.claimed);
        // An allocation is a better place to run out than a launch.
        let withheld = match self.is_host_refusing() {
            true => {
                (self.supply.host).saturating_sub(self.count(Tier::Bank) + self.count(Tier::Slots))
            }
            false => 0,
        };
        self.supply.pages().saturating_sub(withheld) + credit.max(self.supply.overdraft)
    }

    /// Beyond an exhausted grant, it is the bank's real room that holds evictions back.
    fn most_out(&self) -> usize {
        let shelf = self.traffic.stock.shelf.space.extents();
        let wanted = self
            .room_wanted()
            .1
            .max(self.frames_lent() + LEAST_SPARE_PAGES);
        let wanted = wanted + shelf.saturating_sub(self.shelf_wanted);
        match self.supply.overdraft {
            0 => wanted.min(self.supply.pages()),
            _ => wanted,
        }
    }
}
