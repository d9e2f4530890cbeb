//! The ring and its blocking layer beside crossbeam's `ArrayQueue`.

use std::hint::{black_box, spin_loop};
use std::thread;

use crossbeam_queue::ArrayQueue;
use ulms_benches::{medians, nanoseconds_each, report};
use ulms_core::ring::{Channel, Ring};

const SLOTS: usize = 1024;
const ROUNDS: usize = 15;

/// Both queues get this loop: pauses that double, then yields.
#[inline]
fn retry<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut pauses = 1;
    loop {
        match attempt() {
            Some(outcome) => return outcome,
            None if pauses > 64 => thread::yield_now(),
            None => {
                (0..pauses).for_each(|_| spin_loop());
                pauses *= 2;
            }
        }
    }
}

trait Queue: Sync {
    fn with_slots(slots: usize) -> Self;
    fn put(&self, item: u64);
    fn take(&self) -> u64;
}

impl Queue for ArrayQueue<u64> {
    fn with_slots(slots: usize) -> Self {
        Self::new(slots)
    }
    #[inline]
    fn put(&self, item: u64) {
        retry(|| self.push(item).ok());
    }
    #[inline]
    fn take(&self) -> u64 {
        retry(|| self.pop())
    }
}

impl Queue for Ring<u64> {
    fn with_slots(slots: usize) -> Self {
        Self::new(slots)
    }
    #[inline]
    fn put(&self, item: u64) {
        retry(|| self.push(item).ok());
    }
    #[inline]
    fn take(&self) -> u64 {
        retry(|| self.pop().ok())
    }
}

impl Queue for Channel<u64> {
    fn with_slots(slots: usize) -> Self {
        Self::new(slots)
    }
    #[inline]
    fn put(&self, item: u64) {
        self.send(item).expect("never closed");
    }
    #[inline]
    fn take(&self) -> u64 {
        self.recv().expect("never closed")
    }
}

/// Left alone, the kernel sometimes runs both threads on one core, where no queue is contended.
fn stay_on_core(index: usize) {
    let cores = core_affinity::get_core_ids().expect("the cores can be listed");
    let core = *cores.get(index).expect("this benchmark needs two cores");
    assert!(core_affinity::set_for_current(core));
}

fn one_thread<Q: Queue>(slots: usize, items: u64) -> f64 {
    let queue = Q::with_slots(slots);
    let queue = black_box(&queue);
    nanoseconds_each(items as usize, || {
        for item in 0..items {
            queue.put(item);
            assert!(queue.take() == item);
        }
    })
}

fn two_threads<Q: Queue>(slots: usize, items: u64) -> f64 {
    let queue = Q::with_slots(slots);
    let queue = black_box(&queue);
    nanoseconds_each(items as usize, || {
        thread::scope(|scope| {
            scope.spawn(move || {
                stay_on_core(0);
                (0..items).for_each(|item| queue.put(item));
            });
            scope.spawn(move || {
                stay_on_core(1);
                (0..items).for_each(|item| assert!(queue.take() == item));
            });
        });
    })
}

macro_rules! compare {
    ($case:literal, $run:ident($slots:expr, $items:expr), $target:expr) => {
        let [ring, channel, peer] = medians(
            ROUNDS,
            [
                &mut || $run::<Ring<u64>>($slots, $items),
                &mut || $run::<Channel<u64>>($slots, $items),
                &mut || $run::<ArrayQueue<u64>>($slots, $items),
            ],
        );
        report(concat!("Ring, ", $case), ring, "ArrayQueue", peer, $target);
        report(
            concat!("Channel, ", $case),
            channel,
            "ArrayQueue",
            peer,
            None,
        );
    };
}

fn main() {
    compare!(
        "one thread, push and pop",
        one_thread(SLOTS, 2_000_000),
        Some(1.0 / 1.2)
    );
    compare!(
        "two threads, 1024 slots",
        two_threads(SLOTS, 2_000_000),
        Some(2.0)
    );
    compare!("two threads, 1 slot", two_threads(1, 20_000), None);
}
