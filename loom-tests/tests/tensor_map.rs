//! The tensor map. Under loom a leaf has five rows, gaps included, and a node has two slots.

#![cfg(loom)]

use std::{ops::Range, rc::Rc};
use ulms_core::{
    epoch::Guard,
    tensor_map::{Phase, TensorMap},
};
use ulms_loom_tests::{enter, explore, race};

fn create(range: Range<u64>) -> impl FnOnce(&TensorMap, &Guard) {
    move |map, guard| {
        map.create(range.clone(), guard, |_| true);
        for address in [range.start, range.end - 1] {
            let tensor = map.get(address, guard).unwrap();
            assert_eq!((tensor.range(), tensor.phase), (range.clone(), Phase::New));
        }
    }
}

fn release(start: u64) -> impl FnOnce(&TensorMap, &Guard) -> bool {
    move |map, guard| map.release(start, guard).is_some()
}

fn clear(range: Range<u64>) -> impl FnOnce(&TensorMap, &Guard) {
    move |map, guard| map.clear(range, guard)
}

fn map_of(tensors: &[(u64, u64)]) -> Rc<TensorMap> {
    let (map, guard) = (TensorMap::default(), &enter());
    (tensors.iter()).for_each(|&(start, end)| map.create(start..end, guard, |_| true));
    Rc::new(map)
}

/// One leaf with no room for more.
const FULL: [(u64, u64); 3] = [(16, 17), (17, 18), (18, 20)];
/// A root with a leaf for 16 to 19 and another for 20 to 23.
const SPLIT: [(u64, u64); 4] = [(16, 17), (17, 18), (20, 21), (22, 23)];

/// `expected` has a letter for each address from 16 on: live, dropped, or a dot for neither.
fn assert_shows(map: &TensorMap, expected: &str) {
    let guard = &enter();
    let letter = |address| match map.get(address, guard) {
        Some(tensor) if tensor.is_live() => 'L',
        Some(_) => 'd',
        None => '.',
    };
    let letters: String = (16..).take(expected.len()).map(letter).collect();
    assert_eq!(letters, expected);
}

#[test]
fn tensors_created_at_once_are_both_kept() {
    // They meet in an empty root, in a leaf that must split, and outside the root.
    for (present, expected) in [
        (&[][..], "........L.L"),
        (&FULL, "LLLL....L.L"),
        (&SPLIT, "LL..L.L.L.L"),
    ] {
        explore(3, move || {
            let map = map_of(present);
            race(&map, create(24..25), create(26..27));
            assert_shows(&map, expected);
        });
    }
}

#[test]
fn a_release_survives_the_copying_of_its_leaf() {
    // A plain copy, and a split.
    for (present, expected) in [(&FULL[..1], "d...L"), (&FULL, "dLLLL")] {
        explore(3, move || {
            let map = map_of(present);
            map.tick();
            assert!(race(&map, release(16), create(20..21)).0);
            assert_shows(&map, expected);
            assert_eq!(map.dropped_at(&map.get(16, &enter()).unwrap()), Some(1));
        });
    }
}

#[test]
fn a_tensor_across_two_cells_is_released_once_and_in_full() {
    explore(3, || {
        let map = map_of(&SPLIT);
        create(18..22)(&map, &enter());
        let (first, second) = race(&map, release(18), release(18));
        assert_ne!(first, second);
        assert_shows(&map, "LLddddL");
    });
}

#[test]
fn a_dropped_tensor_is_cut_in_two_cells_at_once() {
    explore(3, || {
        let map = map_of(&SPLIT);
        create(16..24)(&map, &enter());
        release(16)(&map, &enter());
        race(&map, create(17..18), create(21..23));
        assert_shows(&map, "dLdddLLd");
        assert_eq!(map.get(19, &enter()).unwrap().range(), 18..21);
    });
}

#[test]
fn a_creation_survives_the_pruning_of_its_node() {
    explore(3, || {
        let map = map_of(&SPLIT);
        clear(20..24)(&map, &enter());
        race(&map, clear(16..20), create(21..22));
        assert_shows(&map, ".....L..");
    });
}

#[test]
fn a_tensor_takes_over_a_divided_cell_while_another_thread_writes_in_it() {
    explore(2, || {
        let map = map_of(&SPLIT);
        create(24..25)(&map, &enter());
        let inner = |map: &TensorMap, guard: &Guard| map.create(18..19, guard, |_| true);
        let outer = |map: &TensorMap, guard: &Guard| map.create(15..25, guard, |_| true);
        race(&map, inner, outer);
        assert!(map.get(18, &enter()).unwrap().is_live());
        clear(0..64)(&map, &enter());
        assert!(map.is_vacant());
    });
}

#[test]
fn a_release_is_never_dated_too_early() {
    explore(3, || {
        let map = map_of(&[(16, 20)]);
        map.tick();
        let (time, ()) = race(
            &map,
            |map, guard| map.dropped_at(&map.get(17, guard).unwrap()),
            |map, guard| {
                release(16)(map, guard);
                map.create(16..20, guard, |_| true);
                map.tick();
                release(16)(map, guard);
            },
        );
        assert!(matches!(time, None | Some(1 | 2)));
    });
}
