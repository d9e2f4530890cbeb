//! The page table, and the policy that chooses which page moves next.
//!
//! A *page* is a fixed-size piece of the program's addresses. Its contents are in a *frame* of
//! device memory, in a *slot* of pinned host memory, in a *store*, or nowhere if it holds no data. An
//! *operation* is a kernel, copy or fill; its *ticket* waits until the pages that it touches are
//! mapped, and then holds them in place until it completes. A *move* changes where one page is.
//!
//! Whatever the forecast says, these hold:
//!
//! - No page moves while a ready, uncompleted operation may touch it, and no operation becomes
//!   ready while one of its pages is moving.
//! - A sector that has been mapped keeps its contents, whether or not an operation named it, until
//!   it is dead and the operations that were ready by then have completed.
//! - No move takes a frame, or puts a page off the card, beyond the capacity.
//! - Given [`Room`], every ticket becomes ready once the moves finish and the ready operations
//!   complete. An expedited one needs only the moves.

mod births;
mod deaths;
mod lifetimes;
mod location;
mod moves;
mod pager;
mod pages;
mod plan;
mod planning;
mod sectors;
mod service;
mod spread;
mod tickets;

use core::ops::Range;

pub(crate) use lifetimes::Lifetimes;
pub use location::{Extent, Location, Tier};
pub use pager::Pager;
pub use sectors::{Sectors, pages_of};
pub use tickets::Ticket;

use crate::tuning::TUNING;

/// With larger ones, the frames that moves need would cost more than the mappings that they save.
pub const LARGEST_PAGE_BYTES: u64 = 32 << 20;

/// The page size for a device budget. Mapping costs the same at any size, so large budgets get
/// large pages; small ones cannot afford the memory that partly used pages waste.
pub fn page_bytes_for(budget: u64) -> u64 {
    const MIB: u64 = 1 << 20;
    match budget / MIB {
        0..16 => 2 * MIB,
        16..512 => 4 * MIB,
        512..1024 => 8 * MIB,
        1024..4096 => 16 * MIB,
        _ => LARGEST_PAGE_BYTES,
    }
}

/// A page can leave only when there is room for it, so there must be some to spare.
pub const LEAST_SPARE_PAGES: usize = 2;

/// The room off the card that `pages` need beside `frames`, in pages: the least that works, and
/// enough to evict ahead of need.
pub fn room_for(pages: usize, frames: usize, page_bytes: u64) -> (usize, usize) {
    match pages.saturating_sub(frames) {
        0 => (0, 0),
        excess => {
            let ahead =
                excess / 16 + (frames / 4).min((TUNING.evicted_ahead_bytes / page_bytes) as usize);
            (
                excess + LEAST_SPARE_PAGES,
                excess + ahead.max(LEAST_SPARE_PAGES),
            )
        }
    }
}

/// What there is off the card for the next move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// One more page can leave the card.
    pub can_evict: bool,
    /// One more page can be mapped from a slot.
    pub has_slot: bool,
    /// If not, it is worth waiting for a slot.
    pub expects_slot: bool,
}

impl Room {
    /// Enough for any move.
    pub const AMPLE: Self = Self {
        can_evict: true,
        has_slot: true,
        expects_slot: true,
    };
}

/// A kernel, copy or fill.
#[derive(Clone, Copy, Debug)]
pub struct Operation<'a> {
    /// Equal for launches of the same kernel.
    pub kind: u64,
    /// What its arguments point at, in their order. Ranges may repeat or overlap.
    pub touches: &'a [Touch],
    /// Whether it may touch more.
    pub access: Access,
}

impl<'a> Operation<'a> {
    /// The touches that should be on the card.
    pub fn wanted(&self) -> &'a [Touch] {
        match self.access {
            Access::Partial(count) => self.touches.get(..count).unwrap_or(self.touches),
            Access::Listed | Access::Unbounded => self.touches,
        }
    }
}

/// A range that an operation may read and write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Touch {
    /// The addresses.
    pub range: Range<u64>,
    /// The framework has already dropped this block.
    pub dropped: bool,
}

/// What an operation may touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Its touches only.
    Listed,
    /// The same, but only so many of them should be on the card. The rest need only be mapped.
    Partial(usize),
    /// Anything that is not dead, through pointers that its arguments do not show.
    Unbounded,
}

/// An order to the engine, answered with [`Pager::finish_move`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    /// The page's address.
    pub page: u64,
    /// What to do with it.
    pub kind: MoveKind,
    /// Where it is now.
    pub from: Option<Location>,
    /// The parts that hold data. A fetch may have none.
    pub data: Sectors,
}

/// What a move does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MoveKind {
    /// Map a frame under an empty page.
    Back,
    /// Unmap its slot if that is mapped, copy it into a frame, and map that.
    Fetch,
    /// Unmap it, copy it to a store or a slot, and free the frame.
    Evict,
    /// Unmap a page with no data if it is mapped, and free its memory.
    Discard,
    /// Map the page's slot at its address, first moving it to one if it has none.
    MapHost,
}
