//! A framework's hints: which blocks the next kernel will want, and how far its word is trusted.
//!
//! Every method is lock-free. Null, empty, backward and unmatched calls do nothing.

use crate::{
    block_map::{BlockMap, Released},
    epoch::Guard,
    sync::atomic::{
        AtomicU8,
        Ordering::{Relaxed, SeqCst},
        fence,
    },
    tracker::is_valid,
};
use core::ops::Range;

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
    /// A block's references are its activations.
    active: BlockMap<()>,
    queued: BlockMap<Reason>,
}

impl Hints {
    /// No hints. It allocates nothing, and can be a `static`.
    #[cfg(not(loom))]
    pub const fn new() -> Self {
        Self {
            active: BlockMap::new(),
            queued: BlockMap::new(),
        }
    }

    /// Counts an activation of these bounds. The first queues the block.
    #[inline]
    pub fn activate(&self, block: Range<u64>, guard: &Guard) {
        if is_valid(&block) && self.active.acquire(block.clone(), (), guard).is_new() {
            // SeqCst: with the fence in `deactivate`. Either this thread sees that the block was
            // withdrawn and queues it, or that one sees it active again.
            fence(SeqCst);
            self.queued.insert(block, Reason::Activated, guard);
        }
    }

    /// Undoes an activation of the same bounds. The last withdraws the block.
    #[inline]
    pub fn deactivate(&self, block: Range<u64>, guard: &Guard) {
        if let Released::Last(_) = self.active.release(block.clone(), guard)
            && let Released::Last(_) = self.queued.release(block.clone(), guard)
        {
            // SeqCst: see `activate`.
            fence(SeqCst);
            if self.active.get_exact(block.clone(), guard).is_some() {
                self.queued.insert(block, Reason::Activated, guard);
            }
        }
    }

    /// Queues a block that the framework has allocated.
    #[inline]
    pub fn created(&self, block: Range<u64>, guard: &Guard) {
        if is_valid(&block) {
            self.queued.insert(block, Reason::Created, guard);
        }
    }

    /// Withdraws whatever overlaps memory that was freed. Activations stay counted.
    #[inline]
    pub fn freed(&self, range: Range<u64>, guard: &Guard) {
        self.queued.remove_overlapping(range, guard, |_| {});
    }

    /// Takes the queued blocks that are `wanted`, in address order. Each goes to one taker.
    pub fn take(
        &self,
        wanted: impl Fn(&Range<u64>) -> bool,
        guard: &Guard,
        mut take: impl FnMut(Range<u64>, Reason),
    ) {
        self.queued.for_each(0..u64::MAX, guard, |block| {
            if wanted(&block.range()) && self.queued.remove_block(block, guard) {
                take(block.range(), *block.value());
            }
        });
    }
}

/// The best source of knowledge that the program has shown, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Evidence {
    /// Only kernel arguments.
    Nothing,
    /// It calls cuDNN.
    Cudnn,
    /// Its framework reports allocations.
    Malloc,
    /// Its framework activates tensors.
    Activation,
}

impl Evidence {
    /// The percentage of the device that kernels in flight may use, unless the user fixed one.
    pub fn factor(self) -> u32 {
        match self {
            Self::Nothing => 60,
            Self::Malloc => 80,
            Self::Cudnn | Self::Activation => 100,
        }
    }

    #[inline]
    fn from_rank(rank: u8) -> Self {
        [Self::Nothing, Self::Cudnn, Self::Malloc, Self::Activation][usize::from(rank % 4)]
    }
}

/// The best [`Evidence`] so far. Relaxed throughout: it guides guesses, and publishes nothing.
#[derive(Default)]
pub struct BestEvidence(AtomicU8);

impl BestEvidence {
    /// [`Evidence::Nothing`].
    #[cfg(not(loom))]
    pub const fn new() -> Self {
        Self(AtomicU8::new(0))
    }

    /// The best so far.
    #[inline]
    pub fn get(&self) -> Evidence {
        Evidence::from_rank(self.0.load(Relaxed))
    }

    /// Notes some evidence. Returns the new factor to the one caller that changed it.
    #[inline]
    pub fn note(&self, evidence: Evidence) -> Option<u32> {
        if evidence <= self.get() {
            return None;
        }
        let before = Evidence::from_rank(self.0.fetch_max(evidence as u8, Relaxed));
        (before < evidence && before.factor() != evidence.factor()).then(|| evidence.factor())
    }
}
