//! What the calls that allocate and free keep for one GPU. No launch looks at it.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::thread::ThreadId;

use cuda_sys_shim::cuda::*;
use ulms_core::arena::Arena;
use ulms_core::swelling::Swelling;

use super::contexts::Known;
use super::memory::Memory;
use crate::driver::{Event, Stream};

pub struct Space {
    pub arena: Arena,
    /// Room on a nearly full card for what the start of paging needs of the driver.
    pub cushion: Option<Cushion>,
    pub swelling: Swelling,
    /// Freed during a capture, when the device cannot be waited for.
    pub deferred: Vec<Range<u64>>,
    /// Freed in stream order, oldest first.
    pub pending: VecDeque<Pending>,
    pub anchors: Anchors,
    /// The allocations in which nothing dies.
    pub holds: Anchors,
}

impl Space {
    pub fn new(arena: Arena) -> Self {
        let (cushion, swelling, deferred, pending, anchors, holds) = Default::default();
        Self {
            arena,
            cushion,
            swelling,
            deferred,
            pending,
            anchors,
            holds,
        }
    }
}

/// Device memory that is never used, and goes back to the driver when this is dropped.
pub struct Cushion(pub Memory);

impl Drop for Cushion {
    fn drop(&mut self) {
        self.0.release();
    }
}

/// Freed, with work that may use it still queued.
pub struct Pending {
    pub placed: Range<u64>,
    pub context: Arc<Known>,
    /// With its thread, if each has its own. `None` once the stream is destroyed.
    pub stream: Option<(Stream, Option<ThreadId>)>,
    pub event: Event,
    /// The program has asked its pool to keep what is freed.
    pub is_cached: bool,
}

impl Pending {
    pub fn is_finished(&self) -> bool {
        self.context.has_ended()
            || self.context.context.within(|| self.event.has_passed()) == Ok(true)
    }
}

/// What an anchor lasts for. Freeing the memory ends any.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Anchor {
    UntilFreed,
    Texture(CUtexObject),
    /// A graph or an executable graph, until it is destroyed.
    Graph(usize),
    /// A driver call under way, named by any address that is its own.
    Call(usize),
}

/// Each anchor is a start and an end within one allocation, and is in both sets.
#[derive(Default)]
pub struct Anchors {
    by_start: BTreeSet<(u64, u64, Anchor)>,
    by_anchor: BTreeSet<(Anchor, u64, u64)>,
}

impl Anchors {
    pub fn has(&self, anchor: Anchor, range: &Range<u64>) -> bool {
        self.by_anchor.contains(&(anchor, range.start, range.end))
    }

    pub fn insert(&mut self, anchor: Anchor, range: &Range<u64>) -> bool {
        self.by_start.insert((range.start, range.end, anchor));
        self.by_anchor.insert((anchor, range.start, range.end))
    }

    pub fn remove(&mut self, anchor: Anchor, range: &Range<u64>) {
        self.by_start.remove(&(range.start, range.end, anchor));
        self.by_anchor.remove(&(anchor, range.start, range.end));
    }

    pub fn of(&self, anchor: Anchor) -> Vec<(Anchor, Range<u64>)> {
        let own = self.by_anchor.range((anchor, 0, 0)..(anchor, u64::MAX, 0));
        own.map(|&(anchor, start, end)| (anchor, start..end))
            .collect()
    }

    /// The anchors in whole allocations.
    pub fn within(&self, range: &Range<u64>) -> impl Iterator<Item = (Anchor, Range<u64>)> {
        let first_at = |start| (start, 0, Anchor::UntilFreed);
        (self.by_start)
            .range(first_at(range.start)..first_at(range.end))
            .map(|&(start, end, anchor)| (anchor, start..end))
    }
}
