//! When a call may be relayed: only where the program cannot tell, and the relay cannot get stuck.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use cuda_sys_shim::cuda::*;
use ulms_core::tuning::TUNING;
use ulms_settings::Relay;

use super::queue;
use crate::driver::{Context, Stream, output};
use crate::gate::GATE;
use crate::runtime::{settings, this_thread};
use crate::{captures, linker, paged, recorder};

/// Relaxed: the program orders the call that sets it before the work that it concerns.
static IS_FORBIDDEN: AtomicBool = AtomicBool::new(false);

/// The thread and the stream of the last call, and the calls still to be made directly. Relaxed: they
/// only choose between two right ways.
static LAST_CALLER: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
static DIRECT_CALLS: AtomicU64 = AtomicU64::new(0);

/// From now on, every call is made by the program's own thread.
#[cold]
pub fn forbid(reason: std::fmt::Arguments<'_>) {
    if !IS_FORBIDDEN.swap(true, Relaxed) {
        log!(Info, "launches are not relayed: {reason}");
    }
}

/// The same, for a risk that the user may know better.
pub fn forbid_unless_forced(reason: std::fmt::Arguments<'_>) {
    if settings().relay != Relay::Always {
        forbid(reason);
    }
}

/// The driver refuses a stream and an event of different contexts, and GPUs would share the one thread.
#[inline]
pub fn note_context(context: Context) {
    static FIRST: OnceLock<Context> = OnceLock::new();
    if *FIRST.get_or_init(|| context) != context {
        forbid(format_args!("the program has several contexts"));
    }
}

/// A trace is to show the program's own times, and a capture its own calls.
#[inline]
fn is_allowed() -> bool {
    GATE.is_paging()
        && !(IS_FORBIDDEN.load(Relaxed) || queue::is_closed())
        && !(captures::is_any_under_way() || recorder::is_on())
        && !(paged::has_late_host_writes() || paged::is_exiting() || paged::may_refuse())
}

#[inline]
pub fn is_open() -> bool {
    is_allowed() && DIRECT_CALLS.load(Relaxed) == 0
}

/// Threads with streams of their own would wait for each other's pages. One that takes over a stream,
/// as PyTorch's does for the backward pass, goes on with the same work.
#[inline]
fn note_caller(stream: Stream) {
    let is_new =
        |last: &AtomicU64, now: u64| last.load(Relaxed) != now && last.swap(now, Relaxed) != 0;
    let [last_thread, last_stream] = &LAST_CALLER;
    if is_new(last_thread, this_thread()) & is_new(last_stream, stream.0 as u64) {
        DIRECT_CALLS.store(TUNING.direct_calls, Relaxed);
    } else {
        let _ = DIRECT_CALLS.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
    }
}

/// Whether work for `stream`, in the current context, may be relayed.
#[inline]
pub fn is_open_to(stream: Stream) -> bool {
    static CHECKED: OnceLock<()> = OnceLock::new();
    if !is_allowed() {
        return false;
    }
    note_caller(stream);
    if DIRECT_CALLS.load(Relaxed) > 0 || stream == Stream::PER_THREAD {
        return false;
    }
    CHECKED.get_or_init(check_the_process);
    let Ok(context) = Context::current() else {
        return false;
    };
    note_context(context);
    !(IS_FORBIDDEN.load(Relaxed) || queue::has_failed())
        && queue::start_in(context)
        && queue::pending_calls() + paged::unfinished_operations() < TUNING.relayed_lead
}

fn check_the_process() {
    // SAFETY: `output` supplies the only pointer.
    let version = output(|version| unsafe { cuDriverGetVersion(version) });
    if settings().relay == Relay::Never {
        forbid(format_args!("that was asked for"));
    } else if std::env::var_os("CUDA_LAUNCH_BLOCKING").is_some_and(|it| it != "0") {
        forbid(format_args!("CUDA_LAUNCH_BLOCKING is set"));
    } else if linker::is_another_between() {
        forbid(format_args!("another library stands in for the driver too"));
    } else if !version.is_ok_and(|it| it <= CUDA_VERSION as i32) {
        forbid_unless_forced(format_args!(
            "the driver may have functions that are newer than ulms"
        ));
    }
}
