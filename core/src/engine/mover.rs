//! The order in which one device's moves take their steps.
//!
//! The driver writes page tables with the copy engine that also copies to the host. So a mapping
//! waits until no outbound copy is queued, and the outbound link stands still meanwhile. Mappings
//! therefore go in batches between batches of evictions, and all else happens while those run.

use alloc::collections::VecDeque;

use crate::tuning::TUNING;

/// The step that a move may now take. A move goes by the address of its page.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Turn {
    /// Its first.
    Begin(u64),
    /// Its copy to the host.
    CopyOut(u64),
    /// Its mapping.
    Map(u64),
}

/// The moves of one device that wait for their turn.
#[derive(Default)]
pub(super) struct Mover {
    unstarted: VecDeque<u64>,
    evictions: VecDeque<u64>,
    mappings: VecDeque<u64>,
    holder: Holder,
}

/// Who has the copy engine.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Holder {
    /// Evictions, unless a mapping waits for those before them to end.
    #[default]
    Nobody,
    /// This many more mappings.
    Mappings(usize),
    /// Evictions, whatever waits, so that neither kind starves.
    Evictions,
}

impl Mover {
    /// The pager has ordered a move.
    pub fn accept(&mut self, page: u64) {
        self.unstarted.push_back(page);
    }

    /// A move's next step is its copy to the host.
    pub fn await_copy_out(&mut self, page: u64) {
        self.evictions.push_back(page);
    }

    /// A move's data is in place, and its page is still to be mapped.
    pub fn await_mapping(&mut self, page: u64) {
        self.mappings.push_back(page);
    }

    /// Lets one batch of mappings go. They may block, so take the pager's latest orders first.
    pub fn open_batch(&mut self) {
        if !self.mappings.is_empty() {
            self.holder = Holder::Mappings(TUNING.mappings_in_a_batch);
        }
    }

    /// Gives a page its turn at once, if it waits to be mapped.
    pub fn take_mapping(&mut self, page: u64) -> bool {
        let index = self.mappings.iter().position(|&it| it == page);
        index.and_then(|it| self.mappings.remove(it)).is_some()
    }

    /// Whose turn it is, while `outbound_bytes` are queued for the host.
    pub fn next_turn(&mut self, outbound_bytes: u64) -> Option<Turn> {
        if let Holder::Mappings(left) = self.holder {
            if let Some(page) = self.unstarted.pop_front() {
                return Some(Turn::Begin(page));
            } else if left > 0
                && let Some(page) = self.mappings.pop_front()
            {
                self.holder = Holder::Mappings(left - 1);
                return Some(Turn::Map(page));
            }
            self.holder = Holder::Evictions;
        }
        if (self.holder == Holder::Evictions || self.mappings.is_empty())
            && outbound_bytes < TUNING.outbound_bytes
            && let Some(page) = self.evictions.pop_front()
        {
            return Some(Turn::CopyOut(page));
        }
        self.holder = Holder::Nobody;
        self.unstarted.pop_front().map(Turn::Begin)
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::Turn::{Begin, CopyOut, Map};
    use super::*;

    /// Each eviction queues half of what the link may hold.
    fn turns(mover: &mut Mover) -> Vec<Turn> {
        let mut outbound = 0;
        core::iter::from_fn(|| {
            let turn = mover.next_turn(outbound)?;
            outbound += u64::from(matches!(turn, CopyOut(_))) * TUNING.outbound_bytes / 2;
            Some(turn)
        })
        .collect()
    }

    #[test]
    fn the_outbound_link_is_fed_first_and_only_up_to_its_limit() {
        let mut mover = Mover::default();
        mover.accept(9);
        (0..3).for_each(|page| mover.await_copy_out(page));
        assert_eq!(turns(&mut mover), [CopyOut(0), CopyOut(1), Begin(9)]);
        assert_eq!(turns(&mut mover), [CopyOut(2)]);
    }

    #[test]
    fn evictions_go_between_batches_however_many_mappings_wait() {
        let mut mover = Mover::default();
        (0..2 * TUNING.mappings_in_a_batch as u64).for_each(|page| mover.await_mapping(page));
        mover.await_copy_out(100);
        assert_eq!(turns(&mut mover), []);
        mover.open_batch();
        let batch = (0..TUNING.mappings_in_a_batch as u64).map(Map);
        assert_eq!(
            turns(&mut mover),
            Vec::from_iter(batch.chain([CopyOut(100)]))
        );
        mover.await_copy_out(101);
        assert_eq!(turns(&mut mover), []);
    }

    #[test]
    fn new_moves_begin_before_a_batch_blocks() {
        let mut mover = Mover::default();
        mover.await_mapping(0);
        mover.accept(1);
        mover.open_batch();
        assert_eq!(turns(&mut mover), [Begin(1), Map(0)]);
    }
}
