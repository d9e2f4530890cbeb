//! Choosing the next command.

use alloc::vec::Vec;

use super::machine::{Engine, Phase};
use super::messages::Command;
use crate::epoch::Guard;
use crate::paging::{LEAST_SPARE_SLOTS, Move, MoveKind, Tier};
use crate::tuning::TUNING;

impl Engine {
    /// What to do next. Call it until it gives `None` after every event, and apply the answers that
    /// are in between calls. Without `may_copy` no move that needs the GPU begins.
    pub fn next_command(&mut self, may_copy: bool, guard: &Guard) -> Option<Command> {
        loop {
            let command = self.choose(may_copy, guard);
            // Some moves end with no command, and make room for others.
            if !self.end_moves(guard) || command.is_some() {
                return command;
            }
        }
    }

    fn choose(&mut self, may_copy: bool, guard: &Guard) -> Option<Command> {
        // The link is fed before anything else, since planning may take a while.
        if let Some(command) = self.admit().or_else(|| self.traffic.next_command()) {
            return Some(command);
        }
        // The pager would plan around spare pages, so they go first.
        let is_retiring = self.retire_spares(guard);
        if self.phase == Phase::Fitting {
            self.back_live_pages();
        } else if !is_retiring && let Some(pin) = self.take_orders(may_copy, guard) {
            return Some(pin);
        }
        if let Some(command) = self.admit().or_else(|| self.traffic.next_command()) {
            return Some(command);
        }
        self.traffic.open_batch();
        let command = (self.traffic.next_command())
            .or_else(|| self.release())
            .or_else(|| (self.ending.take()).map(|allows_gaps| Command::EndPaging { allows_gaps }));
        if command.is_none() {
            self.is_tidying &= !self.pager.is_idle();
            self.pager.catch_up();
        }
        command
    }

    fn admit(&mut self) -> Option<Command> {
        let ready = (self.waiting.iter()).position(|&ticket| self.pager.is_ready(ticket))?;
        Some(Command::Admit(self.waiting.remove(ready)))
    }

    fn begin(&mut self, order: Move) {
        (self.quiet_operations, self.ending) = (0, None);
        self.traffic.begin(order);
    }

    /// Takes the memory from spare pages; while the job fits, only as far as it is wanted. True if
    /// a move has begun.
    fn retire_spares(&mut self, guard: &Guard) -> bool {
        let lacking = match self.phase == Phase::Fitting && !self.is_tidying {
            true if !self.pager.is_idle() => 0,
            true => (self.pager.frames_in_use() + self.unbacked.len())
                .saturating_sub(self.usable_frames()),
            false => usize::MAX,
        };
        let spares = self.demand.spare.iter().rev().copied();
        let mut has_begun = false;
        for page in Vec::from_iter(spares.take(lacking)) {
            let order = (self.pager).discard(page, |page| self.latches.close(page, guard));
            has_begun |= order.is_some();
            match order {
                Some(order) => self.begin(order),
                None => self.forget_if_bare(page),
            }
        }
        has_begun
    }

    /// All go together, so that neighbours share one grant.
    fn back_live_pages(&mut self) {
        if self.pager.frames_in_use() + self.unbacked.len() <= self.usable_frames() {
            self.unbacked.retain(|&page| {
                let order = self.pager.back(page);
                order.map(|order| self.traffic.begin(order)).is_none()
            });
        }
    }

    /// Begins the moves that the pager wants, unless one of them calls for more slots.
    fn take_orders(&mut self, may_copy: bool, guard: &Guard) -> Option<Command> {
        if let Some(pin) = self.lend_frames() {
            return Some(pin);
        }
        for _ in 0..self.postponed.len() {
            let order = self.postponed.pop_front()?;
            if !may_copy {
                self.finish_move(order.page, order.from, guard);
            } else if let Some(pin) = self.begin_or_postpone(order) {
                return Some(pin);
            }
        }
        if !may_copy {
            return None;
        }
        self.spill_surplus();
        loop {
            let order = (self.pager).next_move(|page| self.latches.close(page, guard))?;
            if let Some(pin) = self.begin_or_postpone(order) {
                return Some(pin);
            }
        }
    }

    fn begin_or_postpone(&mut self, order: Move) -> Option<Command> {
        let (packer, stock) = (&self.traffic.packer, &self.traffic.stock);
        let lacks_buffer = packer.is_blocked() && packer.wants_staging(order, stock);
        let slots = self.slots_to_keep_a_copy(order);
        if !lacks_buffer && (slots == 0 || (self.has_asked_for_slots && self.stock_changes == 0)) {
            self.begin(order);
            return None;
        }
        self.postponed.push_back(order);
        self.ask_for_slots(slots)
    }

    /// A refusal stands until the job allocates more.
    pub(super) fn ask_for_slots(&mut self, slots: usize) -> Option<Command> {
        (slots > 0 && !self.has_asked_for_slots && self.stock_changes == 0).then(|| {
            (self.has_asked_for_slots, self.stock_changes) = (true, 1);
            Command::Pin(self.bytes_of(slots))
        })
    }

    /// How many to pin rather than have a move overwrite a copy that is likely to serve again.
    fn slots_to_keep_a_copy(&self, order: Move) -> usize {
        let (packer, stock) = (&self.traffic.packer, &self.traffic.stock);
        let at_risk = stock.slots.at_risk(order.page);
        if order.kind == MoveKind::Evict
            && packer.is_loaded()
            && at_risk.is_some_and(|it| packer.verdicts.is_worth_a_slot(it))
        {
            (self.demand.needed_pages() + LEAST_SPARE_SLOTS)
                .saturating_sub(self.count(Tier::Host))
                .min(self.demand.pages_for(TUNING.slot_growth_bytes))
        } else {
            0
        }
    }

    /// An extent that is over the budget, or that nothing needs.
    fn release(&mut self) -> Option<Command> {
        let (mut frames, mut slots) = (self.demand.frame_limit(), self.count(Tier::Host));
        let least_slots = self.slots_wanted().1.max(self.pager.slots_in_use());
        let surplus = &mut self.traffic.packer.surplus_slots;
        if self.is_tidying {
            (frames, slots) = (frames.min(self.demand.needed_pages()), least_slots);
        } else if *surplus > 0 {
            *surplus = if slots > least_slots { *surplus - 1 } else { 0 };
            slots = least_slots.max(slots.saturating_sub(1));
        }
        let in_use = self.pager.frames_in_use() + self.frames_lent();
        let (card, host) = (self.bytes_of(frames.max(in_use)), self.bytes_of(slots));
        let stock = &mut self.traffic.stock;
        let extent = (stock.shed(Tier::Card, card)).or_else(|| stock.shed(Tier::Host, host))?;
        self.stock_changes += 1;
        self.announce_capacity();
        Some(Command::Release(extent))
    }
}
