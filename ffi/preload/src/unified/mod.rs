//! The unified engine. The program's allocations are managed memory, which the driver keeps right
//! wherever its pages are; the engine only moves them ahead of the kernels.
//!
//! Before each operation it finds the [`blocks`], holds the launching thread while the window is
//! full, and has its [`device`] carry out what the core's prefetcher orders. [`flights`] tells
//! which operations have finished. One lock guards all of it, and is never held during the
//! program's own call. A failure of ours costs faults, and never fails that call.

mod allocations;
mod blocks;
mod device;
mod flights;

use std::collections::{BTreeMap, btree_map::Entry};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashMap;
use ulms_core::epoch::enter;
use ulms_core::prefetch::{Moves, Operation};
use ulms_settings::{Analysis, Engine};

pub use allocations::{allocate, forget_context, free, free_in_order};

use crate::blocks::TRACKER;
use crate::driver::{Context, RelaxedCapture, Result, Stream};
use crate::framework::{self, factor};
use crate::runtime::{self, counters, settings};
use crate::work::Work;
use allocations::Allocations;
use blocks::Blocks;
use device::Device;
use flights::Flights;

/// Frameworks drop workspaces just before the launches that use them, so a dropped block is kept
/// until this many later operations have finished.
const GRACE: u64 = 64;
/// The operation that we wait for may itself be waiting for this thread.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_micros(20);

#[derive(Default)]
struct State {
    devices: BTreeMap<CUdevice, Device>,
    ordinals: FxHashMap<Context, CUdevice>,
    allocations: Allocations,
    flights: Flights,
    /// Something may use memory without our knowing when, so nothing counts as dead any more.
    keeps_everything: bool,
}

fn lock() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    runtime::lock(&STATE)
}

#[inline]
pub fn is_chosen() -> bool {
    settings().engine == Engine::Unified
}

/// For a graph whose memory cannot be told, and so cannot be held.
pub fn stop_discarding() {
    lock().keeps_everything = true;
}

/// Makes `call` behind the prefetches of `work`.
pub fn run(stream: Stream, work: &Work, call: &dyn Fn() -> CUresult) -> CUresult {
    // The driver refuses the call too if it has no context for the stream.
    let Ok(context) = stream.context() else {
        return call();
    };
    let (ordinal, number) = match prepare(context, stream, work) {
        Ok(begun) => begun,
        Err(error) => return error,
    };
    let status = call();
    let _relaxed = RelaxedCapture::begin();
    let mut state = lock();
    if let Err(error) = state.flights.follow(ordinal, number, context, stream) {
        log!(Debug, "cannot follow an operation: {error:?}");
        state.keeps_everything = true;
        state.finish(ordinal, number);
    }
    let (is_dead, mut moves) = (state.death_test(), Moves::new());
    if let Some(device) = state.devices.get_mut(&ordinal) {
        device.prefetcher.make_room(&is_dead, &mut moves);
        device.carry_out(context, &moves);
    }
    status
}

/// Returns the device and the operation's number. An error is one that the call would give too, or
/// that makes it unsafe.
fn prepare(context: Context, stream: Stream, work: &Work) -> Result<(CUdevice, u64)> {
    let _relaxed = RelaxedCapture::begin();
    let mut state = lock();
    let ordinal = state.open(context)?;
    let blocks = Blocks::of(work, |block| {
        state.allocations.is_elsewhere(block.start, ordinal)
    });
    let operation = blocks.operation(work.kind());
    state = wait_for_window(state, ordinal, &operation);

    let number = TRACKER.tick();
    let (is_dead, mut moves) = (state.death_test(), Moves::new());
    state.flights.begin(number);
    let device = state.device(ordinal);
    for block in &blocks.created {
        device.prefetcher.block_created(block.clone());
    }
    (device.prefetcher).begin(
        &Operation {
            number,
            ..operation
        },
        &is_dead,
        &mut moves,
    );
    device.carry_out(context, &moves);
    let ordered = (state.devices.iter_mut())
        .try_for_each(|(&other, device)| device.order_before(stream, other == ordinal));
    ordered.inspect_err(|_| state.finish(ordinal, number))?;
    Ok((ordinal, number))
}

fn wait_for_window(
    mut state: MutexGuard<'static, State>,
    ordinal: CUdevice,
    operation: &Operation<'_>,
) -> MutexGuard<'static, State> {
    let mut stalled_at = None;
    loop {
        state.retire();
        let prefetcher = &mut state.device(ordinal).prefetcher;
        if !prefetcher.must_wait(operation, factor::get()) {
            let stalled = stalled_at.map_or(0, |at: Instant| at.elapsed().as_nanos() as u64);
            counters().stall_nanoseconds.fetch_add(stalled, Relaxed);
            return state;
        }
        if stalled_at.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            prefetcher.give_up_on_oldest();
        } else {
            drop(state);
            std::thread::sleep(POLL);
            state = lock();
        }
    }
}

impl State {
    /// The ordinal of the context's device, which from then on is among `devices`.
    fn open(&mut self, context: Context) -> Result<CUdevice> {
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

    fn device(&mut self, ordinal: CUdevice) -> &mut Device {
        (self.devices.get_mut(&ordinal)).expect("devices are opened before use, and never closed")
    }

    fn retire(&mut self) {
        for (ordinal, number, is_sure) in self.flights.take_landed() {
            self.keeps_everything |= !is_sure;
            self.finish(ordinal, number);
        }
    }

    fn finish(&mut self, ordinal: CUdevice, number: u64) {
        self.flights.finish(number);
        self.device(ordinal).prefetcher.finish(number);
    }

    /// A piece is dead once its drop and its last use are both a grace period behind every
    /// unfinished operation, on any device.
    fn death_test(&self) -> impl Fn(&Range<u64>, u64) -> bool + use<> {
        let is_allowed = !self.keeps_everything && framework::heeds(Analysis::Allocations);
        let horizon = self.flights.settled().checked_sub(GRACE);
        move |piece, last_use| {
            horizon.is_some_and(|horizon| {
                is_allowed
                    && last_use <= horizon
                    && TRACKER.is_dead_since(piece.clone(), horizon, &enter())
            })
        }
    }
}
