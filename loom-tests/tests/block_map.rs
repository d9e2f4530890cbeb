//! The block map, and the tracker and hints built on it. Under loom a node has four slots, so
//! addresses 16 to 19 share a node, and 16, 20, 24 and 28 share the one above it.

#![cfg(loom)]

use loom::{cell::UnsafeCell, thread};
use std::{
    ops::Range,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};
use ulms_core::{
    block_map::{Block, BlockMap, Released},
    epoch::{Guard, Handle},
    hints::Hints,
    tracker::{Kind, Tracker},
};
use ulms_loom_tests::{enter, explore, race};

/// A value whose accesses loom checks: each must follow its making and precede its drop.
struct Cell(UnsafeCell<u64>);

// SAFETY: loom reports any access that races.
unsafe impl Sync for Cell {}

impl Cell {
    fn new(value: u64) -> Self {
        Self(UnsafeCell::new(value))
    }

    fn get(&self) -> u64 {
        // SAFETY: loom reports any access that races.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, new: u64) {
        // SAFETY: loom reports any access that races.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

type Map = BlockMap<Cell>;

fn insert(map: &Map, range: Range<u64>, guard: &Guard) -> bool {
    map.insert(range.clone(), Cell::new(range.end), guard)
        .is_new()
}

/// A block's bounds, read through its value so that loom checks the publication.
fn bounds(block: &Block<Cell>) -> (u64, u64) {
    (block.start(), block.value().get())
}

fn map_of(blocks: &[(u64, u64)]) -> Rc<Map> {
    let (map, guard) = (Map::new(), &enter());
    assert!(blocks.iter().all(|&(a, b)| insert(&map, a..b, guard)));
    Rc::new(map)
}

/// Each block is found by a scan, by its bounds, and at its last byte by a search.
fn assert_holds(map: &Map, expected: &[(u64, u64)]) {
    let (mut seen, guard) = (Vec::new(), &enter());
    map.for_each(0..1000, guard, |block| seen.push(bounds(block)));
    assert_eq!(seen, expected);
    for &(start, end) in expected {
        assert!(map.get_exact(start..end, guard).is_some());
        assert!(map.find(end - 1, guard).is_some());
    }
}

#[test]
fn a_search_finds_the_outer_block_or_a_whole_inner_one() {
    explore(3, || {
        let map = map_of(&[(16, 40)]);
        let (found, _) = race(
            &map,
            |map, guard| map.find(19, guard).map(bounds),
            |map, guard| {
                insert(map, 18..20, guard);
                map.remove(18, guard).is_some()
            },
        );
        assert!(matches!(found, Some((16, 40) | (18, 20))));
        assert_holds(&map, &[(16, 40)]);
    });
}

#[test]
fn a_range_removal_hides_nothing_outside_its_range() {
    explore(3, || {
        let map = map_of(&[(4, 64), (16, 17), (17, 18), (24, 28)]);
        let (found, removed) = race(
            &map,
            |map, guard| [17, 27].map(|address| map.find(address, guard).map(bounds)),
            |map, guard| {
                let mut removed = Vec::new();
                map.remove_overlapping(0..5, guard, |block| removed.push(bounds(block)));
                map.remove_overlapping(16..20, guard, |block| removed.push(bounds(block)));
                removed
            },
        );
        assert_eq!(removed, [(4, 64), (16, 17), (17, 18)]);
        // Each block that goes meanwhile may be seen or not, so the outer one may outlast the inner.
        assert!(matches!(found[0], None | Some((17, 18) | (4, 64))));
        assert_eq!(found[1], Some((24, 28)));
        assert_holds(&map, &[(24, 28)]);
    });
}

#[test]
fn racing_range_removals_take_each_block_once() {
    fn clear(map: &Map, guard: &Guard) -> usize {
        let mut count = 0;
        map.remove_overlapping(0..64, guard, |_| count += 1);
        count
    }
    explore(2, || {
        let map = map_of(&[(16, 17), (17, 18), (24, 28)]);
        let (first, second) = race(&map, clear, clear);
        assert_eq!(first + second, 3);
        assert_holds(&map, &[]);
    });
}

#[test]
fn neighbours_inserted_at_once_are_both_kept() {
    // They meet in the root, in an empty slot of a node, and in a slot that holds a block.
    for present in [&[][..], &[(20, 21), (24, 25)], &[(18, 19), (24, 25)]] {
        explore(3, move || {
            let map = map_of(present);
            let inserted = race(
                &map,
                |map, guard| insert(map, 16..17, guard),
                |map, guard| insert(map, 17..18, guard),
            );
            assert_eq!(inserted, (true, true));
            assert_holds(&map, &[&[(16, 17), (17, 18)], present].concat());
        });
    }
}

#[test]
fn an_insertion_survives_the_death_of_its_node() {
    // Into a fresh slot, into a reserved one, and as a fork above the node.
    for start in [18, 17, 24] {
        explore(3, move || {
            let map = map_of(&[(16, 17), (17, 18)]);
            map.remove(17, &enter());
            let outcome = race(
                &map,
                |map, guard| map.remove(16, guard).is_some(),
                |map, guard| insert(map, start..start + 1, guard),
            );
            assert_eq!(outcome, (true, true));
            assert_holds(&map, &[(start, start + 1)]);
        });
    }
}

#[test]
fn a_fork_keeps_the_reach_of_a_long_block_inserted_below_it() {
    explore(3, || {
        let map = map_of(&[(16, 17), (17, 18)]);
        race(
            &map,
            |map, guard| insert(map, 18..200, guard),
            |map, guard| insert(map, 64..65, guard),
        );
        assert_holds(&map, &[(16, 17), (17, 18), (18, 200), (64, 65)]);
    });
}

#[test]
fn blocks_that_share_a_start_come_and_go_independently() {
    explore(3, || {
        let map = map_of(&[(16, 32), (16, 20)]);
        race(
            &map,
            |map, guard| assert!(insert(map, 16..24, guard)),
            |map, guard| assert_eq!(map.remove(16, guard).map(bounds), Some((16, 20))),
        );
        assert_holds(&map, &[(16, 32), (16, 24)]);
    });
}

#[test]
fn one_of_two_equal_insertions_wins() {
    let claim = |map: &Map, guard: &Guard| insert(map, 16..20, guard);
    explore(3, move || {
        let map = map_of(&[]);
        let (first, second) = race(&map, claim, claim);
        assert_ne!(first, second);
        assert_holds(&map, &[(16, 20)]);
    });
}

#[test]
fn the_last_release_happens_once_and_sees_the_other_holder() {
    fn finish(own: usize) -> impl FnOnce(&BlockMap<[Cell; 2]>, &Guard) -> bool {
        move |map, guard| {
            map.get(16, guard).unwrap().value()[own].set(1);
            let Released::Last(block) = map.release(16..20, guard) else {
                return false;
            };
            assert_eq!(block.value()[1 - own].get(), 1);
            true
        }
    }
    explore(3, || {
        let map = Rc::new(BlockMap::new());
        for _ in 0..2 {
            map.acquire(16..20, [Cell::new(0), Cell::new(0)], &enter());
        }
        let (first, second) = race(&map, finish(0), finish(1));
        assert_ne!(first, second);
        assert!(map.get(16, &enter()).is_none());
    });
}

#[test]
fn a_count_that_reached_zero_never_rises_again() {
    explore(3, || {
        let map = map_of(&[(16, 20), (24, 25)]);
        let (was_last, is_new) = race(
            &map,
            |map, guard| matches!(map.release(16..20, guard), Released::Last(_)),
            |map, guard| map.acquire(16..20, Cell::new(20), guard).is_new(),
        );
        assert_eq!(was_last, is_new);
        assert_eq!(map.get(16, &enter()).map(Block::references), Some(1));
        assert_holds(&map, &[(16, 20), (24, 25)]);
    });
}

#[test]
fn a_removed_block_is_freed_while_a_reader_runs_but_never_under_it() {
    struct Witness(Cell, Arc<AtomicBool>);
    impl Drop for Witness {
        fn drop(&mut self) {
            self.0.set(0);
            self.1.store(true, Relaxed);
        }
    }
    // These two are std's atomics: they watch the schedule without adding to it.
    static FREED_AFTER_A_READ: AtomicUsize = AtomicUsize::new(0);
    explore(2, || {
        let (map, freed) = (Rc::new(BlockMap::new()), Arc::new(AtomicBool::new(false)));
        let (handle, reader_handle) = (Handle::register(), Handle::register());
        map.insert(
            16..20,
            Witness(Cell::new(7), freed.clone()),
            &handle.enter(),
        );
        let (reader_map, reader_freed) = (map.clone(), freed.clone());
        let reader = thread::spawn(move || {
            let guard = reader_handle.enter();
            let block = reader_map.find(17, &guard);
            assert!(block.is_none_or(|it| !reader_freed.load(Relaxed) && it.value().0.get() == 7));
            let has_read = block.is_some();
            drop(guard);
            (has_read, reader_handle)
        });
        assert!(map.remove(16, &handle.enter()).is_some());
        (0..3).for_each(|_| handle.enter().flush());
        let freed_before_the_join = freed.load(Relaxed);
        let (has_read, _reader_handle) = reader.join().unwrap();
        FREED_AFTER_A_READ.fetch_add((has_read && freed_before_the_join).into(), Relaxed);
        (0..3).for_each(|_| handle.enter().flush());
        assert!(freed.load(Relaxed));
    });
    assert!(FREED_AFTER_A_READ.load(Relaxed) > 0);
}

/// Creates a tensor, and checks at once that no part of it counts as dead.
fn create(range: Range<u64>) -> impl FnOnce(&Tracker, &Guard) {
    move |tracker, guard| {
        tracker.create_tensor(range.clone(), guard);
        assert_live(tracker, range, guard);
    }
}

fn assert_live(tracker: &Tracker, range: Range<u64>, guard: &Guard) {
    tracker.for_each_dropped(range.clone(), guard, |dead| panic!("{dead:?} is dead"));
    let block = tracker.resolve(range.start, guard).unwrap();
    assert_eq!((block.range, block.kind), (range, Kind::Tensor));
}

#[test]
fn tensors_carved_at_once_from_dropped_ones_are_never_dead() {
    // From one block; and from two, where the first tensor's remainder joins the second block.
    for (dropped, second) in [(&[(16, 20)][..], 18..19), (&[(16, 18), (18, 20)], 18..20)] {
        explore(2, move || {
            let (tracker, guard) = (Rc::new(Tracker::default()), &enter());
            tracker.allocate(16..20, guard);
            for &(start, end) in dropped {
                tracker.create_tensor(start..end, guard);
                tracker.drop_tensor(start, guard);
            }
            race(&tracker, create(16..17), create(second.clone()));
            assert_live(&tracker, 16..17, guard);
            assert_live(&tracker, second.clone(), guard);
        });
    }
}

fn no_hints() -> (Rc<Hints>, &'static Tracker) {
    let tracker = Box::leak(Box::default());
    (Rc::new(Hints::new(tracker)), tracker)
}

#[test]
fn an_activation_is_not_withdrawn_by_the_deactivation_before_it() {
    explore(3, || {
        let (hints, guard) = (no_hints().0, &enter());
        hints.activate(16..20, guard);
        race(
            &hints,
            |hints, guard| hints.deactivate(16..20, guard),
            |hints, guard| hints.activate(16..20, guard),
        );
        let mut queued = Vec::new();
        hints.take(
            |_| true,
            guard,
            |block, _| queued.push((block.start, block.end)),
        );
        assert_eq!(queued, [(16, 20)]);
    });
}

fn take(hints: &Hints, guard: &Guard) -> usize {
    let mut count = 0;
    hints.take(|_| true, guard, |_, _| count += 1);
    count
}

#[test]
fn an_activation_reaches_exactly_one_kernel() {
    explore(3, move || {
        let (hints, guard) = (no_hints().0, &enter());
        let (first, ()) = race(&hints, take, |hints, guard| hints.activate(16..20, guard));
        assert_eq!(first + take(&hints, guard), 1);
    });
}

#[test]
fn a_new_tensor_reaches_exactly_one_kernel() {
    explore(3, move || {
        let ((hints, tracker), guard) = (no_hints(), &enter());
        let create = |hints: &Hints, guard: &Guard| {
            tracker.create_tensor(16..20, guard);
            hints.created(16..20);
        };
        let (first, ()) = race(&hints, take, create);
        assert_eq!(first + take(&hints, guard), 1);
    });
}

#[test]
fn an_activation_stays_counted_through_a_free() {
    explore(3, || {
        let (hints, guard) = (no_hints().0, &enter());
        race(
            &hints,
            |hints, guard| hints.freed(16..18, guard),
            |hints, guard| hints.activate(16..20, guard),
        );
        take(&hints, guard);
        // Only a first activation would queue it.
        hints.activate(16..20, guard);
        assert_eq!(take(&hints, guard), 0);
    });
}

#[test]
fn a_remainder_with_the_same_start_does_not_hide_a_tensor_from_its_drop() {
    explore(2, || {
        let (tracker, guard) = (Rc::new(Tracker::default()), &enter());
        tracker.create_tensor(16..18, guard);
        tracker.drop_tensor(16, guard);
        let ((), dropped) = race(&tracker, create(16..17), |tracker, guard| {
            tracker.create_tensor(17..20, guard);
            tracker.drop_tensor(17, guard)
        });
        assert_eq!(dropped, Some(17..20));
    });
}

#[test]
fn a_free_withdraws_an_overlapping_block_that_came_during_the_last_free() {
    explore(3, || {
        let (hints, guard) = (no_hints().0, &enter());
        hints.activate(16..20, guard);
        race(
            &hints,
            |hints, guard| hints.freed(16..20, guard),
            |hints, guard| hints.activate(17..18, guard),
        );
        hints.freed(16..20, guard);
        assert_eq!(take(&hints, guard), 0);
    });
}
