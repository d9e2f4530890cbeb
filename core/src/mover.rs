//! The order in which one device's moves take their steps, for the library and the simulator alike.
//!
//! The driver writes page tables with the copy engine that also copies to the host. So a mapping
//! waits until no outbound copy is queued, and the outbound link stands still meanwhile. Mappings
//! therefore go in batches between batches of evictions, and all else happens while those run.

use alloc::collections::VecDeque;

use crate::tuning::TUNING;

/// What an executor is to do with a move, which it knows as a `Job`.
#[derive(Debug, PartialEq, Eq)]
pub enum Command<Job> {
    /// Unmap its page, and take it as far as it goes without the outbound link or a mapping.
    Begin(Job),
    /// Queue its copy to the host.
    CopyOut(Job),
    /// Map its page.
    Map(Job),
}

/// The moves of one device that wait for their turn.
///
/// ```
/// use ulms_core::mover::{Command, Mover};
///
/// let mut mover = Mover::default();
/// mover.await_copy_out("victim");
/// mover.await_mapping("fetched");
/// assert_eq!(mover.next_command(0), None);
/// mover.open_batch();
/// assert_eq!(mover.next_command(0), Some(Command::Map("fetched")));
/// assert_eq!(mover.next_command(0), Some(Command::CopyOut("victim")));
/// ```
pub struct Mover<Job> {
    unstarted: VecDeque<Job>,
    evictions: VecDeque<Job>,
    mappings: VecDeque<Job>,
    turn: Turn,
}

/// Who has the copy engine.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    /// Evictions, unless a mapping waits for those before them to end.
    Open,
    /// This many more mappings.
    Mappings(usize),
    /// Evictions, whatever waits, so that neither kind starves.
    Evictions,
}

impl<Job> Default for Mover<Job> {
    fn default() -> Self {
        Self {
            unstarted: VecDeque::new(),
            evictions: VecDeque::new(),
            mappings: VecDeque::new(),
            turn: Turn::Open,
        }
    }
}

impl<Job> Mover<Job> {
    /// The pager has ordered a move.
    pub fn accept(&mut self, job: Job) {
        self.unstarted.push_back(job);
    }

    /// A move's next step is its copy to the host.
    pub fn await_copy_out(&mut self, job: Job) {
        self.evictions.push_back(job);
    }

    /// A move's data is in place, and its page is still to be mapped.
    pub fn await_mapping(&mut self, job: Job) {
        self.mappings.push_back(job);
    }

    /// Lets one batch of mappings go. They may block, so take the pager's latest orders first.
    pub fn open_batch(&mut self) {
        self.turn = Turn::Mappings(TUNING.mappings_in_a_batch);
    }

    /// Whether there is something to do without waiting for a copy.
    pub fn has_work(&self) -> bool {
        !(self.unstarted.is_empty() && self.mappings.is_empty())
    }

    /// Whether some move waits for the outbound link.
    pub fn has_evictions(&self) -> bool {
        !self.evictions.is_empty()
    }

    /// What to do next, while `outbound_bytes` are queued for the host.
    pub fn next_command(&mut self, outbound_bytes: u64) -> Option<Command<Job>> {
        if let Turn::Mappings(left) = self.turn {
            if let Some(job) = self.unstarted.pop_front() {
                return Some(Command::Begin(job));
            } else if left > 0
                && let Some(job) = self.mappings.pop_front()
            {
                self.turn = Turn::Mappings(left - 1);
                return Some(Command::Map(job));
            }
            self.turn = Turn::Evictions;
        }
        if (self.turn == Turn::Evictions || self.mappings.is_empty())
            && outbound_bytes < TUNING.outbound_bytes
            && let Some(job) = self.evictions.pop_front()
        {
            return Some(Command::CopyOut(job));
        }
        self.turn = Turn::Open;
        self.unstarted.pop_front().map(Command::Begin)
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::Command::{Begin, CopyOut, Map};
    use super::*;

    /// Each eviction queues half of what the link may hold.
    fn commands(mover: &mut Mover<usize>) -> Vec<Command<usize>> {
        let mut outbound = 0;
        core::iter::from_fn(|| {
            let command = mover.next_command(outbound)?;
            outbound += u64::from(matches!(command, CopyOut(_))) * TUNING.outbound_bytes / 2;
            Some(command)
        })
        .collect()
    }

    #[test]
    fn the_outbound_link_is_fed_first_and_only_up_to_its_limit() {
        let mut mover = Mover::default();
        mover.accept(9);
        (0..3).for_each(|job| mover.await_copy_out(job));
        assert_eq!(commands(&mut mover), [CopyOut(0), CopyOut(1), Begin(9)]);
        assert!(mover.has_evictions() && !mover.has_work());
    }

    #[test]
    fn evictions_go_between_batches_however_many_mappings_wait() {
        let mut mover = Mover::default();
        (0..2 * TUNING.mappings_in_a_batch).for_each(|job| mover.await_mapping(job));
        mover.await_copy_out(100);
        assert_eq!(commands(&mut mover), []);
        mover.open_batch();
        let batch = (0..TUNING.mappings_in_a_batch).map(Map);
        assert_eq!(
            commands(&mut mover),
            Vec::from_iter(batch.chain([CopyOut(100)]))
        );
        mover.await_copy_out(101);
        assert_eq!(commands(&mut mover), []);
    }

    #[test]
    fn new_moves_begin_before_a_batch_blocks() {
        let mut mover = Mover::default();
        mover.await_mapping(0);
        mover.accept(1);
        mover.open_batch();
        assert_eq!(commands(&mut mover), [Begin(1), Map(0)]);
    }
}
