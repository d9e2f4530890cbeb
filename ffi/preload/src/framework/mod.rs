//! What a framework says of its tensors: PyTorch's allocator reports and the `fromFramework*` hooks.
//!
//! All of it works with no CUDA in the process.

pub mod caches;
mod hooks;
pub mod placement;
mod pytorch;

use std::ops::Range;

use ulms_core::epoch::enter;
use ulms_core::hints::Evidence;
use ulms_core::trace::Record;
use ulms_settings::{Analysis, LogLevel};

use crate::blocks::TRACKER;
use crate::gate::GATE;
use crate::hints::{HINTS, heeds};
use crate::paged::journal;
use crate::runtime::{is_forked, settings};
use crate::{factor, paged, recorder, unified};

#[inline]
fn block(address: u64, bytes: u64) -> Option<Range<u64>> {
    let end = address.checked_add(bytes)?;
    (address != 0 && bytes != 0 && !is_forked()).then_some(address..end)
}

/// Names a report in the log and the trace.
#[inline]
pub fn note(record: Record<'_>) {
    #[cold]
    fn write(record: Record<'_>) {
        log!(Debug, "{record}");
        recorder::write(record);
    }
    if recorder::is_on() || settings().log_level == LogLevel::Debug {
        write(record);
    }
}

/// `IS_HOOK` tells a framework that was patched for ulms from one that we listen to unasked.
#[inline]
fn tensor_created<const IS_HOOK: bool>(address: u64, bytes: u64) {
    let Some(range) = block(address, bytes) else {
        return;
    };
    note(Record::Tensor { address, bytes });
    let is_unified = unified::is_chosen();
    let is_heeded = heeds(Analysis::Allocations);
    if is_heeded && (IS_HOOK || is_unified) {
        factor::note(Evidence::Malloc);
    }
    let guard = enter();
    TRACKER.create_tensor(range.clone(), &guard);
    // The paged engine has nothing to fetch for a new block, and maps it when a launch names it.
    if is_heeded && is_unified {
        HINTS.created(range.clone());
    }
    drop(guard);
    if journal::is_open() {
        journal::tensor_created(range.clone());
    }
    paged::block_created(range);
}

#[inline]
fn tensor_dropped(address: u64) {
    let guard = enter();
    let Some(range) = TRACKER.release_tensor(address, &guard) else {
        return;
    };
    if !HINTS.is_vacant() {
        HINTS.freed(range.clone(), &guard);
    }
    let is_dead = !TRACKER.touches_held(range.clone(), &guard);
    drop(guard);
    if journal::is_open() && !is_forked() {
        journal::tensor_dropped(range.clone());
    }
    if is_dead && !is_forked() {
        note(Record::Drop { address });
        paged::block_dropped(range);
    }
}

#[inline]
fn tensor_activated(address: u64, bytes: u64) {
    if let Some(range) = block(address, bytes) {
        note(Record::Activate { address, bytes });
        if heeds(Analysis::AllHints) {
            // While the job fits, the paged engine has nothing to fetch.
            if unified::is_chosen() || GATE.is_paging() {
                HINTS.activate(range, &enter());
            }
            factor::note(Evidence::Activation);
        }
    }
}

#[inline]
fn tensor_deactivated(address: u64, bytes: u64) {
    if let Some(range) = block(address, bytes) {
        note(Record::Deactivate { address, bytes });
        if !HINTS.is_vacant() {
            HINTS.deactivate(range, &enter());
        }
    }
}
