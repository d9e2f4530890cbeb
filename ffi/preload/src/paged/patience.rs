//! Waiting for what nobody will announce.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::runtime;

/// With no progress for this long, running kernels are taken to be waiting for the host.
pub const PATIENCE: Duration = Duration::from_secs(3);
/// How often a thread looks.
pub const POLL: Duration = Duration::from_micros(50);

/// It changes once, so it takes the strongest ordering.
static IS_EXITING: AtomicBool = AtomicBool::new(false);

pub fn begin_exit() {
    IS_EXITING.store(true, SeqCst);
}

/// If so, a signal handler may have stopped a thread anywhere, for good.
pub fn is_exiting() -> bool {
    IS_EXITING.load(SeqCst)
}

/// False once the deadline has passed.
pub fn poll_until(deadline: Instant, mut is_done: impl FnMut() -> bool) -> bool {
    while !is_done() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}

/// Whether the lock is let go within [`PATIENCE`].
pub fn comes_free<T>(mutex: &Mutex<T>) -> bool {
    poll_until(Instant::now() + PATIENCE, || {
        runtime::try_lock(mutex).is_some()
    })
}
