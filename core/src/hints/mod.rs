//! A framework's hints: which blocks the next kernel will want, and how far its word is trusted.
//!
//! Frameworks name the same blocks over and over, so a block's entry outlives its hints, and most
//! calls are one lookup and one exchange. Every method is lock-free. Null, empty, backward and
//! unmatched calls do nothing.

mod evidence;
mod news;

pub use evidence::{BestEvidence, Evidence};

use crate::{
    block_map::{Block, BlockMap, Order},
    epoch::Guard,
    sync::atomic::{
        AtomicBool, AtomicU64, AtomicUsize,
        Ordering::{Relaxed, SeqCst},
        fence,
    },
    tracker::is_valid,
};
use core::{cell::Cell, ops::Range};
use news::News;

/// Past this many entries, each new one looks at a few others and removes those that are idle.
const ROOMY: usize = 1 << 16;
const SWEEP_STEP: usize = 4;
/// Of the entries that a new one overlaps, idle ones past this many go. They would slow every later
/// call there, as with a view that grows by a row at each step.
const MOST_NEIGHBOURS: usize = 4;

/// An entry's state is these two flags, and above them its count of activations. Zero is idle.
const QUEUED: u64 = 1;
const CREATED: u64 = 2;
const FLAGS: u64 = QUEUED | CREATED;
const ONE_ACTIVATION: u64 = 4;
/// The state of an idle entry that is being removed, for good.
const GONE: u64 = u64::MAX;

struct Hint {
    state: AtomicU64,
    /// False only if no other entry overlaps this one, which spares a free its search. Relaxed: the
    /// fences in `replace` and `withdraw_overlapping` order it.
    may_overlap: AtomicBool,
}

type Entry = Block<Hint>;

/// Why a block was queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The framework allocated it.
    Created,
    /// The framework activated it.
    Activated,
}

/// The activation counts, and the set of blocks that are queued for the next kernel.
#[derive(Default)]
pub struct Hints {
    entries: BlockMap<Hint>,
    news: News,
    /// These two only pace the sweep, so every access is Relaxed.
    entry_count: AtomicUsize,
    swept_to: AtomicU64,
}

/// Changes an entry's state unless `change` declines or the entry has gone. Returns the old state.
#[inline]
fn update(entry: &Entry, change: impl Fn(u64) -> Option<u64>) -> Option<u64> {
    let change = |state| (state != GONE).then(|| change(state)).flatten();
    // Unmodelled: see `News::add`.
    entry
        .value()
        .state
        .fetch_update(SeqCst, SeqCst, change)
        .ok()
}

fn unqueue(state: u64) -> Option<u64> {
    (state & QUEUED != 0).then_some(state & !FLAGS)
}

impl Hints {
    /// No hints. It allocates nothing, and can be a `static`.
    #[cfg(not(loom))]
    pub const fn new() -> Self {
        Self {
            entries: BlockMap::new(),
            news: News::new(),
            entry_count: AtomicUsize::new(0),
            swept_to: AtomicU64::new(0),
        }
    }

    /// True only if there is nothing to undo or withdraw, which spares the caller a pin.
    #[inline]
    pub fn is_vacant(&self) -> bool {
        self.entries.is_vacant()
    }

    /// Counts an activation of these bounds. The first queues the block.
    #[inline]
    pub fn activate(&self, block: Range<u64>, guard: &Guard) {
        self.raise(block, guard, |state| {
            (state + ONE_ACTIVATION) | if state < ONE_ACTIVATION { QUEUED } else { 0 }
        });
    }

    /// Undoes an activation of the same bounds. The last withdraws the block.
    #[inline]
    pub fn deactivate(&self, block: Range<u64>, guard: &Guard) {
        if let Some(entry) = self.entries.get_exact(block, guard) {
            update(entry, |state| {
                let rest = state.checked_sub(ONE_ACTIVATION)?;
                Some(if rest < ONE_ACTIVATION { 0 } else { rest })
            });
        }
    }

    /// Queues a block that the framework has allocated.
    #[inline]
    pub fn created(&self, block: Range<u64>, guard: &Guard) {
        self.raise(block, guard, |state| state | FLAGS);
    }

    /// Withdraws whatever overlaps memory that was freed. Activations stay counted.
    #[inline]
    pub fn freed(&self, range: Range<u64>, guard: &Guard) {
        match self.entries.get_exact(range.clone(), guard) {
            Some(own) if !own.value().may_overlap.load(Relaxed) => _ = update(own, unqueue),
            own => self.withdraw_overlapping(range, own, guard),
        }
    }

    fn withdraw_overlapping(&self, range: Range<u64>, own: Option<&Entry>, guard: &Guard) {
        let note_overlap =
            |is_possible| own.map(|own| own.value().may_overlap.store(is_possible, Relaxed));
        if note_overlap(false).is_some() {
            // SeqCst: see `replace`.
            fence(SeqCst);
        }
        self.entries.for_each(range.clone(), guard, |entry| {
            update(entry, unqueue);
            // The very same bounds will probably be back; others would slow each later search.
            if entry.range() != range && !self.remove_if_idle(entry, guard) {
                note_overlap(true);
            }
        });
    }

    /// Takes the queued blocks that are `wanted`, in address order. Each goes to one taker.
    pub fn take(
        &self,
        wanted: impl Fn(&Range<u64>) -> bool,
        guard: &Guard,
        mut take: impl FnMut(Range<u64>, Reason),
    ) {
        let offer = |entry: &Entry| {
            let is_left = Cell::new(false);
            let state = update(entry, |state| {
                let unqueued = unqueue(state)?;
                is_left.set(!wanted(&entry.range()));
                (!is_left.get()).then_some(unqueued)
            });
            match state {
                Some(state) if state & CREATED != 0 => take(entry.range(), Reason::Created),
                Some(_) => take(entry.range(), Reason::Activated),
                None if is_left.get() => self.news.add(entry.range()),
                None => {}
            }
        };
        match self.news.collect() {
            Some(blocks) => (blocks.into_iter())
                .filter_map(|block| self.entries.get_exact(block, guard))
                .for_each(offer),
            None => self.entries.for_each(0..u64::MAX, guard, offer),
        }
    }

    /// Changes the state of a block's entry, which is made if there is none.
    #[inline]
    fn raise(&self, block: Range<u64>, guard: &Guard, change: impl Fn(u64) -> u64) {
        if !is_valid(&block) {
            return;
        }
        let mut entry = self.entries.get_exact(block.clone(), guard);
        let before = loop {
            if let Some(before) = entry.and_then(|entry| update(entry, |state| Some(change(state))))
            {
                break before;
            }
            entry = self.replace(entry, block.clone(), change(0), guard);
            if entry.is_none() {
                break 0;
            }
        };
        if change(before) & !before & QUEUED != 0 {
            self.news.add(block);
        }
    }

    /// Makes an entry with `state`, or returns the one that another thread has just made.
    #[cold]
    fn replace<'g>(
        &'g self,
        gone: Option<&Entry>,
        block: Range<u64>,
        state: u64,
        guard: &'g Guard,
    ) -> Option<&'g Entry> {
        // The thread that marked it may be stalled.
        gone.map(|gone| self.entries.remove_block(gone, guard));
        if self.entry_count.load(Relaxed) > ROOMY {
            self.sweep(guard);
        }
        let hint = Hint {
            state: AtomicU64::new(state),
            may_overlap: AtomicBool::new(true),
        };
        let insertion = self.entries.insert(block.clone(), hint, guard);
        // SeqCst: a free that clears a neighbour's flag either finds this entry and sets the flag
        // again, or clears it before the store below.
        fence(SeqCst);
        let mut seen = 0;
        self.entries.for_each(block, guard, |other| {
            other.value().may_overlap.store(true, Relaxed);
            seen += 1;
            if seen > MOST_NEIGHBOURS {
                self.remove_if_idle(other, guard);
            }
        });
        self.entry_count
            .fetch_add(insertion.is_new().into(), Relaxed);
        (!insertion.is_new()).then(|| insertion.block())
    }

    fn remove_if_idle(&self, entry: &Entry, guard: &Guard) -> bool {
        let is_idle = update(entry, |state| (state == 0).then_some(GONE)).is_some();
        if is_idle {
            self.entries.remove_block(entry, guard);
            self.entry_count.fetch_sub(1, Relaxed);
        }
        is_idle
    }

    fn sweep(&self, guard: &Guard) {
        let (from, mut seen) = (self.swept_to.load(Relaxed), 0);
        let stop = self
            .entries
            .scan(from..u64::MAX, Order::Ascending, guard, |entry| {
                self.remove_if_idle(entry, guard);
                seen += usize::from(entry.start() >= from);
                (seen == SWEEP_STEP).then(|| entry.start() + 1)
            });
        self.swept_to.store(stop.unwrap_or(0), Relaxed);
    }
}
