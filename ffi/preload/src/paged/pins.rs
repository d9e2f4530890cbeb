//! Memory that must not move, and memory that must not be taken for dead.

use std::collections::BTreeSet;
use std::ops::Range;

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashSet;
use ulms_core::epoch;

use super::device::owns;
use super::state::{State, lock};
use crate::blocks::TRACKER;
use crate::dispatch;
use crate::driver::{RelaxedCapture, Result};
use crate::work::{Nodes, Source, Transfer};

/// What a pin lasts for. Freeing the memory ends any.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pin {
    UntilFreed,
    Texture(CUtexObject),
    /// A graph or an executable graph, until it is destroyed.
    Graph(usize),
    /// A driver call under way, named by any address that is its own.
    Call(usize),
}

/// Each pin is a start and an end within one allocation, and is in both sets.
#[derive(Default)]
pub struct Pins {
    by_start: BTreeSet<(u64, u64, Pin)>,
    by_pin: BTreeSet<(Pin, u64, u64)>,
}

impl Pins {
    pub fn has(&self, pin: Pin, range: &Range<u64>) -> bool {
        self.by_pin.contains(&(pin, range.start, range.end))
    }

    fn insert(&mut self, pin: Pin, range: &Range<u64>) -> bool {
        self.by_start.insert((range.start, range.end, pin));
        self.by_pin.insert((pin, range.start, range.end))
    }

    fn remove(&mut self, pin: Pin, range: &Range<u64>) {
        self.by_start.remove(&(range.start, range.end, pin));
        self.by_pin.remove(&(pin, range.start, range.end));
    }

    fn of(&self, pin: Pin) -> Vec<(Pin, Range<u64>)> {
        let own = self.by_pin.range((pin, 0, 0)..(pin, u64::MAX, 0));
        own.map(|&(pin, start, end)| (pin, start..end)).collect()
    }

    /// The pins in whole allocations.
    pub fn within(&self, range: &Range<u64>) -> impl Iterator<Item = (Pin, Range<u64>)> {
        let first_at = |start| (start, 0, Pin::UntilFreed);
        (self.by_start)
            .range(first_at(range.start)..first_at(range.end))
            .map(|&(start, end, pin)| (pin, start..end))
    }
}

impl State {
    /// Tells new pagers of the pins made while the job fitted.
    pub fn apply_pins(&mut self) {
        for (_, range) in Vec::from_iter(self.pins.within(&(0..u64::MAX))) {
            if let Some(pager) = self.pager_at(range.start) {
                pager.pin(range);
            }
        }
    }

    pub fn drop_pins_in(&mut self, freed: &Range<u64>) {
        self.drop_pins(self.pins.within(freed).collect());
    }

    fn drop_pins(&mut self, pins: Vec<(Pin, Range<u64>)>) {
        for (pin, range) in pins {
            self.pins.remove(pin, &range);
            if let Some(pager) = self.pager_at(range.start) {
                pager.unpin(range);
            }
        }
    }

    fn add_pin(&mut self, pin: Pin, range: Range<u64>) {
        if self.pins.insert(pin, &range)
            && let Some(pager) = self.pager_at(range.start)
        {
            pager.pin(range);
        }
    }

    /// An address in each allocation that the nodes may use.
    fn addresses_in(&self, nodes: &Nodes) -> FxHashSet<u64> {
        let unseen = if nodes.is_opaque { 0..u64::MAX } else { 0..0 };
        let unseen = (self.allocations.overlapping(&unseen)).map(|it| it.range.start);
        nodes.all_addresses().chain(unseen).collect()
    }

    /// While `pin` lasts, nothing in the allocation around `address` is taken for dead.
    fn hold(&mut self, pin: Pin, address: u64) -> Result {
        let guard = epoch::pin();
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
            (stale.iter()).for_each(|(pin, range)| self.holds.remove(*pin, range));
        }
        self.holds.insert(pin, &allocation);
        if was_held {
            Ok(())
        } else {
            self.revive(&allocation)
        }
    }

    /// Lets the tensors die that were dropped while only `pin` held them.
    fn let_go(&mut self, pin: Pin) {
        let guard = &epoch::pin();
        for (pin, allocation) in self.holds.of(pin) {
            self.holds.remove(pin, &allocation);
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
pub fn pin(pin: Pin, range: Range<u64>) -> Result {
    if !owns(range.start) {
        return Ok(());
    }
    let _relaxed = RelaxedCapture::begin();
    let mut state = lock();
    if let Pin::UntilFreed | Pin::Graph(_) = pin {
        // Whoever else uses it does not know when the framework here drops a tensor.
        state.hold(pin, range.start)?;
    }
    let parts: Vec<_> = (state.allocations.overlapping(&range))
        .map(|it| it.range.start.max(range.start)..it.range.end.min(range.end))
        .collect();
    let mut transfers = Vec::new();
    for part in parts {
        let bytes = (part.end - part.start) as usize;
        transfers.push(Transfer::new(part.start, bytes, Source::Pattern));
        state.add_pin(pin, part);
    }
    drop(state);
    let _pass = dispatch::enter();
    super::while_mapped(&transfers, &|| CUDA_SUCCESS).check()
}

pub fn unpin(pin: Pin) {
    let mut state = lock();
    let own = state.pins.of(pin);
    state.drop_pins(own);
    state.let_go(pin);
}

/// Keeps a graph's allocations in place, since a kernel can launch it with no call that we see.
pub fn pin_for_graph(graph: Pin, nodes: &Nodes) -> Result {
    let addresses = lock().addresses_in(nodes);
    let allocation = |address| TRACKER.allocation_at(address, &epoch::pin());
    let allocations: FxHashSet<_> = addresses.into_iter().filter_map(allocation).collect();
    (allocations.into_iter()).try_for_each(|range| pin(graph, range))
}

/// A graph keeps using its blocks, whatever the framework's allocator says of them.
pub fn hold_for_graph(graph: Pin, nodes: &Nodes) -> Result {
    let _relaxed = RelaxedCapture::begin();
    let mut state = lock();
    let addresses = state.addresses_in(nodes);
    (addresses.into_iter()).try_for_each(|address| state.hold(graph, address))
}
