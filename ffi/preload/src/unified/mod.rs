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
mod memory;
mod state;

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use cuda_sys_shim::cuda::*;
use ulms_core::prefetch::{Moves, Operation};
use ulms_settings::Engine;

pub use memory::{allocate, forget_context, free, free_in_order};

use crate::blocks::TRACKER;
use crate::driver::{Context, RelaxedCapture, Result, Stream};
use crate::factor;
use crate::runtime::settings;
use crate::statistics::counters;
use crate::work::Work;
use blocks::Blocks;
use state::{State, lock};

/// The operation that we wait for may itself be waiting for this thread.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_micros(20);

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
