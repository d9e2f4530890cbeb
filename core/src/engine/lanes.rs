//! The tickets of queued operations, until their lanes get past them.

use alloc::collections::VecDeque;

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use super::messages::Position;
use crate::paging::Ticket;

/// Each lane with unfinished operations, and the number of each, oldest first.
#[derive(Default)]
pub(super) struct Lanes(HashMap<u64, VecDeque<(u64, Ticket)>, FxBuildHasher>);

impl Lanes {
    pub fn add(&mut self, ticket: Ticket, Position { lane, number }: Position) {
        self.0.entry(lane).or_default().push_back((number, ticket));
    }

    /// Takes the oldest ticket of a lane, if it is at `last` or before.
    pub fn pop_through(&mut self, last: Position) -> Option<Ticket> {
        let queue = self.0.get_mut(&last.lane)?;
        queue.front().filter(|(number, _)| *number <= last.number)?;
        let (_, ticket) = queue.pop_front()?;
        if queue.is_empty() {
            self.0.remove(&last.lane);
        }
        Some(ticket)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
