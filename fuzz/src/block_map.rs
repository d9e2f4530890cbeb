//! The block map against a sorted list.

use arbitrary::{Arbitrary, Unstructured};
use std::{cmp::Reverse, collections::BTreeMap, ops::Range};
use ulms_core::{
    block_map::{Block, BlockMap, Order, Released},
    epoch::{Guard, Handle},
};

/// A small number at any scale, so that blocks collide often and at every level of the tree.
#[derive(Arbitrary, Clone, Copy, Debug)]
struct Number {
    digits: u8,
    scale: u8,
    nudge: u8,
}

impl Number {
    fn get(self) -> u64 {
        const SHIFTS: [u32; 8] = [0, 3, 6, 11, 18, 36, 57, 60];
        let scaled = u64::from(self.digits % 16) << SHIFTS[usize::from(self.scale % 8)];
        scaled.wrapping_add_signed([0, 0, 1, -1][usize::from(self.nudge % 4)])
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Bounds {
    /// Start and length. A length that wraps makes a backward range.
    Fresh(Number, Number),
    /// Those of a block in the map.
    Present(u8),
    /// From the end of a block in the map.
    After(u8, Number),
}

#[derive(Arbitrary, Debug)]
enum Call {
    Insert,
    Acquire,
    Release,
    Remove,
    RemoveBlock,
    RemoveOverlapping,
    Look,
}

/// Start, end, value and reference count.
type Entry = (u64, u64, usize, usize);

/// Value and reference count, in the order of an ascending scan.
#[derive(Default)]
struct Model(BTreeMap<(u64, Reverse<u64>), (usize, usize)>);

impl Model {
    fn entries(&self) -> impl DoubleEndedIterator<Item = Entry> {
        (self.0.iter()).map(|(&(start, end), &(value, count))| (start, end.0, value, count))
    }

    fn overlapping(&self, range: &Range<u64>) -> Vec<Entry> {
        let overlaps = |&(start, end, ..): &Entry| {
            range.contains(&start) || start.max(range.start) < end.min(range.end)
        };
        self.entries().filter(overlaps).collect()
    }

    fn at_start(&self, start: u64) -> Option<Entry> {
        self.entries().rfind(|entry| entry.0 == start)
    }

    fn range(&self, bounds: Bounds) -> Range<u64> {
        let nth = |index| self.entries().nth(usize::from(index) % self.0.len().max(1));
        let from = |start: u64, length: Number| start..start.wrapping_add(length.get());
        match bounds {
            Bounds::Fresh(start, length) => from(start.get(), length),
            Bounds::Present(index) => nth(index).map_or(0..0, |entry| entry.0..entry.1),
            Bounds::After(index, length) => from(nth(index).map_or(0, |entry| entry.1), length),
        }
    }
}

fn entry(block: &Block<usize>) -> Entry {
    let (value, count) = (*block.value(), block.references());
    (block.start(), block.end(), value, count)
}

/// Replays `input` as calls on both, and compares every answer.
pub fn check(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let (map, mut model, handle) = (BlockMap::new(), Model::default(), Handle::register());
    for step in 0..1000 {
        if input.is_empty() {
            break;
        }
        let Ok((call, bounds)) = input.arbitrary() else {
            break;
        };
        let (range, guard) = (model.range(bounds), &handle.enter());
        apply(&call, &range, step, &map, &mut model, guard);
        compare(&range, &map, &model, guard);
    }
    compare(&(0..u64::MAX), &map, &model, &handle.enter());
}

fn apply(
    call: &Call,
    range: &Range<u64>,
    value: usize,
    map: &BlockMap<usize>,
    model: &mut Model,
    guard: &Guard,
) {
    let key = (range.start, Reverse(range.end.max(range.start)));
    let exists = model.0.contains_key(&key);
    match call {
        Call::Insert => {
            assert_eq!(map.insert(range.clone(), value, guard).is_new(), !exists);
            model.0.entry(key).or_insert((value, 1));
        }
        Call::Acquire => {
            assert_eq!(map.acquire(range.clone(), value, guard).is_new(), !exists);
            model.0.entry(key).or_insert((value, 0)).1 += 1;
        }
        Call::Release => match (map.release(range.clone(), guard), model.0.get_mut(&key)) {
            (Released::Unmatched, None) => {}
            (Released::Last(_), Some((_, 1))) => drop(model.0.remove(&key)),
            (Released::Kept(_), Some((_, count @ 2..))) => *count -= 1,
            mismatch => panic!("{mismatch:?}"),
        },
        Call::Remove => {
            let expected = model.at_start(range.start);
            let removed = map.remove(range.start, guard).map(entry);
            assert_eq!(removed, expected.map(|(a, b, value, _)| (a, b, value, 0)));
            expected.and_then(|entry| model.0.remove(&(entry.0, Reverse(entry.1))));
        }
        Call::RemoveBlock => {
            let block = map.get_exact(range.clone(), guard);
            assert_eq!(block.is_some(), model.0.remove(&key).is_some());
            assert!(block.is_none_or(|block| map.remove_block(block, guard)));
            assert!(block.is_none_or(|block| !map.remove_block(block, guard)));
        }
        Call::RemoveOverlapping => {
            let mut expected = model.overlapping(range).into_iter();
            map.remove_overlapping(range.clone(), guard, |block| {
                assert_eq!(Some(*block.value()), expected.next().map(|entry| entry.2));
                model.0.remove(&(block.start(), Reverse(block.end())));
            });
            assert_eq!(expected.next(), None);
        }
        Call::Look => {}
    }
}

fn compare(range: &Range<u64>, map: &BlockMap<usize>, model: &Model, guard: &Guard) {
    for edge in [range.start, range.end, range.start.midpoint(range.end)] {
        for address in [edge.wrapping_sub(1), edge] {
            let innermost = (model.entries()).rfind(|entry| (entry.0..entry.1).contains(&address));
            assert_eq!(map.find(address, guard).map(entry), innermost);
            assert_eq!(map.get(address, guard).map(entry), model.at_start(address));
            let preceding = model.entries().rfind(|entry| entry.0 <= address);
            assert_eq!(map.preceding(address, guard).map(entry), preceding);
        }
    }
    assert!(!map.is_vacant() || model.0.is_empty());
    let mut expected = model.overlapping(range);
    for lowest_start in [0, range.start / 2, range.start] {
        expected.retain(|entry| entry.0 >= lowest_start);
        for order in [Order::Ascending, Order::Descending] {
            let mut seen = Vec::new();
            map.scan_from(lowest_start, range.clone(), order, guard, |block| {
                seen.push(entry(block));
                None::<()>
            });
            assert_eq!(seen, expected);
            expected.reverse();
        }
    }
}
