//! Memory that must not move, and memory that must not be taken for dead.

use std::ops::Range;

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashSet;
use ulms_core::disjoint::intersection;
use ulms_core::engine::Event;
use ulms_core::epoch::enter;

use super::gpu::{self, Gpu};
use super::space::{Anchor, Space};
use super::{addresses, operation, start, supply};
use crate::blocks::{self, TRACKER};
use crate::driver::{RelaxedCapture, Result};
use crate::gate;
use crate::runtime::lock;
use crate::work::{Nodes, Source, Transfer};

/// The allocations that the nodes may use.
fn allocations_of(nodes: &Nodes) -> FxHashSet<Range<u64>> {
    let unseen = nodes
        .is_unbounded
        .then(|| blocks::allocations_in(&addresses::addresses()));
    let unseen = unseen.into_iter().flatten().map(|it| it.range.start);
    let (addresses, guard) = (nodes.all_addresses().chain(unseen), &enter());
    addresses
        .filter_map(|it| TRACKER.allocation_at(it, guard))
        .collect()
}

/// While `anchor` lasts, nothing in the allocation around `address` is taken for dead.
fn hold(anchor: Anchor, address: u64) -> Result {
    let Ok(gpu) = gpu::at(address) else {
        TRACKER.hold(address, &enter());
        return Ok(());
    };
    let space = &mut lock(&gpu.space);
    let Some(allocation) = TRACKER.allocation_at(address, &enter()) else {
        return Ok(());
    };
    let was_held = TRACKER.is_held(address, &enter());
    if !was_held {
        // These were on an earlier allocation at the same addresses.
        let stale = Vec::from_iter(space.holds.within(&allocation));
        (stale.iter()).for_each(|(anchor, range)| space.holds.remove(*anchor, range));
    }
    space.holds.insert(anchor, &allocation);
    if was_held {
        return Ok(());
    }
    TRACKER.hold(address, &enter());
    supply::revive(gpu, space, &allocation)
}

/// Lets the tensors die that were dropped while only `anchor` held them.
fn let_go(gpu: &Gpu, space: &mut Space, anchor: Anchor) {
    for (anchor, allocation) in space.holds.of(anchor) {
        space.holds.remove(anchor, &allocation);
        if space.holds.within(&allocation).next().is_none()
            && TRACKER.allocation_at(allocation.start, &enter()).as_ref() == Some(&allocation)
        {
            TRACKER.let_go(allocation.start, &enter());
            start::report_dropped(&allocation, &mut gpu.device.lock());
        }
    }
}

/// Puts a range in place, and keeps it there. Memory that is not ours is left alone.
pub fn anchor(anchor: Anchor, range: Range<u64>) -> Result {
    let Ok(gpu) = gpu::at(range.start) else {
        return Ok(());
    };
    let _relaxed = RelaxedCapture::begin();
    if let Anchor::UntilFreed | Anchor::Graph(_) = anchor {
        // Whoever else uses it does not know when the framework here drops a tensor.
        hold(anchor, range.start)?;
    }
    let (mut space, mut transfers) = (lock(&gpu.space), Vec::new());
    let is_own = |address| addresses::ordinal_at(address) == Some(gpu.device.ordinal);
    for allocation in blocks::allocations_in(&range)
        .iter()
        .filter(|it| is_own(it.range.start))
    {
        let part = intersection(&allocation.range, &range);
        transfers.push(Transfer::new(
            part.start,
            (part.end - part.start) as usize,
            Source::Pattern,
        ));
        if space.anchors.insert(anchor, &part) {
            gpu.device.tell([Event::Anchored(part)]);
        }
    }
    drop(space);
    let _pass = gate::enter();
    operation::while_mapped(&transfers, &|| CUDA_SUCCESS).check()
}

pub fn unanchor(anchor: Anchor) {
    for gpu in gpu::all() {
        let space = &mut lock(&gpu.space);
        for (anchor, range) in space.anchors.of(anchor) {
            space.anchors.remove(anchor, &range);
            gpu.device.tell([Event::Unanchored(range)]);
        }
        let_go(gpu, space, anchor);
    }
}

/// Keeps a graph's allocations in place, since a kernel can launch it with no call that we see.
pub fn anchor_for_graph(graph: Anchor, nodes: &Nodes) -> Result {
    (allocations_of(nodes).into_iter()).try_for_each(|range| anchor(graph, range))
}

/// A graph keeps using its blocks, whatever the framework's allocator says of them.
pub fn hold_for_graph(graph: Anchor, nodes: &Nodes) -> Result {
    let _relaxed = RelaxedCapture::begin();
    (allocations_of(nodes).into_iter()).try_for_each(|range| hold(graph, range.start))
}
