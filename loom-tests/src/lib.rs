//! Loom models of the shipped concurrent code. They are in `tests/`; `scripts/loom` runs them.

#![cfg(loom)]

mod waiter;

use loom::sync::{Arc, Mutex, MutexGuard};
use loom::thread::{self, JoinHandle};
use std::rc::Rc;
use ulms_core::epoch::{Guard, Handle};
pub use waiter::ModelFutex;

/// The shipped blocking layer, sleeping on a model of the kernel's futex.
pub type Channel<T> = ulms_core::ring::ChannelWith<T, ModelFutex>;

/// What the HPVM runtime's source files expect of the crate that includes them.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

/// Starts a thread that works on `shared`.
pub fn spawn_with<S: 'static, R: 'static>(
    shared: &Arc<S>,
    work: impl FnOnce(&S) -> R + 'static,
) -> JoinHandle<R> {
    let shared = Arc::clone(shared);
    thread::spawn(move || work(&shared))
}

/// Runs `story` under every schedule that has at most `preemptions` forced thread switches.
/// `LOOM_MAX_PREEMPTIONS` overrides the bound.
pub fn explore(preemptions: usize, story: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 20_000;
    model.check(story);
}

/// Enters the epoch with a new registration, since loom's threads share the real thread's storage.
pub fn enter() -> Guard {
    Handle::register().enter()
}

/// Runs two threads. They enter the epoch beforehand and leave it afterwards, which keeps the
/// collector's steps, and the ordering they would lend, out of the race.
///
/// A thread that only reads must be `first`. Loom starts with `second`, and does not go back to a
/// read that the other thread's own read has hidden from it.
pub fn race<T: 'static, A: 'static, B>(
    shared: &Rc<T>,
    first: impl FnOnce(&T, &Guard) -> A + 'static,
    second: impl FnOnce(&T, &Guard) -> B,
) -> (A, B) {
    let (theirs, their_guard, guard) = (shared.clone(), enter(), enter());
    let thread = thread::spawn(move || (first(&theirs, &their_guard), their_guard));
    let second = second(shared, &guard);
    (thread.join().unwrap().0, second)
}
