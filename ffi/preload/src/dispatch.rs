//! The path of every call that queues work: straight to the driver while the job fits, and
//! otherwise through the engine.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use cuda_sys_shim::cuda::CUresult;
use ulms_core::gate::{Gate, Pass};

use crate::driver::{Result, Stream};
use crate::work::Work;
use crate::{paged, recorder, unified};

pub static GATE: Gate = Gate::new();

/// Graph captures under way. It changes rarely, so it takes the strongest ordering: a capture is
/// counted before it begins, and no thread may miss that.
static CAPTURES: AtomicUsize = AtomicUsize::new(0);

/// How often a thread that finds the gate halted looks again. Halts are rare and take milliseconds.
const HALT_POLL: Duration = Duration::from_micros(100);

/// Makes the call, once the memory that `describe` names is in place.
#[inline]
pub fn submit(
    stream: Stream,
    call: impl Fn() -> CUresult,
    describe: impl FnOnce() -> Work,
) -> Result {
    let pass = enter();
    let is_observed = pass.is_tracked() || recorder::is_on() || unified::is_chosen();
    if is_observed {
        submit_observed(&pass, stream, &call, describe)
    } else {
        call()
    }
    .check()
}

#[cold]
fn submit_observed(
    pass: &Pass<'_>,
    stream: Stream,
    call: &dyn Fn() -> CUresult,
    describe: impl FnOnce() -> Work,
) -> CUresult {
    recorder::in_driver(|| submit_work(pass, stream, call, &describe()))
}

fn submit_work(
    pass: &Pass<'_>,
    stream: Stream,
    call: &dyn Fn() -> CUresult,
    work: &Work,
) -> CUresult {
    match (is_captured(stream), work) {
        (Ok(false), _) => {}
        // Nothing runs now, and the graph is read when it is instantiated.
        (Ok(true), Work::Transfers(transfers)) if pass.is_tracked() => {
            return paged::while_mapped(transfers, call);
        }
        (Ok(true), _) => return call(),
        (Err(error), _) => return error,
    }
    let recorded = || recorder::time(stream, work, call);
    if pass.is_tracked() {
        paged::run(Some(pass), stream, work, &recorded)
    } else if unified::is_chosen() {
        unified::run(stream, work, &recorded)
    } else {
        recorded()
    }
}

#[inline]
pub fn enter() -> Pass<'static> {
    loop {
        if let Some(pass) = GATE.try_enter() {
            return pass;
        }
        std::thread::sleep(HALT_POLL);
    }
}

/// While it lives, no thread queues work.
pub struct Halt(());

impl Halt {
    /// `None` if a call under way does not return in time: it may be waiting for this thread.
    pub fn begin(patience: Duration) -> Option<Self> {
        while !GATE.halt() {
            std::thread::sleep(HALT_POLL);
        }
        let (halt, began) = (Self(()), Instant::now());
        while !GATE.is_empty() {
            if began.elapsed() > patience {
                return None;
            }
            std::thread::sleep(HALT_POLL);
        }
        Some(halt)
    }
}

impl Drop for Halt {
    fn drop(&mut self) {
        GATE.resume();
    }
}

pub fn is_any_capturing() -> bool {
    CAPTURES.load(SeqCst) > 0
}

/// Whether work for `stream` goes into a graph.
#[inline]
pub fn is_captured(stream: Stream) -> Result<bool> {
    Ok(is_any_capturing() && stream.is_capturing()?)
}

/// Call before the driver begins a capture.
pub fn capture_begins() {
    CAPTURES.fetch_add(1, SeqCst);
}

/// Call after a capture has ended, or has failed to begin.
pub fn capture_ended() {
    // One that began by a call newer than our table was never counted.
    let _ = CAPTURES.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}
