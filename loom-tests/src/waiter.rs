//! A model of the kernel's futex.

use std::cell::Cell;
use std::time::Duration;

use loom::sync::atomic::{AtomicU32, Ordering::Relaxed};
use loom::sync::{Condvar, Mutex};
use ulms_core::ring::Waiter;

/// Never lingers, so that every wait reaches the sleeping protocol. A timed sleep runs out at once.
#[derive(Default)]
pub struct ModelFutex {
    queue: Mutex<()>,
    woken: Condvar,
    clock: Cell<Duration>,
    times_given_way: Cell<u32>,
}

impl Waiter for ModelFutex {
    fn linger(&self, _done: impl FnMut() -> bool) -> bool {
        false
    }

    fn give_way(&self) {
        // Two threads could give way to each other for ever. Loom's default schedule is fair.
        if self.times_given_way.replace(self.times_given_way.get() + 1) >= 1 {
            loom::skip_branch();
        }
        loom::thread::yield_now();
    }

    fn sleep(&self, bell: &AtomicU32, seen: u32, timeout: Option<Duration>) {
        let queue = self.queue.lock().unwrap();
        if let Some(timeout) = timeout {
            self.clock.set(self.clock.get() + timeout);
        } else if bell.load(Relaxed) == seen {
            drop(self.woken.wait(queue));
        }
    }

    fn wake_all(&self, _bell: &AtomicU32) {
        let _queue = self.queue.lock().unwrap();
        self.woken.notify_all();
    }

    fn now(&self) -> Duration {
        self.clock.get()
    }
}
