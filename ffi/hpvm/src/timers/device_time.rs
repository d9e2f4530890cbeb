//! The `KernelTimer` report: time in transfers and kernels, summed over all threads.

// Relaxed throughout: these are statistics, and guard no other data.
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{TimerId, TimerSet, now, print_named};

pub(crate) struct Total(AtomicU64);

pub(crate) static COPY: Total = Total(AtomicU64::new(0));
pub(crate) static COMPUTATION: Total = Total(AtomicU64::new(0));
static BEGINNING: AtomicU64 = AtomicU64::new(0);

impl Total {
    pub(crate) fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = now();
        let outcome = work();
        self.0.fetch_add(now() - start, Relaxed);
        outcome
    }
}

pub(crate) fn restart() {
    COPY.0.store(0, Relaxed);
    COMPUTATION.0.store(0, Relaxed);
    BEGINNING.store(now(), Relaxed);
}

pub(crate) fn print() {
    let mut set = TimerSet::starting_at(BEGINNING.load(Relaxed));
    set.charge(TimerId::COPY, COPY.0.load(Relaxed));
    set.charge(TimerId::COMPUTATION, COMPUTATION.0.load(Relaxed));
    print_named(c"KernelTimer", &set.report(now()));
}
