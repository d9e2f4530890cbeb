//! Memory that must not move, and memory that must not be taken for dead.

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
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pin {
    UntilFreed,
    Texture(CUtexObject),
    /// A driver call under way, named by any address that is its own.
    Call(usize),
}

#[derive(Default)]
pub struct Pins(Vec<(Pin, Range<u64>)>);

impl Pins {
    pub fn has(&self, pin: Pin, range: &Range<u64>) -> bool {
        self.0.contains(&(pin, range.clone()))
    }
}

impl State {
    /// Tells new pagers of the pins made while the job fitted.
    pub fn apply_pins(&mut self) {
        for (_, range) in self.pins.0.clone() {
            self.pager_at(range.start)
                .into_iter()
                .for_each(|pager| pager.pin(range.clone()));
        }
    }

    pub fn drop_pins_in(&mut self, freed: &Range<u64>) {
        self.drop_pins(|_, range| range.start < freed.end && freed.start < range.end);
    }

    fn drop_pins(&mut self, is_chosen: impl Fn(Pin, &Range<u64>) -> bool) {
        for (_, range) in self
            .pins
            .0
            .extract_if(.., |(pin, range)| is_chosen(*pin, range))
            .collect::<Vec<_>>()
        {
            self.pager_at(range.start)
                .into_iter()
                .for_each(|pager| pager.unpin(range.clone()));
        }
    }

    /// From now on, nothing in the allocation around `address` is taken for dead.
    fn hold(&mut self, address: u64) -> Result {
        let allocation = {
            let guard = &epoch::pin();
            let allocation = TRACKER
                .allocation_at(address, guard)
                .filter(|_| owns(address) && !TRACKER.is_held(address, guard));
            TRACKER.hold(address, guard);
            allocation
        };
        allocation.map_or(Ok(()), |allocation| self.revive(&allocation))
    }
}

/// Puts a range in place, and keeps it there. Memory that is not ours is left alone.
pub fn pin(pin: Pin, range: Range<u64>) -> Result {
    if !owns(range.start) {
        return Ok(());
    }
    let _relaxed = RelaxedCapture::begin();
    let mut state = lock();
    let range = range.start
        ..state
            .allocations
            .within(&range)
            .last()
            .map_or(range.start, |part| part.end);
    if pin == Pin::UntilFreed {
        // Whoever else uses it does not know when the framework here drops a tensor.
        state.hold(range.start)?;
    }
    if !state.pins.has(pin, &range) {
        state.pins.0.push((pin, range.clone()));
        state
            .pager_at(range.start)
            .into_iter()
            .for_each(|pager| pager.pin(range.clone()));
    }
    drop(state);
    let _pass = dispatch::enter();
    super::while_mapped(
        &[Transfer {
            to: range,
            from: Source::Pattern,
            is_dense: true,
        }],
        &|| CUDA_SUCCESS,
    )
    .check()
}

pub fn unpin(pin: Pin) {
    lock().drop_pins(|other, _| other == pin);
}

/// A graph keeps using its blocks, whatever the framework's allocator says of them.
pub fn hold_for_graph(nodes: &Nodes) -> Result {
    let _relaxed = RelaxedCapture::begin();
    let mut state = lock();
    let mut addresses: FxHashSet<u64> = nodes.all_addresses().collect();
    if nodes.is_opaque {
        addresses.extend(
            state
                .allocations
                .overlapping(&(0..u64::MAX))
                .map(|allocation| allocation.range.start),
        );
    }
    addresses
        .into_iter()
        .try_for_each(|address| state.hold(address))
}
