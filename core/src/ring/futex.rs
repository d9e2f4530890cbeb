//! Waiting on Linux: spin, then yield, then sleep on a futex.
//!
//! Spinning pays only while the peer has a core of its own. Yielding pays only while the threads
//! that share this core soon yield too: a busy one keeps it for a whole time slice, whereas a
//! sleeper would have been woken at once. So each is given up for a while when it has not paid.

use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};
use core::time::Duration;
use std::thread;

use super::channel::Waiter;
use crate::sync::spin_loop;

/// The polls of one spin, and the pauses before each: about 3 µs in all.
const POLLS: u32 = 16;
const PAUSES: u32 = 8;
/// After this many spins in a row have failed, only one wait in [`SPIN_RETRY`] spins.
const FAILED_SPINS: u32 = 4;
const SPIN_RETRY: u32 = 64;
/// How long a thread yields before it sleeps: a few times the cost of being woken.
const YIELD_FOR: Duration = Duration::from_micros(50);
/// A yield that takes this long gave the core to a busy thread.
const SLOW_YIELD: Duration = Duration::from_micros(500);
/// A slow yield stops yielding for this many times its length, which bounds the time so lost.
const YIELD_BAN: u32 = 8;
const LONGEST_BAN: Duration = Duration::from_millis(100);

/// The [`Waiter`] for operating-system threads.
// Every access is Relaxed: the fields only steer a choice between correct ways to wait.
#[derive(Default)]
pub struct Futex {
    waits_since_spin_paid: AtomicU32,
    /// In nanoseconds on the clock of [`Waiter::now`].
    no_yield_until: AtomicU64,
}

impl Futex {
    fn spin(&self, done: &mut impl FnMut() -> bool) -> bool {
        let failures = self.waits_since_spin_paid.load(Relaxed);
        let worth_trying = failures < FAILED_SPINS || failures.is_multiple_of(SPIN_RETRY);
        let paid = worth_trying
            && (0..POLLS).any(|_| {
                (0..PAUSES).for_each(|_| spin_loop());
                done()
            });
        let failures = if paid { 0 } else { failures.wrapping_add(1) };
        self.waits_since_spin_paid.store(failures, Relaxed);
        paid
    }

    fn yield_until(&self, done: &mut impl FnMut() -> bool) -> bool {
        let start = self.now();
        if start < Duration::from_nanos(self.no_yield_until.load(Relaxed)) {
            return false;
        }
        loop {
            thread::yield_now();
            let now = self.now();
            let waited = now - start;
            if waited > SLOW_YIELD {
                let until = now + (waited * YIELD_BAN).min(LONGEST_BAN);
                self.no_yield_until.store(until.as_nanos() as u64, Relaxed);
            }
            if done() {
                return true;
            }
            if waited > YIELD_FOR {
                return false;
            }
        }
    }
}

impl Waiter for Futex {
    fn linger(&self, mut done: impl FnMut() -> bool) -> bool {
        self.spin(&mut done) || self.yield_until(&mut done)
    }

    fn give_way(&self) {
        // A yield would not reach a peer of lower priority.
        thread::sleep(Duration::from_micros(20));
    }

    fn sleep(&self, bell: &AtomicU32, seen: u32, timeout: Option<Duration>) {
        let timeout = timeout.map(|timeout| libc::timespec {
            tv_sec: timeout.as_secs().try_into().unwrap_or(libc::time_t::MAX),
            tv_nsec: timeout.subsec_nanos().into(),
        });
        futex(bell, libc::FUTEX_WAIT, seen, timeout.as_ref());
    }

    fn wake_all(&self, bell: &AtomicU32) {
        futex(bell, libc::FUTEX_WAKE, i32::MAX as u32, None);
    }

    fn now(&self) -> Duration {
        let mut time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: `time` is valid for the write.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}

/// The result is dropped: after a wake-up, a signal or a timeout alike, the caller looks again.
fn futex(word: &AtomicU32, operation: i32, value: u32, timeout: Option<&libc::timespec>) {
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    let timeout = timeout.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the kernel only reads `word` and `timeout`, and both outlive the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, timeout) };
}
