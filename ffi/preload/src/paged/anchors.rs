//! Memory that must not move, and memory that must not be taken for dead.

use std::collections::BTreeSet;
use std::ops::Range;

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashSet;
use ulms_core::epoch;

use super::device::owns;
use super::state::{State, lock};
use crate::blocks::TRACKER;
use crate::driver::{RelaxedCapture, Result};
use crate::gate;
use crate::work::{Nodes, Source, Transfer};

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

    fn insert(&mut self, anchor: Anchor, range: &Range<u64>) -> bool {
        self.by_start.insert((range.start, range.end, anchor));
        self.by_anchor.insert((anchor, range.start, range.end))
    }

    fn remove(&mut self, anchor: Anchor, range: &Range<u64>) {
        self.by_start.remove(&(range.start, range.end, anchor));
        self.by_anchor.remove(&(anchor, range.start, range.end));
    }

    fn of(&self, anchor: Anchor) -> Vec<(Anchor, Range<u64>)> {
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

impl State {
    /// Tells new pagers of the anchors made while the job fitted.
    pub fn apply_anchors(&mut self) {
        for (_, range) in Vec::from_iter(self.anchors.within(&(0..u64::MAX))) {
            if let Some(pager) = self.pager_at(range.start) {
                pager.anchor(range);
            }
        }
    }

    pub fn drop_anchors_in(&mut self, freed: &Range<u64>) {
        self.drop_anchors(self.anchors.within(freed).collect());
    }

    fn drop_anchors(&mut self, anchors: Vec<(Anchor, Range<u64>)>) {
        for (anchor, range) in anchors {
            self.anchors.remove(anchor, &range);
            if let Some(pager) = self.pager_at(range.start) {
                pager.unanchor(range);
            }
        }
    }

    fn add_anchor(&mut self, anchor: Anchor, range: Range<u64>) {
        if self.anchors.insert(anchor, &range)
            && let Some(pager) = self.pager_at(range.start)
        {
            pager.anchor(range);
        }
    }

    /// An address in each allocation that the nodes may use.
    fn addresses_in(&self, nodes: &Nodes) -> FxHashSet<u64> {
        let unseen = if nodes.is_unbounded {
            0..u64::MAX
        } else {
            0..0
        };
        let unseen = (self.allocations.overlapping(&unseen)).map(|it| it.range.start);
        nodes.all_addresses().chain(unseen).collect()
    }

    /// While `anchor` lasts, nothing in the allocation around `address` is taken for dead.
    fn hold(&mut self, anchor: Anchor, address: u64) -> Result {
        let guard = epoch::enter();
        let was_held = TRACKER.is_held(address, &guard);
        TRACKER.hold(address, &guard);
        let allocation = TRACKER.allocation_at(address, &guard);
        drop(guard);
        let Some(allocation) = allocation.filter(|_| owns(address)) else {
            return Ok(());
        };
        if !was_held {
            // These were on an earlier allocation at the same addresses.
            let stale = Vec::from_iter(self.holds.within(&allocation));
            (stale.iter()).for_each(|(anchor, range)| self.holds.remove(*anchor, range));
        }
        self.holds.insert(anchor, &allocation);
        if was_held {
            Ok(())
        } else {
            self.revive(&allocation)
        }
    }

    /// Lets the tensors die that were dropped while only `anchor` held them.
    fn let_go(&mut self, anchor: Anchor) {
        let guard = &epoch::enter();
        for (anchor, allocation) in self.holds.of(anchor) {
            self.holds.remove(anchor, &allocation);
            if self.holds.within(&allocation).next().is_none()
                && TRACKER.allocation_at(allocation.start, guard).as_ref() == Some(&allocation)
            {
                TRACKER.let_go(allocation.start, guard);
                self.report_dropped(&allocation);
            }
        }
    }
}

/// Puts a range in place, and keeps it there. Memory that is not ours is left alone.
pub fn anchor(anchor: Anchor, range: Range<u64>) -> Result {
    if !owns(range.start) {
        return Ok(());
    }
    let _relaxed = RelaxedCapture::begin();
    let mut state = lock();
    if let Anchor::UntilFreed | Anchor::Graph(_) = anchor {
        // Whoever else uses it does not know when the framework here drops a tensor.
        state.hold(anchor, range.start)?;
    }
    let parts: Vec<_> = (state.allocations.overlapping(&range))
        .map(|it| it.range.start.max(range.start)..it.range.end.min(range.end))
        .collect();
    let mut transfers = Vec::new();
    for part in parts {
        let bytes = (part.end - part.start) as usize;
        transfers.push(Transfer::new(part.start, bytes, Source::Pattern));
        state.add_anchor(anchor, part);
    }
    drop(state);
    let _pass = gate::enter();
    super::while_mapped(&transfers, &|| CUDA_SUCCESS).check()
}

pub fn unanchor(anchor: Anchor) {
    let mut state = lock();
    let own = state.anchors.of(anchor);
    state.drop_anchors(own);
    state.let_go(anchor);
}

/// Keeps a graph's allocations in place, since a kernel can launch it with no call that we see.
pub fn anchor_for_graph(graph: Anchor, nodes: &Nodes) -> Result {
    let addresses = lock().addresses_in(nodes);
    let allocation = |address| TRACKER.allocation_at(address, &epoch::enter());
    let allocations: FxHashSet<_> = addresses.into_iter().filter_map(allocation).collect();
    (allocations.into_iter()).try_for_each(|range| anchor(graph, range))
}

/// A graph keeps using its blocks, whatever the framework's allocator says of them.
pub fn hold_for_graph(graph: Anchor, nodes: &Nodes) -> Result {
    let _relaxed = RelaxedCapture::begin();
    let mut state = lock();
    let addresses = state.addresses_in(nodes);
    (addresses.into_iter()).try_for_each(|address| state.hold(graph, address))
}
