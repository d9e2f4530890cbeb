//! A framework's hints: which blocks the next kernel will want, and how far its word is trusted.
//!
//! A block is *queued* from its creation or its first activation until a kernel takes it or the
//! framework withdraws it. For a creation, that is the tensor's [`Phase::New`] in the tracker, so a
//! malloc and a free each change one map. Every method is lock-free. Null, empty, backward and
//! unmatched calls do nothing.

mod activations;
mod evidence;
mod news;

pub use evidence::{BestEvidence, Evidence};

use crate::{
    epoch::Guard,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    tensor_map::Phase,
    tracker::{Tracker, is_valid},
};
use activations::{Activations, unqueue};
use alloc::vec::Vec;
use core::ops::Range;
use news::News;

const EVERYWHERE: Range<u64> = 0..u64::MAX;

/// Why a block was queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The framework allocated it.
    Created,
    /// The framework activated it.
    Activated,
}

/// The activation counts, and the set of blocks that are queued for the next kernel.
pub struct Hints {
    tracker: &'static Tracker,
    activations: Activations,
    /// Relaxed: the program orders an activation before the calls that must see it.
    has_activated: AtomicBool,
    created: News,
    activated: News,
}

impl Hints {
    /// No hints, for the tensors of `tracker`. It allocates nothing, and can be a `static`.
    #[cfg(not(loom))]
    pub const fn new(tracker: &'static Tracker) -> Self {
        Self {
            tracker,
            activations: Activations::new(),
            has_activated: AtomicBool::new(false),
            created: News::new(),
            activated: News::new(),
        }
    }

    /// No hints. Loom's atomics cannot be made in a constant.
    #[cfg(loom)]
    pub fn new(tracker: &'static Tracker) -> Self {
        Self {
            tracker,
            activations: Activations::default(),
            has_activated: AtomicBool::new(false),
            created: News::default(),
            activated: News::default(),
        }
    }

    /// True only if there is nothing to undo or withdraw, which spares the caller a guard.
    #[inline]
    pub fn is_vacant(&self) -> bool {
        !self.has_activated.load(Relaxed)
    }

    /// Counts an activation of these bounds. The first queues the block.
    #[inline]
    pub fn activate(&self, block: Range<u64>, guard: &Guard) {
        if self.is_vacant() {
            self.has_activated.store(true, Relaxed);
        }
        if is_valid(&block) && self.activations.add(block.clone(), guard) {
            self.activated.add(block);
        }
    }

    /// Undoes an activation of the same bounds. The last withdraws the block.
    #[inline]
    pub fn deactivate(&self, block: Range<u64>, guard: &Guard) {
        if self.activations.remove(block.clone(), guard) && !self.created.is_empty() {
            self.tracker.tensors.claim(block, guard);
        }
    }

    /// Queues a tensor that the tracker has just been given. It leaves the queue if it leaves there.
    #[inline]
    pub fn created(&self, block: Range<u64>) {
        self.created.add(block);
    }

    /// Withdraws the activated blocks that overlap memory that was freed. They stay counted.
    #[inline]
    pub fn freed(&self, range: Range<u64>, guard: &Guard) {
        (self.activations).for_each(range, guard, |block| _ = unqueue(block.value()));
    }

    /// Takes the queued blocks that are `wanted`, in address order. Each hint goes to one taker.
    pub fn take(
        &self,
        wanted: impl Fn(&Range<u64>) -> bool,
        guard: &Guard,
        mut take: impl FnMut(Range<u64>, Reason),
    ) {
        let tensors = &self.tracker.tensors;
        let mut blocks = Vec::new();
        if !self
            .created
            .collect(|block| blocks.push((block, Reason::Created)))
        {
            tensors.scan(EVERYWHERE, guard, |tensor| {
                blocks.extend(
                    (tensor.phase == Phase::New).then(|| (tensor.range(), Reason::Created)),
                );
                None::<()>
            });
        }
        if !self
            .activated
            .collect(|block| blocks.push((block, Reason::Activated)))
        {
            self.activations.for_each(EVERYWHERE, guard, |block| {
                let is_queued = block.value().load(Relaxed);
                blocks.extend(is_queued.then(|| (block.range(), Reason::Activated)));
            });
        }
        blocks.sort_unstable_by_key(|(block, reason)| (block.start, block.end, *reason as u8));
        blocks.dedup();
        for hints in blocks.chunk_by(|first, second| first.0 == second.0) {
            let block = hints[0].0.clone();
            let is_new = hints[0].1 == Reason::Created
                && (tensors.get(block.start, guard))
                    .is_some_and(|tensor| tensor.range() == block && tensor.phase == Phase::New);
            let activation = self.activations.get(block.clone(), guard);
            let activation = activation.filter(|queued| queued.load(Relaxed));
            if !is_new && activation.is_none() {
                continue;
            }
            if !wanted(&block) {
                is_new.then(|| self.created.add(block.clone()));
                activation.inspect(|_| self.activated.add(block));
                continue;
            }
            let is_activated = activation.is_some_and(unqueue);
            if is_new && tensors.claim(block.clone(), guard) {
                take(block, Reason::Created);
            } else if is_activated {
                take(block, Reason::Activated);
            }
        }
    }
}
