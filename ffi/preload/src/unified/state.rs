//! Everything that the engine knows, behind its one lock.

use std::collections::{BTreeMap, btree_map::Entry};
use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard};

use cuda_sys_shim::cuda::CUdevice;
use rustc_hash::FxHashMap;
use ulms_core::epoch::enter;
use ulms_settings::Analysis;

use super::allocations::Allocations;
use super::device::Device;
use super::flights::Flights;
use crate::blocks::{self, TRACKER};
use crate::driver::{Context, Result};
use crate::{hints, runtime, statistics};

/// Frameworks drop workspaces just before the launches that use them, so a dropped block is kept
/// until this many later operations have finished.
const GRACE: u64 = 64;

#[derive(Default)]
pub struct State {
    pub devices: BTreeMap<CUdevice, Device>,
    pub ordinals: FxHashMap<Context, CUdevice>,
    pub allocations: Allocations,
    pub flights: Flights,
    /// Something may use memory without our knowing when, so nothing counts as dead any more.
    pub keeps_everything: bool,
}

pub fn lock() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    runtime::lock(&STATE)
}

impl State {
    /// The ordinal of the context's device, which from then on is among `devices`.
    pub fn open(&mut self, context: Context) -> Result<CUdevice> {
        if let Some(&ordinal) = self.ordinals.get(&context) {
            return Ok(ordinal);
        }
        let ordinal = context.device()?;
        if let Entry::Vacant(vacant) = self.devices.entry(ordinal) {
            vacant.insert(Device::open(ordinal, context)?);
        }
        self.ordinals.insert(context, ordinal);
        Ok(ordinal)
    }

    pub fn device(&mut self, ordinal: CUdevice) -> &mut Device {
        (self.devices.get_mut(&ordinal)).expect("devices are opened before use, and never closed")
    }

    pub fn retire(&mut self) {
        for (ordinal, number, is_sure) in self.flights.take_landed() {
            self.keeps_everything |= !is_sure;
            self.finish(ordinal, number);
        }
    }

    pub fn finish(&mut self, ordinal: CUdevice, number: u64) {
        self.flights.finish(number);
        self.device(ordinal).prefetcher.finish(number);
    }

    /// A piece is dead once its drop and its last use are both a grace period behind every
    /// unfinished operation, on any device.
    pub fn death_test(&self) -> impl Fn(&Range<u64>, u64) -> bool + use<> {
        let is_allowed = !self.keeps_everything && hints::heeds(Analysis::Allocations);
        let horizon = self.flights.settled().checked_sub(GRACE);
        move |piece, last_use| {
            horizon.is_some_and(|horizon| {
                is_allowed
                    && last_use <= horizon
                    && TRACKER.is_dead_since(piece.clone(), horizon, &enter())
            })
        }
    }

    pub fn forget(&mut self, start: u64) -> Option<()> {
        let allocation = self.allocations.by_start.remove(&start)?;
        self.device(allocation.ordinal).prefetcher.free(start);
        blocks::untrack(start);
        statistics::count_free(&allocation.range);
        Some(())
    }
}
