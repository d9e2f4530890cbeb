//! Getting memory for addresses, so that running out shows at an allocation, unless the data stops packing.
//!
//! A function that takes a GPU's [`Space`] needs its lock, under which one thread at a time adds memory.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use ulms_core::engine::{Engine, Event, Grant, Phase};
use ulms_core::epoch::enter;
use ulms_core::gate::Mode;
use ulms_core::paging::Tier;
use ulms_settings::Size;

use super::addresses::owns;
use super::device::{Device, Message};
use super::gpu::{self, Gpu};
use super::limits::{self, Limit};
use super::patience::POLL;
use super::space::Space;
use super::tiers::grants;
use super::{budget, contexts, mode, neighbours, tables};
use crate::driver::{RelaxedCapture, Result};
use crate::gate::GATE;
use crate::runtime::lock;

/// Refuses what cannot fit even with all that could be granted, before any memory is taken.
pub fn check_room_for(device: &Device, bytes: u64) -> Result {
    let least = device.lock().engine.least_grant_for(bytes);
    let is_available = || {
        let Grant { host, disk } = grants::available();
        least <= host + disk
    };
    if least == 0 || is_available() {
        return Ok(());
    }
    take_back_from_others(device);
    (is_available().then_some(())).ok_or_else(|| limits::met(Limit::Host))
}

fn others(device: &Device) -> impl Iterator<Item = &'static Gpu> {
    gpu::all().filter(|it| it.device.ordinal != device.ordinal)
}

/// The other GPUs would keep the grant of what the program has just freed until they tidy.
fn take_back_from_others(device: &Device) {
    for gpu in others(device).filter(|it| it.device.lock().engine.grant() != Grant::default()) {
        gpu.device.tell([Event::Tidy]);
        // What fails is left for the worker.
        let _ = gpu.work();
        gpu.device.wake();
    }
}

/// With `is_sparing`, it turns to the disk while the other GPUs can still have enough of the host to do so too.
fn take_grant(device: &Device, is_sparing: bool) {
    let wanted = |mut available: Grant| {
        if is_sparing && available.disk > 0 {
            let theirs = others(device).map(|it| it.device.lock().engine.host_lacking_for_a_disk());
            available.host = available.host.saturating_sub(theirs.sum());
        }
        device.lock().engine.grant_wanted(available)
    };
    if device.lock().engine.lacks_grant() {
        device.tell([Event::Granted(grants::take(device.claim, wanted))]);
    }
}

/// The frames that the engine lacks, once none is on its way back to the driver.
fn frames_lacking(device: &Device) -> u64 {
    loop {
        let control = device.lock();
        if control.engine.frames_lacking() == 0 || !control.engine.are_frames_changing() {
            return control.engine.frames_lacking();
        }
        drop(control);
        std::thread::sleep(POLL);
    }
}

/// Whether the card, and not the ceiling, keeps it from having more frames.
pub fn is_short(engine: &Engine) -> bool {
    engine.wanted_bytes() > engine.stock_bytes(Tier::Card).min(engine.frame_budget())
}

/// Whether to ask the driver what is free. A job that pages allocates too often to ask each time.
fn depends_on_card(device: &Device) -> bool {
    let engine = &device.lock().engine;
    device.withheld.load(Relaxed) > 0
        || engine.frames_lacking() > 0
        || (is_short(engine) && (engine.phase() == Phase::Fitting || !engine.has_enough()))
}

/// Gives the engine the frames and the grant that it wants. Launches go on meanwhile.
pub fn stock_up(Gpu { device, .. }: &Gpu, space: &mut Space) -> Result {
    let context = contexts::on(device.ordinal)?;
    check_room_for(device, 0)?;
    if depends_on_card(device) {
        budget::follow(device, space)?;
    }
    let frames = device
        .tiers
        .create(Tier::Card, frames_lacking(device), context);
    if !frames.is_empty() {
        device.tell(frames.into_iter().map(Event::Stocked));
    }
    take_grant(device, true);
    for is_sparing in [true, false] {
        if !device.lock().engine.has_enough() {
            take_back_from_others(device);
            take_grant(device, is_sparing);
        }
    }
    let control = device.lock();
    device.note_risk(&control.engine);
    let limit = match &control.engine {
        engine if engine.has_enough() => return Ok(()),
        engine if engine.is_host_refusing() => Limit::System,
        _ => Limit::Host,
    };
    drop(control);
    Err(limits::met(limit))
}

/// Gets memory for what is needed, and makes `range` usable. Begins paging if it must.
pub fn provide(gpu: &'static Gpu, space: &mut Space, range: &Range<u64>) -> Result {
    stock_up(gpu, space)?;
    let device = &gpu.device;
    loop {
        let mut control = device.lock();
        control.apply(Event::Created(range.clone()));
        let engine = &control.engine;
        if engine.phase() != Phase::Fitting {
            return Ok(());
        } else if !engine.is_outgrown() {
            drop(control);
            gpu.work()?;
            if is_usable(device, range) {
                return Ok(());
            }
            continue;
        }
        let frames = engine.stock_bytes(Tier::Card).min(engine.frame_budget());
        let (on_card, ordinal) = (Size(frames + engine.charged_bytes()), device.ordinal);
        let is_at_ceiling = frames == engine.frame_ceiling();
        drop(control);
        if !mode::has_paged() {
            // A share changes within moments of this, so its size would mislead.
            let outgrown = match is_at_ceiling || neighbours::stakes_beside(device.claim).is_empty()
            {
                true => format!("{on_card} on"),
                false => "its share of".into(),
            };
            log!(
                Warn,
                "the job has outgrown {outgrown} GPU {ordinal}; paging to host memory"
            );
        }
        mode::begin_paging();
    }
}

/// Reports a new block. False if it needs frames that it does not have.
fn is_usable(device: &Device, range: &Range<u64>) -> bool {
    let mut control = device.lock();
    control.apply(Event::Created(range.clone()));
    control.engine.phase() != Phase::Fitting || control.engine.is_resident(range)
}

/// Makes sure that a range which may have been dead is usable again.
pub fn revive(gpu: &'static Gpu, space: &mut Space, range: &Range<u64>) -> Result {
    if is_usable(&gpu.device, range) {
        return Ok(());
    }
    provide(gpu, space, range).inspect_err(|_| {
        // While the job fits the pages cannot be left unmapped, whatever went wrong.
        mode::begin_paging();
        gpu.device.tell([Event::Created(range.clone())]);
    })
}

/// Gets memory for a range of our addresses, whose first `bytes` the program is to have.
pub fn occupy(gpu: &'static Gpu, space: &mut Space, placed: &Range<u64>, bytes: u64) -> Result {
    gpu.device.tell([Event::Occupied(placed.clone())]);
    provide(gpu, space, &(placed.start..placed.start + bytes)).inspect_err(|_| {
        gpu.device.tell([Event::Freed(placed.clone())]);
        vacate(gpu, space, placed);
        gpu.device.tidy_soon();
    })
}

/// Undoes [`occupy`]. While the job fits, no queued work may touch the range.
pub fn vacate(gpu: &Gpu, space: &mut Space, placed: &Range<u64>) {
    // No earlier: work that reaches memory through a texture has only the anchor to keep it there.
    let anchors = Vec::from_iter(space.anchors.within(placed));
    (anchors.iter()).for_each(|(anchor, range)| space.anchors.remove(*anchor, range));
    let unanchored = anchors
        .into_iter()
        .map(|(_, range)| Event::Unanchored(range));
    gpu.device
        .tell(unanchored.chain([Event::Vacated(placed.clone())]));
}

/// Makes the addresses and memory of a removed allocation available again.
pub fn recycle(gpu: &Gpu, space: &mut Space, placed: &Range<u64>) {
    vacate(gpu, space, placed);
    space.arena.release(placed.clone());
}

/// The framework has made a tensor.
#[inline]
pub fn block_created(range: Range<u64>) {
    if !owns(range.start) {
        return;
    }
    let is_sent = GATE.is_paging() && send_created(&range);
    match GATE.mode_after_report() {
        Mode::Fitting => {}
        Mode::Paging if is_sent => {}
        Mode::FittingWithGaps if count_if_resident(&range) => {}
        _ => revive_block(&range),
    }
}

/// No page loses its frame until paging begins again, and the tracker is read anew then.
#[inline]
fn count_if_resident(range: &Range<u64>) -> bool {
    let is_resident = |gpu: &&Gpu| gpu.device.latches.are_open(range, &enter());
    let count = |gpu: &Gpu| gpu.device.created_in_place.fetch_add(1, Relaxed);
    gpu::at(range.start)
        .ok()
        .filter(is_resident)
        .map(count)
        .is_some()
}

fn send_created(range: &Range<u64>) -> bool {
    let send = |gpu: &Gpu| {
        tables::of(gpu.device.ordinal).clear(range);
        gpu.device.send(|| Message::Created(range.clone()));
    };
    gpu::at(range.start).map(send).is_ok()
}

#[cold]
fn revive_block(range: &Range<u64>) {
    let Ok(gpu) = gpu::at(range.start) else {
        return;
    };
    tables::of(gpu.device.ordinal).clear(range);
    if !is_usable(&gpu.device, range) {
        let _relaxed = RelaxedCapture::begin();
        // A report cannot fail. Paging has begun instead, and the launch will say what is wrong.
        let _ = revive(gpu, &mut lock(&gpu.space), range);
    }
}

/// The framework has dropped a tensor.
#[inline]
pub fn block_dropped(range: Range<u64>) {
    if owns(range.start)
        && GATE.mode_after_report() != Mode::Fitting
        && GATE.is_paging()
        && let Ok(gpu) = gpu::at(range.start)
    {
        gpu.device.send(|| Message::Dropped(range));
    }
}
