//! What a close reading of some bytes finds besides plain addresses: offsets, and addresses that are
//! unaligned or carry a tag.
//!
//! Ordinary data imitates both now and then, so the rules ask for more than a match.

use alloc::vec::Vec;
use core::ops::Range;

use super::offsets::{LARGEST_OFFSET, SCALES, own_range};
use crate::arena::is_likely_decoy;
use crate::epoch::Guard;
use crate::tracker::{Block, Tracker};

/// The bits above these are free for a tag, and so are those below an allocation's alignment.
const ADDRESS_BITS: u32 = 47;
const LOW_TAGS: u64 = 16;
/// One random word in thousands is a tagged address, so it counts only among a table's first words.
const FIRST_BYTES: usize = 256;
/// So many addresses there, or small numbers in a row, are no accident.
const ENOUGH: usize = 4;
/// The bits of a `float` between 1e-10 and 1e5, less its sign.
const USUAL_FLOATS: Range<u32> = 0x3000_0000..0x4800_0000;
/// A 32-bit number up to this is not one of those, and few random ones are so small.
const LARGEST_NARROW_OFFSET: u32 = 1 << 29;
const MOST_DOUBTFUL: usize = 64;

/// Calls `found(offset, address)` for each word of `bytes` that is in `addresses` but is unaligned
/// or tagged. `position` is where `bytes` begins in device memory or among a kernel's parameters.
pub fn find_disguised(
    bytes: &[u8],
    position: u64,
    addresses: &Range<u64>,
    mut found: impl FnMut(usize, u64),
) {
    let words = bytes.windows(8).filter_map(|word| word.first_chunk());
    for (offset, word) in words.map(|word| u64::from_le_bytes(*word)).enumerate() {
        let address = word & ((1 << ADDRESS_BITS) - 1);
        if addresses.contains(&address)
            && !is_likely_decoy(address)
            && (word != address || !position.wrapping_add(offset as u64).is_multiple_of(8))
        {
            found(offset, address);
        }
    }
}

/// See the [module](self).
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Clues {
    /// Ascending and distinct.
    offsets: Vec<i64>,
    /// These count as offsets only if they lead to the very start of a block.
    doubtful: Vec<i64>,
    addresses: Vec<u64>,
    has_disguised: bool,
}

impl Clues {
    /// `None` if there are none. The arguments are as for [`find_disguised`].
    pub fn read(
        bytes: &[u8],
        position: u64,
        addresses: &Range<u64>,
        tracker: &Tracker,
        guard: &Guard,
    ) -> Option<Self> {
        let mut clues = Self::default();
        clues.read_numbers(bytes);
        find_disguised(bytes, position, addresses, |offset, address| {
            // A 64-bit index of some millions, read three bytes early, starts a page.
            let is_index = (position + offset as u64) % 8 == 5 && address.trailing_zeros() >= 24;
            if let Some(block) = tracker.resolve(address, guard).filter(|_| !is_index) {
                clues.has_disguised |= address - block.range.start < LOW_TAGS;
                clues
                    .addresses
                    .extend((offset < FIRST_BYTES).then_some(address));
            }
        });
        clues.addresses.sort_unstable();
        clues.addresses.dedup();
        clues.has_disguised |= clues.addresses.len() >= ENOUGH;
        (clues != Self::default()).then_some(clues)
    }

    fn read_numbers(&mut self, bytes: &[u8]) {
        let wide = bytes.as_chunks().0.iter().map(|it| i64::from_le_bytes(*it));
        for number in wide.filter(|&it| it != 0 && it.unsigned_abs() < LARGEST_OFFSET) {
            let float = u32::try_from(number).map(|bits| bits & !(1 << 31));
            match float.is_ok_and(|bits| USUAL_FLOATS.contains(&bits)) {
                true => self.doubtful.push(number),
                false => self.offsets.push(number),
            }
        }
        let narrow = bytes.as_chunks().0.iter().map(|it| i32::from_le_bytes(*it));
        let run = narrow
            .take_while(|it| it.unsigned_abs() < LARGEST_NARROW_OFFSET)
            .filter(|&it| it != 0)
            .map(i64::from);
        match run.clone().nth(ENOUGH - 1).is_some() || bytes.len() < 4 * ENOUGH {
            true => self.offsets.extend(run),
            false => self.doubtful.extend(run),
        }
        self.doubtful.truncate(MOST_DOUBTFUL);
        self.offsets.sort_unstable();
        self.offsets.dedup();
    }

    /// Whether the bytes surely hold disguised addresses. The rest of their block may hold more.
    pub fn has_disguised_addresses(&self) -> bool {
        self.has_disguised
    }

    /// Visits the blocks that the bytes lead to, for a kernel that has the pointers in `bases`.
    pub fn follow(
        &self,
        tracker: &Tracker,
        bases: &[u64],
        guard: &Guard,
        mut visit: impl FnMut(Block),
    ) {
        let pointed = self.addresses.iter();
        (pointed.filter_map(|&address| tracker.resolve(address, guard))).for_each(&mut visit);
        for &base in bases {
            let own = own_range(tracker, base, guard);
            let is_other = |block: &Block| block.range != own && block.is_in_use();
            for scale in SCALES {
                let target = |offset: &i64| base.saturating_add_signed(offset * scale);
                let (mut rest, mut blocks) = (&self.offsets[..], Vec::new());
                let mut is_table = rest.len() <= MOST_DOUBTFUL;
                while let Some(first) = rest.first().map(target) {
                    let block = tracker.resolve(first, guard);
                    let next = || tracker.first_allocation_in(first..u64::MAX, guard);
                    let end = block.as_ref().map(|block| block.range.end).or_else(next);
                    let block = block.filter(is_other);
                    is_table |= block.as_ref().is_some_and(|it| it.range.start == first);
                    blocks.extend(block);
                    let passed = |offset: &i64| end.is_none_or(|end| target(offset) < end);
                    rest = &rest[rest.partition_point(passed).max(1)..];
                }
                // Many numbers of which none leads to the start of a block are indices.
                blocks.into_iter().filter(|_| is_table).for_each(&mut visit);
                for start in self.doubtful.iter().map(target) {
                    let block = tracker.resolve(start, guard).filter(is_other);
                    block.filter(|it| it.range.start == start).map(&mut visit);
                }
            }
        }
    }
}
