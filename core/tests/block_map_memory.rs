//! The memory of the block map, and of what is built on it, in a long job.

#![cfg(feature = "std")]

use std::sync::{Arc, Mutex};
use ulms_core::{block_map::BlockMap, epoch::enter, hints::Hints, tracker::Tracker};

static NO_TENSORS: Tracker = Tracker::new();

/// The collector is shared, so another test's guard would hold back this one's garbage. A thread
/// enters as it ends too, so each test gets one that has ended before the next begins.
fn alone(test: fn()) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let turn = ONE_AT_A_TIME.lock().unwrap();
    let outcome = std::thread::spawn(test).join();
    drop(turn);
    outcome.unwrap();
}

/// The bytes that `job` leaves allocated on this thread.
fn growth(job: impl FnOnce()) -> i64 {
    let measured = allocation_counter::measure(|| {
        job();
        (0..100).for_each(|_| enter().flush());
    });
    measured.bytes_current
}

#[test]
fn nodes_go_when_their_blocks_do() {
    alone(|| {
        let map = BlockMap::new();
        let mut random = fastrand::Rng::with_seed(0);
        let mut live = std::collections::VecDeque::with_capacity(64);
        // Clusters at addresses never used before: kept, their nodes would take over 30 MB.
        let job = || {
            for _ in 0..20_000 {
                let base = random.u64(..1 << 57) & !0xffff;
                for start in [base, base + 1, base + 64, base + 4096] {
                    map.insert(start..start + 1, (), &enter());
                    live.push_back(start);
                }
                while live.len() > 40 {
                    assert!(map.remove(live.pop_front().unwrap(), &enter()).is_some());
                }
            }
        };
        assert!(growth(job) < 100_000);
    });
}

#[test]
fn dropped_tensors_do_not_splinter() {
    alone(|| {
        let tracker = Tracker::new();
        let mut random = fastrand::Rng::with_seed(0);
        tracker.allocate(1 << 30..4 << 30, &enter());
        let job = || {
            for _ in 0..200_000 {
                let start = random.u64(1 << 30..2 << 30);
                tracker.create_tensor(start..start + random.u64(1..1 << 22), &enter());
                assert!(tracker.drop_tensor(start, &enter()).is_some());
            }
        };
        assert!(growth(job) < 500_000);
    });
}

#[test]
fn leaves_and_nodes_go_with_their_allocation() {
    alone(|| {
        let tracker = Tracker::new();
        let mut random = fastrand::Rng::with_seed(0);
        // Allocations at addresses never used before: kept, their trees would take over 5 MB.
        let job = || {
            for _ in 0..2000 {
                let base = random.u64(1..1 << 26) << 21;
                tracker.allocate(base..base + (1 << 21), &enter());
                for start in (base..).step_by(512).take(200) {
                    tracker.create_tensor(start..start + 512, &enter());
                }
                assert!(tracker.free(base, &enter()).is_some());
            }
        };
        assert!(growth(job) < 500_000);
    });
}

#[test]
fn hints_that_no_kernel_takes_do_not_pile_up() {
    alone(|| {
        let hints = Hints::new(&NO_TENSORS);
        hints.activate(1..2, &enter());
        let job = |starts: std::ops::Range<u64>| {
            growth(|| {
                for start in starts.map(|index| index * 512) {
                    hints.activate(start..start + 512, &enter());
                    hints.deactivate(start..start + 512, &enter());
                }
            })
        };
        job(1..100_000);
        assert!(job(100_000..400_000) < 500_000);
        let mut queued = Vec::new();
        hints.take(
            |_| true,
            &enter(),
            |block, _| queued.push((block.start, block.end)),
        );
        assert_eq!(queued, [(1, 2)]);
    });
}

#[test]
fn the_hints_of_a_growing_view_do_not_pile_up() {
    alone(|| {
        let hints = Hints::new(&NO_TENSORS);
        let job = || {
            for end in (2..5000).map(|rows| rows * 512) {
                hints.activate(512..end, &enter());
                hints.deactivate(512..end, &enter());
            }
        };
        assert!(growth(job) < 100_000);
    });
}

#[test]
fn every_value_is_dropped_once() {
    alone(|| {
        let value = Arc::new(());
        growth(|| {
            let map = BlockMap::new();
            for start in 0..1000 {
                for length in [1, 2, 2] {
                    map.insert(start..start + length, value.clone(), &enter());
                }
            }
            map.remove_overlapping(0..500, &enter(), |_| {});
        });
        assert_eq!(Arc::strong_count(&value), 1);
    });
}

#[test]
fn a_thread_local_destructor_can_use_a_map() {
    alone(|| {
        static MAP: BlockMap<()> = BlockMap::new();
        struct AtExit;
        impl Drop for AtExit {
            fn drop(&mut self) {
                MAP.remove(1, &enter());
                MAP.insert(2..3, (), &enter());
            }
        }
        thread_local!(static AT_EXIT: AtExit = const { AtExit });
        // Registered first, so destroyed after the thread's handle.
        let thread =
            std::thread::spawn(|| AT_EXIT.with(|_| MAP.insert(1..2, (), &enter()).is_new()));
        assert!(thread.join().unwrap());
        assert!(MAP.get(1, &enter()).is_none() && MAP.get(2, &enter()).is_some());
    });
}
