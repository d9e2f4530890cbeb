//! The block map and the tracker on real threads.

#![cfg(feature = "std")]

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use support::history::{Model, is_linearizable, overlaps, record};
use support::suspend::while_suspended;
use ulms_core::block_map::{BlockMap, Released};
use ulms_core::epoch::enter;
use ulms_core::tracker::{Kind, Tracker};

/// Starts that part at three levels, so that nodes are made and pruned all the time.
const STARTS: [u64; 5] = [0x1000, 0x1001, 0x1040, 0x1041, 0x7000_0000];

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Counts(BTreeMap<(u64, u64), usize>);

#[derive(Clone, Copy)]
enum Verb {
    Insert,
    Acquire,
    Release,
    GetExact,
    Get,
    Remove,
}

impl Model for Counts {
    type Call = (Verb, Range<u64>);
    /// `Release` has three outcomes; the others have two.
    type Answer = Option<bool>;

    fn apply(&mut self, (verb, range): &Self::Call) -> Self::Answer {
        let key = (range.start, range.end);
        let count = self.0.get(&key).copied().unwrap_or(0);
        let (answer, count) = match verb {
            Verb::Insert => (count == 0, count.max(1)),
            Verb::Acquire => (count == 0, count + 1),
            Verb::Release => (count == 1, count.checked_sub(1)?),
            Verb::GetExact | Verb::Get => (count != 0, count),
            Verb::Remove => (count != 0, 0),
        };
        self.0.insert(key, count);
        self.0.retain(|_, count| *count != 0);
        Some(answer)
    }
}

fn perform(map: &BlockMap<()>, (verb, range): &(Verb, Range<u64>)) -> Option<bool> {
    let (range, guard) = (range.clone(), &enter());
    Some(match verb {
        Verb::Insert => map.insert(range, (), guard).is_new(),
        Verb::Acquire => map.acquire(range, (), guard).is_new(),
        Verb::Release => match map.release(range, guard) {
            Released::Unmatched => return None,
            released => matches!(released, Released::Last(_)),
        },
        Verb::GetExact => map.get_exact(range, guard).is_some(),
        Verb::Get => map.get(range.start, guard).is_some(),
        Verb::Remove => map.remove(range.start, guard).is_some(),
    })
}

/// `Get` and `Remove` are promised to be linearizable only where starts are not shared.
fn random_call(random: &mut fastrand::Rng, shares_starts: bool) -> (Verb, Range<u64>) {
    use Verb::*;
    let verbs = [Insert, Acquire, Release, Release, GetExact, Get, Remove];
    let (verbs, lengths) = if shares_starts {
        (&verbs[..5], 2)
    } else {
        (&verbs[..], 1)
    };
    let start = STARTS[random.usize(..STARTS.len())];
    (
        verbs[random.usize(..verbs.len())],
        start..start + random.u64(1..=lengths),
    )
}

#[test]
fn histories_are_linearizable() {
    // How often calls overlap depends on the machine, so go on until enough have.
    let (mut overlapping, began) = (0, Instant::now());
    for seed in 0.. {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut script = |_| {
            (0..1000)
                .map(|_| random_call(&mut random, seed % 2 == 0))
                .collect()
        };
        let map = BlockMap::new();
        let history = record::<Counts>((0..3).map(&mut script).collect(), |call| {
            perform(&map, call)
        });
        assert!(is_linearizable(Counts::default(), &history), "seed {seed}");
        overlapping += overlaps(&history);
        if overlapping > 50_000 || (overlapping > 0 && began.elapsed() > Duration::from_secs(3)) {
            break;
        }
    }
}

#[test]
fn searches_see_a_block_that_stays_while_its_neighbours_churn() {
    let (map, done) = (BlockMap::new(), AtomicBool::new(false));
    let steady = 0x1002..0x1040;
    map.insert(steady.clone(), (), &enter());
    thread::scope(|scope| {
        for seed in 0..2 {
            let (map, done) = (&map, &done);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                while !done.load(SeqCst) {
                    perform(map, &random_call(&mut random, false));
                }
            });
        }
        let always_seen = steady.clone().cycle().take(500_000).all(|address| {
            let (mut sightings, guard) = (0, &enter());
            map.for_each(0..u64::MAX, guard, |block| {
                sightings += usize::from(block.range() == steady);
            });
            sightings == 1
                && map
                    .find(address, guard)
                    .is_some_and(|it| it.range() == steady)
        });
        done.store(true, SeqCst);
        assert!(always_seen);
    });
}

#[test]
fn a_tensor_is_live_whatever_other_threads_carve_beside_it() {
    /// Enough for several leaves, each of which both threads write to.
    const STRIPS: u64 = 40;
    let tracker = Tracker::new();
    tracker.allocate(64..64 * (1 + 2 * STRIPS), &enter());
    thread::scope(|scope| {
        for own in 0..2 {
            let tracker = &tracker;
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(own);
                for _ in 0..200_000 {
                    // The threads own alternate strips, across which dropped blocks merge.
                    let strip = 64 * (1 + own + 2 * random.u64(..STRIPS));
                    let range = strip + random.u64(..2) * 16..strip + 64 - random.u64(..2) * 16;
                    let guard = &enter();
                    tracker.create_tensor(range.clone(), guard);
                    tracker.for_each_dropped(range.clone(), guard, |dead| panic!("{dead:?}"));
                    let block = tracker.resolve(range.end - 1, guard).unwrap();
                    assert_eq!((&block.range, block.kind), (&range, Kind::Tensor));
                    assert_eq!(tracker.drop_tensor(range.start, guard), Some(range));
                }
            });
        }
    });
}

#[test]
fn a_threads_tensors_survive_the_splits_and_prunings_of_another() {
    let tracker = Tracker::new();
    thread::scope(|scope| {
        for own in 0..2 {
            let tracker = &tracker;
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(own);
                for _ in 0..3000 {
                    // The two allocations meet at an odd address, so they share nodes at every level.
                    let allocation = 1001 + own * 300..1301 + own * 300;
                    tracker.allocate(allocation.clone(), &enter());
                    for length in [random.u64(1..8), random.u64(1..300)] {
                        let starts =
                            (allocation.start..allocation.end - length).step_by(length as usize);
                        (starts.clone())
                            .for_each(|it| tracker.create_tensor(it..it + length, &enter()));
                        for start in starts {
                            let block = tracker.resolve(start + length - 1, &enter()).unwrap();
                            assert_eq!(block.kind, Kind::Tensor);
                            assert_eq!(
                                tracker.drop_tensor(start, &enter()),
                                Some(block.range.clone())
                            );
                            assert!(tracker.is_dead_since(block.range, 0, &enter()));
                        }
                    }
                    tracker.free(allocation.start, &enter());
                }
            });
        }
    });
}

/// The map's progress is promised given a lock-free allocator. The system's is not, so this one
/// tells when the victim was stopped inside it.
struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;
static VICTIM_IS_IN_ALLOCATOR: AtomicBool = AtomicBool::new(false);
thread_local!(static IS_VICTIM: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

fn watched<T>(call: impl FnOnce() -> T) -> T {
    let mark = |inside| {
        IS_VICTIM
            .get()
            .then(|| VICTIM_IS_IN_ALLOCATOR.store(inside, SeqCst))
    };
    mark(true);
    let outcome = call();
    mark(false);
    outcome
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is passed on.
        watched(|| unsafe { System.alloc(layout) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is passed on.
        watched(|| unsafe { System.dealloc(pointer, layout) });
    }
}

/// Makes and drops enough tensors to split a leaf, and then frees them, which prunes its node.
fn cycle_tensors(tracker: &Tracker, base: u64) -> bool {
    let (mut starts, guard) = (base..base + 40, &enter());
    tracker.allocate(starts.clone(), guard);
    (starts.clone()).for_each(|start| tracker.create_tensor(start..start + 1, guard));
    starts.all(|start| tracker.drop_tensor(start, guard).is_some())
        && tracker.free(base, guard).is_some()
}

#[test]
fn a_suspended_thread_stops_no_other() {
    static MAP: BlockMap<()> = BlockMap::new();
    static TRACKER: Tracker = Tracker::new();
    static DONE: AtomicBool = AtomicBool::new(false);
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let victim = thread::spawn(|| {
        IS_VICTIM.set(true);
        let mut random = fastrand::Rng::with_seed(0);
        while !DONE.load(SeqCst) {
            let shares_starts = random.bool();
            perform(&MAP, &random_call(&mut random, shares_starts));
            // A cycle takes as long as a hundred of those calls.
            assert!(random.u8(..100) != 0 || cycle_tensors(&TRACKER, 1));
            CALLS.fetch_add(1, SeqCst);
        }
    });
    while CALLS.load(SeqCst) == 0 {
        thread::yield_now();
    }
    // Empties, fills and empties the very slots that the victim is working on.
    let take_over = || {
        let guard = &enter();
        MAP.remove_overlapping(0..u64::MAX, guard, |_| {});
        (STARTS.iter()).all(|&start| MAP.insert(start..start + 1, (), guard).is_new())
            && (STARTS.iter()).all(|&start| MAP.find(start, guard).is_some())
            && (STARTS.iter()).all(|&start| MAP.remove(start, guard).is_some())
            && cycle_tensors(&TRACKER, 41)
    };
    let mut takeovers = 0;
    while takeovers < 300 {
        let attempt = || (!VICTIM_IS_IN_ALLOCATOR.load(SeqCst)).then(take_over);
        let outcome = while_suspended(&victim, attempt);
        assert_ne!(outcome, Some(false));
        takeovers += usize::from(outcome.is_some());
    }
    DONE.store(true, SeqCst);
    victim.join().unwrap();
}
