//! The values on an edge of an HPVM stream, on the runtime's own source file. Under loom, one push
//! is loose and the ring holds two. A lost wake-up shows as a deadlock.

#![cfg(loom)]

use std::iter;

use loom::sync::Arc;
use ulms_loom_tests::{explore, lock, spawn_with};

#[path = "../../ffi/hpvm/src/stream/queue.rs"]
mod queue;
use queue::Queue;

mod first_waits {
    pub fn linger(_: &dyn Fn() -> bool) {}
}

mod sync {
    pub use loom::sync::{Mutex, atomic};
    pub use ulms_loom_tests::Channel;

    use atomic::Ordering::{Acquire, Release};

    /// Loom has none. The queue initialises it only under a lock.
    pub struct OnceLock<T>(atomic::AtomicBool, std::sync::OnceLock<T>);

    impl<T> Default for OnceLock<T> {
        fn default() -> Self {
            Self(false.into(), std::sync::OnceLock::new())
        }
    }

    impl<T> OnceLock<T> {
        pub fn get(&self) -> Option<&T> {
            // Acquire: pairs with `get_or_init`.
            self.0.load(Acquire).then(|| self.1.get().unwrap())
        }

        pub fn get_or_init(&self, make: impl FnOnce() -> T) {
            if self.get().is_none() {
                assert!(self.1.set(make()).is_ok());
                // Release: pairs with `get`.
                self.0.store(true, Release);
            }
        }
    }
}

fn push_up_to(queue: &Queue, last: u64) {
    (1..=last).for_each(|value| queue.push(value));
}

#[test]
fn values_keep_their_order_whichever_side_makes_the_ring() {
    explore(3, || {
        let queue = Arc::new(Queue::default());
        let writer = spawn_with(&queue, |queue| push_up_to(queue, 3));
        assert_eq!([(); 3].map(|()| queue.pop()), [1, 2, 3].map(Some));
        writer.join().unwrap();
    });
}

#[test]
fn a_close_frees_the_writer_and_loses_nothing() {
    explore(3, || {
        let queue = Arc::new(Queue::default());
        let writer = spawn_with(&queue, |queue| push_up_to(queue, 4));
        queue.close();
        writer.join().unwrap();
        assert!(queue.has_leftovers());
        let values = iter::from_fn(|| queue.pop().or_else(|| queue.pop_late()));
        assert_eq!(Vec::from_iter(values), [1, 2, 3, 4]);
        assert!(!queue.has_leftovers());
    });
}

#[test]
fn a_close_wakes_the_reader_who_finds_the_rest_later() {
    explore(2, || {
        let queue = Arc::new(Queue::default());
        let writer = spawn_with(&queue, |queue| push_up_to(queue, 2));
        let reader = spawn_with(&queue, |queue| {
            Vec::from_iter(iter::from_fn(|| queue.pop()))
        });
        queue.close();
        writer.join().unwrap();
        let mut values = reader.join().unwrap();
        values.extend(iter::from_fn(|| queue.pop_late()));
        assert_eq!(values, [1, 2]);
    });
}
