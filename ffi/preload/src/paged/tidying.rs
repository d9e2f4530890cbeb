//! Giving back to the driver what the program has freed.

use std::collections::VecDeque;
use std::time::Instant;

use ulms_core::engine::Event;
use ulms_core::tuning::TUNING;

use super::gpu::{self, Gpu};
use super::space::{Pending, Space};
use super::{budget, mode, supply, waiting};
use crate::driver::RelaxedCapture;
use crate::gate::GATE;
use crate::runtime::lock;

pub fn reclaim(gpu: &Gpu, space: &mut Space, pending: Pending) {
    pending.context.give_back(pending.event);
    supply::recycle(gpu, space, &pending.placed);
}

/// Recycles the memory whose streams have got past its free.
pub fn reclaim_finished(gpu: &Gpu, space: &mut Space) {
    let pending = std::mem::take(&mut space.pending).into_iter();
    let (finished, others): (VecDeque<_>, _) = pending.partition(Pending::is_finished);
    space.pending = others;
    finished.into_iter().for_each(|it| reclaim(gpu, space, it));
}

/// Call after a free, from the program's thread. Work with no fence would keep the freed pages.
pub fn tidy_soon(gpu: &Gpu) {
    if GATE.is_paging() {
        waiting::close_lanes(|lane| lane.device == gpu.device.ordinal);
    }
    gpu.device.tidy_soon();
}

/// The engine's next commands do the rest.
pub fn tidy(gpu: &Gpu, space: &mut Space) {
    reclaim_finished(gpu, space);
    let does_fit = |gpu: &Gpu| gpu.device.lock().engine.does_everything_fit();
    let could_end = GATE.is_paging() && does_fit(gpu) && gpu::all().all(does_fit);
    if could_end {
        mode::end_paging(None, false);
    }
    if could_end && GATE.is_paging() {
        mode::propose_end(false);
    }
    if !GATE.is_paging() && budget::follow(&gpu.device, space).is_err() {
        // The last context may have ended.
        space.cushion = None;
    }
    let is_unfinished =
        (could_end && GATE.is_paging()) || space.pending.iter().any(|it| !it.is_cached);
    let mut control = gpu.device.lock();
    control.tidy_at = is_unfinished.then(|| Instant::now() + TUNING.tidy_delay);
    control.apply(Event::Tidy);
}

/// Does it now, for every GPU. What fails is left for the worker.
pub fn trim() {
    let _relaxed = RelaxedCapture::begin();
    waiting::close_lanes(|_| true);
    for gpu in gpu::all() {
        reclaim_finished(gpu, &mut lock(&gpu.space));
        let _ = gpu.work();
    }
    for gpu in gpu::all() {
        tidy(gpu, &mut lock(&gpu.space));
        let _ = gpu.work();
        gpu.device.wake();
    }
}
