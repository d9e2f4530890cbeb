//! Going from fitting to paging, and back. The engines say when; all GPUs change together, since a
//! kernel on one may reach the memory of another.

use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use ulms_core::engine::Event;
use ulms_core::gate::Pass;

use super::contexts::Known;
use super::{gpu, tables};
use crate::driver;
use crate::gate::GATE;
use crate::runtime::{lock, try_lock};

/// The gate's mode changes, and GPUs are added, only under this lock.
static TRANSITIONS: Mutex<Transitions> = Mutex::new(Transitions {
    start: None,
    finishers: 0,
});
/// Whether there is a start, for launches to ask with no lock.
static IS_STARTING: AtomicBool = AtomicBool::new(false);
/// By whether gaps are allowed: an engine has proposed the end. Relaxed: each is only a hint.
static IS_END_DUE: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];
/// Only read for the summary at exit, so Relaxed is enough.
static HAS_PAGED: AtomicBool = AtomicBool::new(false);

pub struct Transitions {
    pub start: Option<Start>,
    /// Threads that are finishing the start. Paging must not end while they wait.
    pub finishers: usize,
}

/// Work that the engines never saw may still be running.
#[derive(Default)]
pub struct Start {
    /// Events behind that work.
    pub barrier: Option<Vec<(Arc<Known>, driver::Event)>>,
    pub deadline: Option<Instant>,
    /// Some launch did not wait for the start to finish, and may have written anywhere.
    pub ran_blind: bool,
}

impl Transitions {
    pub fn end_start(&mut self) {
        let barrier = self.start.take().and_then(|start| start.barrier);
        (barrier.into_iter().flatten()).for_each(|(context, event)| context.give_back(event));
        // Release: pairs with `is_starting`, whose caller then reads the tables.
        IS_STARTING.store(false, Release);
    }
}

pub fn transitions() -> MutexGuard<'static, Transitions> {
    lock(&TRANSITIONS)
}

pub fn try_transitions() -> Option<MutexGuard<'static, Transitions>> {
    try_lock(&TRANSITIONS)
}

#[inline]
pub fn is_starting() -> bool {
    // Acquire: see `end_start`.
    IS_STARTING.load(Acquire)
}

pub fn has_paged() -> bool {
    HAS_PAGED.load(Relaxed)
}

pub fn begin_paging() {
    let mut transitions = transitions();
    if GATE.is_paging() {
        return;
    }
    // Whatever is sent once the gate has changed finds the engines paging.
    let controls = Vec::from_iter(gpu::all().map(|gpu| gpu.device.lock()));
    transitions.start = Some(Start::default());
    HAS_PAGED.store(true, Relaxed);
    // Relaxed: the gate publishes it.
    IS_STARTING.store(true, Relaxed);
    GATE.begin_paging();
    for (gpu, mut control) in gpu::all().zip(controls) {
        let created = gpu.device.created_in_place.swap(0, Relaxed);
        control.apply(Event::CreatedInPlace(created));
        control.apply(Event::PagingBegan);
    }
    gpu::all().for_each(|gpu| gpu.device.wake());
}

/// A busy program is nearly always inside a call, so it is a launching thread that ends paging.
pub fn propose_end(allows_gaps: bool) {
    let can_end = |gpu: &gpu::Gpu| {
        (gpu.device.try_lock()).is_none_or(|it| it.engine.can_end_paging(allows_gaps))
    };
    if gpu::all().all(can_end) {
        IS_END_DUE[usize::from(allows_gaps)].store(true, Relaxed);
    }
}

#[inline]
pub fn end_paging_if_due(pass: &Pass<'_>) {
    for (is_due, allows_gaps) in IS_END_DUE.iter().zip([false, true]) {
        if is_due.load(Relaxed) && is_due.swap(false, Relaxed) {
            end_paging(Some(pass), allows_gaps);
        }
    }
}

/// Does nothing unless every engine can do without, and no call but the caller's is under way.
#[cold]
pub fn end_paging(pass: Option<&Pass<'_>>, allows_gaps: bool) {
    let transitions = try_transitions().filter(|it| it.finishers == 0 && GATE.is_paging());
    let Some(mut transitions) = transitions else {
        return;
    };
    GATE.propose_end();
    let controls = Vec::from_iter(gpu::all().map(|gpu| gpu.device.lock()));
    let can_end = controls
        .iter()
        .all(|it| it.engine.can_end_paging(allows_gaps));
    if !can_end || !GATE.end_paging(pass, controls.iter().any(|it| it.engine.has_gaps())) {
        return GATE.begin_paging();
    }
    (controls.into_iter()).for_each(|mut control| control.apply(Event::PagingEnded));
    tables::forget_all();
    transitions.end_start();
    gpu::all().for_each(|gpu| gpu.device.tidy_soon());
    log!(Info, "the job fits again; paging has stopped");
}
