//! Loom models of the shipped concurrent code. They are in `tests/`; `scripts/loom` runs them.

#![cfg(loom)]

mod waiter;

use loom::sync::{Arc, Mutex, MutexGuard};
use loom::thread::{self, JoinHandle};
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
