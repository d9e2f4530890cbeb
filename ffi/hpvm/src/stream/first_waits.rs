//! Waits that happen only a few times in a graph's life.

use std::sync::LazyLock;

use ulms_core::ring::{Futex, Waiter};

/// Polls `done` for as long as that is cheaper than sleeping.
///
/// A waiter learns over many waits whether polling pays on this machine. One of a graph's own would
/// have no time to, so all these waits share one.
pub(super) fn linger(done: &dyn Fn() -> bool) {
    static WAITER: LazyLock<Futex> = LazyLock::new(Futex::default);
    if !done() {
        WAITER.linger(done);
    }
}
