//! Pointers that lie just outside the block that they stand for.

use crate::arena::is_likely_decoy;
use crate::epoch::Guard;
use crate::tracker::{Block, Tracker};

/// An array that is indexed from 1 in two dimensions has its pointer a row and an element early.
pub const LONGEST_ROW: u64 = 16 << 20;
const WIDEST_ELEMENT: u64 = 16;
/// A pointer at the very start of a block nearly always means that block, so less is allowed for.
const LONGEST_ROW_FROM_A_START: u64 = 256 << 10;

/// Visits each block, except the one around `address`, that ends there or begins a row after it.
pub fn for_each_neighbour(
    tracker: &Tracker,
    address: u64,
    guard: &Guard,
    mut visit: impl FnMut(Block),
) {
    let own = tracker.resolve(address, guard);
    let is_start = own.is_some_and(|own| own.range.start == address);
    let before = tracker.resolve(address.wrapping_sub(1), guard);
    before
        .filter(|block| block.range.end == address)
        .map(&mut visit);
    let (longest, least_rows) = match is_start {
        true => (LONGEST_ROW_FROM_A_START, 2),
        false => (LONGEST_ROW, 1),
    };
    let ahead = address..address.saturating_add(longest + WIDEST_ELEMENT + 1);
    tracker.for_each_block(ahead, guard, |block| {
        let (start, bytes) = (block.range.start, block.range.end - block.range.start);
        if start > address && start - address <= bytes / least_rows + WIDEST_ELEMENT {
            visit(block);
        }
    });
}

/// For an address that lies in no block: the first one that it may be a row before.
pub fn block_after(tracker: &Tracker, address: u64, guard: &Guard) -> Option<Block> {
    let mut first = None;
    if !is_likely_decoy(address) {
        for_each_neighbour(tracker, address, guard, |block| {
            _ = first.get_or_insert(block)
        });
    }
    first
}
