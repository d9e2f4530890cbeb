//! The unified engine's decisions for one device: what to prefetch, when to wait, what to evict.
//!
//! Managed memory is right wherever its pages are, so all but one of these decisions affect speed
//! alone. The exception is [`Move::Discard`], and the caller says what is dead.
//!
//! The unit is the *piece*: the part of an allocation inside one aligned 2 MiB chunk, which is what
//! the driver evicts at a time. The *window* is the pieces of the operations in flight.

mod pieces;
mod victims;

use alloc::{collections::BTreeMap, vec::Vec};
use core::ops::Range;

use crate::forecast::Forecast;
use pieces::{Allocations, Piece};
pub use victims::IsDead;
use victims::{Candidates, Victims};

use crate::tuning::TUNING;

/// A kernel, copy or fill. Its ranges may overlap, and need not be managed memory.
#[derive(Clone, Copy, Debug)]
pub struct Operation<'a> {
    /// Rises from one operation to the next, and is never zero.
    pub number: u64,
    /// Equal for launches of the same kernel.
    pub kind: u64,
    /// The blocks to prefetch, the most certain first.
    pub wanted: &'a [Range<u64>],
    /// The blocks that its arguments point at, wanted or not.
    pub used: &'a [Range<u64>],
}

/// An order to the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// Prefetch to the device.
    Fetch,
    /// Prefetch to the host.
    Evict,
    /// Throw the contents away.
    Discard,
}

/// Moves in the order in which they must happen. No range spans two allocations.
pub type Moves = Vec<(Move, Range<u64>)>;

/// See the [module](self).
#[derive(Default)]
pub struct Prefetcher {
    capacity: u64,
    allocations: Allocations,
    /// The pieces believed to be on the device, by start.
    resident: BTreeMap<u64, Piece>,
    resident_bytes: u64,
    /// For each operation in flight, the bytes of the pieces that no later one uses.
    in_flight: BTreeMap<u64, u64>,
    window_bytes: u64,
    /// The last operation that may have made the driver evict on its own. What was fetched up to
    /// then may be gone.
    doubted_at: u64,
    clock: u64,
    forecast: Forecast,
    victims: Victims,
}

impl Prefetcher {
    /// For a device with `capacity` bytes to give to managed memory.
    pub fn new(capacity: u64) -> Self {
        Self {
            capacity,
            ..Self::default()
        }
    }

    /// The bytes believed to be on the device.
    pub fn resident_bytes(&self) -> u64 {
        self.resident_bytes
    }

    /// Adds a managed allocation.
    pub fn allocate(&mut self, range: Range<u64>) {
        self.allocations.add(range);
    }

    /// Forgets the allocation that begins at `start`.
    pub fn free(&mut self, start: u64) {
        if let Some(range) = self.allocations.remove(start) {
            while let Some((&start, _)) = self.resident.range(range.clone()).next() {
                self.forget(start);
            }
            self.forecast.end_blocks(range);
        }
    }

    /// The framework has made a new block where others may have been.
    pub fn block_created(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.forecast.end_blocks(range);
        }
    }

    /// Whether the oldest operation in flight has to finish before this one's blocks may come,
    /// because together they would pass `factor` percent of the device.
    pub fn must_wait(&self, operation: &Operation<'_>, factor: u32) -> bool {
        let is_new = |piece: &&Range<u64>| {
            (self.resident.get(&piece.start)).is_none_or(|piece| !self.is_in_window(piece))
        };
        let wanted = self.wanted_pieces(operation);
        let added: u64 = wanted.iter().filter(is_new).map(bytes).sum();
        let share = u128::from(self.capacity) * u128::from(factor) / 100;
        added > 0 && self.window_bytes > 0 && u128::from(self.window_bytes + added) > share
    }

    /// Puts an operation in flight, and adds to `moves` what must happen before it runs.
    pub fn begin(&mut self, operation: &Operation<'_>, is_dead: &impl IsDead, moves: &mut Moves) {
        let number = operation.number;
        self.clock += 1;
        self.in_flight.insert(number, 0);
        let blocks = [operation.used, operation.wanted].into_iter().flatten();
        let blocks = blocks.filter(|block| !block.is_empty());
        self.forecast.record(operation.kind, blocks.cloned());

        let mut missing = self.wanted_pieces(operation);
        missing.retain(|piece| !self.touch(piece.start, number));
        for piece in &missing {
            self.forget(piece.start);
        }
        let needed: u64 = missing.iter().map(bytes).sum();
        self.shrink_to(self.capacity.saturating_sub(needed), is_dead, moves);
        let mut overflow = 0;
        for piece in missing {
            if self.resident_bytes + bytes(&piece) > self.capacity {
                overflow += bytes(&piece);
            } else {
                self.admit(&piece, number);
                self.push(moves, Move::Fetch, piece);
            }
        }

        // What is used but absent comes by faults, and the driver makes room as it sees fit.
        let mut absent = 0;
        for block in operation.used {
            let mut present = 0;
            for piece in self.resident_in(block) {
                self.touch(piece.start, number);
                present += bytes(&piece);
            }
            absent += self.allocations.bytes_in(block).saturating_sub(present);
        }
        if self.is_crowded() && overflow + absent > self.capacity - self.resident_bytes {
            self.doubted_at = number;
        }
    }

    /// Adds to `moves` the evictions that keep room for later operations.
    pub fn make_room(&mut self, is_dead: &impl IsDead, moves: &mut Moves) {
        if self.is_crowded() {
            let target = self.capacity - self.capacity / TUNING.unified_reserve_divisor;
            self.shrink_to(target, is_dead, moves);
        }
    }

    /// Takes an operation out of the window.
    pub fn finish(&mut self, number: u64) {
        self.window_bytes -= self.in_flight.remove(&number).unwrap_or(0);
    }

    /// Takes the oldest operation out of the window although it has not finished.
    pub fn give_up_on_oldest(&mut self) {
        self.window_bytes -= self.in_flight.pop_first().map_or(0, |(_, bytes)| bytes);
    }

    fn is_crowded(&self) -> bool {
        self.allocations.bytes() > self.capacity
    }

    fn is_in_window(&self, piece: &Piece) -> bool {
        piece.is_in_window(&self.in_flight)
    }

    fn next_victim(&mut self, is_dead: &impl IsDead) -> Option<(Range<u64>, u64)> {
        let candidates = Candidates {
            resident: &self.resident,
            in_flight: &self.in_flight,
            clock: self.clock,
        };
        self.victims.next(&candidates, &mut self.forecast, is_dead)
    }

    /// Each piece once, in the order of the blocks, and hardly more than the device holds. A block
    /// larger than the device is left to fault.
    fn wanted_pieces(&self, operation: &Operation<'_>) -> Vec<Range<u64>> {
        let mut seen = alloc::collections::BTreeSet::new();
        let mut total = 0;
        (operation.wanted.iter())
            .filter(|block| self.allocations.bytes_in(block) <= self.capacity)
            .flat_map(|block| self.allocations.pieces(block))
            .filter(|piece| seen.insert(piece.start))
            .take_while(|piece| {
                let has_room = total <= self.capacity;
                total += bytes(piece);
                has_room
            })
            .collect()
    }

    fn resident_in(&self, block: &Range<u64>) -> Vec<Range<u64>> {
        pieces::overlapping(&self.resident, block, |piece| piece.end).collect()
    }

    /// Moves a piece into the window. False if it may not be on the device.
    fn touch(&mut self, start: u64, number: u64) -> bool {
        let Some(piece) = self.resident.get_mut(&start) else {
            return false;
        };
        let size = piece.end - start;
        match self.in_flight.get_mut(&piece.last_operation) {
            Some(earlier) => *earlier -= size,
            None => self.window_bytes += size,
        }
        *self.in_flight.entry(number).or_default() += size;
        (piece.last_operation, piece.touched_at) = (number, self.clock);
        piece.fetched_for > self.doubted_at
    }

    fn admit(&mut self, range: &Range<u64>, number: u64) {
        self.resident
            .insert(range.start, Piece::new(range.end, number));
        self.resident_bytes += bytes(range);
        self.touch(range.start, number);
    }

    fn forget(&mut self, start: u64) {
        if let Some(piece) = self.resident.remove(&start) {
            let size = piece.end - start;
            self.resident_bytes -= size;
            if let Some(held) = self.in_flight.get_mut(&piece.last_operation) {
                *held -= size;
                self.window_bytes -= size;
            }
        }
    }

    /// Sends away pieces outside the window, until `target` bytes remain or none is left.
    fn shrink_to(&mut self, target: u64, is_dead: &impl IsDead, moves: &mut Moves) {
        let mut leaving = Vec::new();
        while self.resident_bytes > target.max(self.window_bytes) {
            let Some((range, last_operation)) = self.next_victim(is_dead) else {
                break;
            };
            self.forget(range.start);
            leaving.push((is_dead(&range, last_operation), range));
        }
        leaving.sort_unstable_by_key(|(is_dead, range)| (*is_dead, range.start));
        for (is_dead, range) in leaving {
            self.push(
                moves,
                if is_dead { Move::Discard } else { Move::Evict },
                range,
            );
        }
    }

    fn push(&self, moves: &mut Moves, kind: Move, range: Range<u64>) {
        match moves.last_mut() {
            Some((last_kind, last))
                if *last_kind == kind
                    && last.end == range.start
                    && !self.allocations.begins_at(range.start) =>
            {
                last.end = range.end;
            }
            _ => moves.push((kind, range)),
        }
    }
}

fn bytes(range: &Range<u64>) -> u64 {
    range.end - range.start
}
