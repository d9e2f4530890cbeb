//! Operations that complete together, so that one event on the GPU serves them all.

use super::{Pager, Ticket};
use crate::tuning::TUNING;

/// How much a batch of operations holds.
#[derive(Default)]
pub struct Batch {
    bytes: u64,
    operations: usize,
}

impl Batch {
    /// Counts an operation that touches `bytes`. Those that hold no page more are nearly free.
    pub fn count(&mut self, bytes: u64, holds_more: bool) {
        self.bytes = self
            .bytes
            .saturating_add(if holds_more { bytes } else { 0 });
        self.operations += 1;
    }

    /// Whether it is time to put an event behind it.
    pub fn is_full(&self) -> bool {
        self.bytes >= TUNING.batch_bytes || self.operations >= TUNING.batch_operations
    }
}

impl Pager {
    /// Makes one ticket hold the pages of two that are ready and will complete together, and ends
    /// `other`. Says whether `kept` may hold more than it did; `None` if the two must stay apart.
    #[must_use]
    pub fn merge(&mut self, kept: Ticket, other: Ticket) -> Option<bool> {
        self.tickets.merge(kept, other, &mut self.pages)
    }
}
