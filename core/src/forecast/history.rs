//! The recent operations, with the uses of each block linked in a chain.

use alloc::collections::{BTreeSet, VecDeque};
use core::iter::successors;
use core::ops::{Index, Range};

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use crate::tuning::TUNING;

/// An operation's number, from 1.
pub(super) type Position = u64;
/// A use's number.
pub(super) type UseId = u64;

/// One operation's use of one block. Links are differences, so that they fit in 32 bits; 0 is none.
pub(super) struct Use {
    pub at: Position,
    pub start: u64,
    pub bytes: u64,
    /// Operations since the block's first use.
    age: u32,
    previous: u32,
    next: u32,
    /// On a block's last use: operations until the first that found it dead.
    dies_after: u32,
    /// The twin's latest use by the time of this one.
    twin: u32,
    /// How far back the cursor was when the twin was last confirmed.
    lag: u32,
}

impl Use {
    pub fn born(&self) -> Position {
        self.at - u64::from(self.age)
    }

    pub fn death(&self) -> Option<Position> {
        (self.dies_after != 0).then(|| self.at + u64::from(self.dies_after))
    }

    pub fn lag(&self) -> u64 {
        u64::from(self.lag)
    }

    pub fn is_same_block(&self, other: &Self) -> bool {
        self.start == other.start && self.bytes == other.bytes && self.born() == other.born()
    }
}

struct Operation {
    kind: u64,
    first_use: UseId,
}

#[derive(Default)]
pub(super) struct History {
    operations: VecDeque<Operation>,
    forgotten_operations: u64,
    uses: VecDeque<Use>,
    forgotten_uses: u64,
    /// The longest that a block is known to have been idle, in operations.
    longest_idle: u64,
    /// The last use of each block, by its bounds. A block leaves when that use is forgotten.
    blocks: HashMap<(u64, u64), UseId, FxBuildHasher>,
    /// The same bounds in order, which only births and deaths need.
    bounds: BTreeSet<(u64, u64)>,
}

impl Index<UseId> for History {
    type Output = Use;

    fn index(&self, id: UseId) -> &Use {
        &self.uses[(id - self.forgotten_uses) as usize]
    }
}

impl History {
    /// The position of the latest operation.
    pub fn now(&self) -> Position {
        self.forgotten_operations + self.operations.len() as u64
    }

    pub fn oldest(&self) -> Position {
        self.forgotten_operations + 1
    }

    pub fn use_ids(&self) -> Range<UseId> {
        self.forgotten_uses..self.forgotten_uses + self.uses.len() as u64
    }

    pub fn kind(&self, at: Position) -> u64 {
        self.operations[(at - self.oldest()) as usize].kind
    }

    pub fn uses_of(&self, at: Position) -> Range<UseId> {
        let index = (at - self.oldest()) as usize;
        let end = self
            .operations
            .get(index + 1)
            .map_or(self.use_ids().end, |next| next.first_use);
        self.operations[index].first_use..end
    }

    pub fn uses_after(&self, at: Position) -> impl Iterator<Item = (UseId, &Use)> {
        let first = self.uses_of(at).end;
        (first..).zip(self.uses.range((first - self.forgotten_uses) as usize..))
    }

    pub fn blocks(&self) -> impl Iterator<Item = (Range<u64>, UseId)> {
        self.bounds
            .iter()
            .map(|key| (key.0..key.1, self.blocks[key]))
    }

    pub fn previous(&self, id: UseId) -> Option<UseId> {
        self.back(id, self[id].previous)
    }

    pub fn next(&self, id: UseId) -> Option<UseId> {
        (self[id].next != 0).then(|| id + u64::from(self[id].next))
    }

    pub fn twin(&self, id: UseId) -> Option<UseId> {
        self.back(id, self[id].twin)
    }

    /// This use, and the same block's earlier ones.
    pub fn earlier(&self, id: UseId) -> impl Iterator<Item = UseId> {
        successors(Some(id), |&id| self.previous(id))
    }

    /// This use, and the same block's later ones.
    pub fn later(&self, id: UseId) -> impl Iterator<Item = UseId> {
        successors(Some(id), |&id| self.next(id))
    }

    pub fn set_twin(&mut self, id: UseId, twin: UseId, lag: u64) {
        let used = self.use_mut(id);
        (used.twin, used.lag) = ((id - twin) as u32, lag as u32);
    }

    pub fn record(&mut self, kind: u64, blocks: impl IntoIterator<Item = Range<u64>>) {
        while self.is_full() {
            self.forget_oldest();
        }
        let first_use = self.use_ids().end;
        self.operations.push_back(Operation { kind, first_use });
        let at = self.now();
        for block in blocks
            .into_iter()
            .filter(|block| !block.is_empty())
            .take(TUNING.uses_per_operation)
        {
            let id = self.use_ids().end;
            let last = self.blocks.entry((block.start, block.end)).or_insert(id);
            if (first_use..id).contains(last) {
                continue;
            }
            let (previous, mut age) = (core::mem::replace(last, id), 0);
            let link = (id - previous) as u32;
            if link == 0 {
                self.bounds.insert((block.start, block.end));
            } else {
                self.longest_idle = self.longest_idle.max(at - self[previous].at);
                let before = self.use_mut(previous);
                before.next = link;
                age = u32::try_from(at - before.born()).unwrap_or(u32::MAX);
            }
            let (start, bytes) = (block.start, block.end - block.start);
            self.uses.push_back(Use {
                at,
                start,
                bytes,
                age,
                previous: link,
                next: 0,
                dies_after: 0,
                twin: 0,
                lag: 0,
            });
        }
    }

    pub fn end_blocks(&mut self, range: Range<u64>) {
        let next_operation = self.now() + 1;
        while let Some(&key) = self.bounds.range((range.start, 0)..).next()
            && key.0 < range.end
            && let Some(last) = self.blocks.remove(&key)
        {
            self.bounds.remove(&key);
            let last = self.use_mut(last);
            last.dies_after = (next_operation - last.at) as u32;
        }
    }

    fn is_full(&self) -> bool {
        let len = self.operations.len();
        let is_awaited = |id| self[id].next == 0 && self[id].dies_after == 0;
        len >= TUNING.history_operations
            || self.uses.len() + TUNING.uses_per_operation > TUNING.history_uses
            || (len >= TUNING.short_history_operations
                && len as u64 > 4 * self.longest_idle
                && !self.uses_of(self.oldest()).any(is_awaited))
    }

    fn forget_oldest(&mut self) {
        let count = self.uses_of(self.oldest()).count();
        for used in self.uses.drain(..count) {
            if used.next == 0 && used.dies_after == 0 {
                let key = (used.start, used.start + used.bytes);
                self.blocks.remove(&key);
                self.bounds.remove(&key);
            }
        }
        self.forgotten_uses += count as u64;
        self.operations.pop_front();
        self.forgotten_operations += 1;
    }

    fn back(&self, id: UseId, link: u32) -> Option<UseId> {
        Some(id - u64::from(link)).filter(|&target| link != 0 && target >= self.forgotten_uses)
    }

    fn use_mut(&mut self, id: UseId) -> &mut Use {
        &mut self.uses[(id - self.forgotten_uses) as usize]
    }
}
