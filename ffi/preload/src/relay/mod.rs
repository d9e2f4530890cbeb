//! Making the program's launches on a thread of ours, so that the program never waits for a page, or
//! for the driver while it maps one.
//!
//! To the engine, the relay is the same program a little later. So the reports of tensors take this
//! way too, and every call that could notice the delay first waits for it to [`catch_up`].

mod permission;
mod queue;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use permission::{forbid, forbid_unless_forced, is_open_to, note_context};
pub use queue::catch_up;
use queue::{Task, post};

use crate::driver::{Context, Result};
use crate::statistics::counters;

/// The last task that records an event or waits for one. Relaxed: the program orders its uses of each.
static LAST_EVENT_USE: AtomicU64 = AtomicU64::new(0);

/// Has `call` made in its turn. Ask [`is_open_to`] or [`is_behind_with_events`] first.
#[inline]
pub fn call(call: impl Fn() -> Result + Send + 'static) {
    counters().relayed_calls.fetch_add(1, Relaxed);
    post(Task::Call(Box::new(call)));
}

/// The same, for a call that uses an event.
pub fn call_with_event(use_event: impl Fn() -> Result + Send + 'static) {
    call(use_event);
    LAST_EVENT_USE.fetch_max(queue::posted(), Relaxed);
}

/// Whether some use of an event is pending, and a call may follow it.
pub fn is_behind_with_events() -> bool {
    !queue::has_done(LAST_EVENT_USE.load(Relaxed)) && permission::is_open() && !queue::has_failed()
}

/// Waits only until the driver knows of every use of an event.
pub fn catch_up_with_events() -> Result {
    queue::finish(LAST_EVENT_USE.load(Relaxed))
}

/// Deals with a framework's report about a block, after the calls before it.
#[inline]
pub fn report(handle: fn(u64, u64), address: u64, bytes: u64) {
    // A report cannot fail, so behind a call that does, it waits its turn.
    match (queue::is_started() && permission::is_open())
        || queue::has_failed()
        || catch_up().is_err()
    {
        true => post(Task::Report(handle, address, bytes)),
        false => handle(address, bytes),
    }
}

/// Call once a context has ended.
pub fn forget_context(context: Context) {
    if queue::forget_context(context) {
        forbid(format_args!("their context has ended"));
    }
}
