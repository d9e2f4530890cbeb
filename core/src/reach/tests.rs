use alloc::vec::Vec;
use core::ops::Range;

use super::*;
use crate::epoch::enter;
use crate::tracker::Tracker;

const MIB: u64 = 1 << 20;
const START: u64 = 0x6701_1000_0000;
const ALL: Range<u64> = START - MIB..START + 64 * MIB;

/// Eight adjacent tensors of 1 MiB, at the start of an allocation of 64.
fn tensors() -> Tracker {
    let tracker = Tracker::new();
    tracker.allocate(START..ALL.end, &enter());
    (0..8).for_each(|index| tracker.create_tensor(at(index)..at(index + 1), &enter()));
    tracker
}

fn at(tensor: u64) -> u64 {
    START + tensor * MIB
}

fn indices(starts: impl IntoIterator<Item = u64>) -> Vec<u64> {
    let mut all = Vec::from_iter(starts.into_iter().map(|start| (start - START) / MIB));
    all.sort_unstable();
    all.dedup();
    all
}

fn clues_in(words: &[u64], skipped: usize) -> Option<Clues> {
    let mut bytes = alloc::vec![0; skipped];
    bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    Clues::read(&bytes, 0, &ALL, &tensors(), &enter())
}

fn followed(clues: &Clues, base: u64) -> Vec<u64> {
    let mut found = Vec::new();
    clues.follow(&tensors(), &[base], &enter(), |it| {
        found.push(it.range.start)
    });
    indices(found)
}

#[test]
fn a_pointer_stands_for_what_ends_there_or_begins_a_row_later() {
    let neighbours = |address| {
        let mut found = Vec::new();
        for_each_neighbour(&tensors(), address, &enter(), |it| {
            found.extend(it.is_in_use().then_some(it.range.start))
        });
        indices(found)
    };
    assert_eq!(neighbours(at(3)), [2]);
    assert_eq!(neighbours(at(3) - 4), [3, 4]);
    assert_eq!(neighbours(at(3) - 4100), [3]);
    assert_eq!(neighbours(at(0) - 4100), [0]);
    assert_eq!(neighbours(at(8)), [7]);
}

#[test]
fn a_size_is_ruled_out_as_an_offset_and_an_offset_is_not() {
    let (tracker, mut offsets) = (tensors(), Offsets::default());
    let mut launch = |base, offset| {
        let integers =
            [(0, MIB as i64 / 4), (1, offset)].map(|(key, value)| Integer { key, value });
        let (mut found, pointers) = (Vec::new(), [(0, at(base))].into_iter());
        offsets.follow(&tracker, pointers, &integers, false, &enter(), |_, it| {
            found.push(it.range.start)
        });
        indices(found)
    };
    assert_eq!(launch(0, 0), [1, 2, 4]);
    assert_eq!(launch(7, -7 * MIB as i64), [0]);
    assert_eq!(launch(0, 5 * MIB as i64 + 64), [5]);
}

#[test]
fn a_table_of_offsets_leads_to_each_of_its_blocks() {
    let wide = [0, -3 * MIB as i64 / 16, 2 * MIB as i64 / 16 + 7].map(|it| it as u64);
    let found = followed(&clues_in(&wide, 0).unwrap(), at(4));
    assert!(found.contains(&1) && found.contains(&6), "{found:?}");
    let narrow = [(7 * MIB) << 32];
    assert_eq!(followed(&clues_in(&narrow, 0).unwrap(), at(0)), [7]);
}

#[test]
fn packed_and_tagged_addresses_are_found() {
    for (word, skipped) in [(at(2), 1), (at(2), 4), (at(2) | 0xab << 56 | 3, 0)] {
        assert!(
            clues_in(&[word], skipped)
                .unwrap()
                .has_disguised_addresses()
        );
    }
    let inside = clues_in(&[(at(2) + 4096) | 1 << 63], 0).unwrap();
    assert!(!inside.has_disguised_addresses() && followed(&inside, 0) == [2]);
}

#[test]
fn floats_and_large_indices_are_no_disguised_addresses() {
    let floats = (1..4096).map(|it| u64::from((it as f32).sqrt().to_bits()) * 0x1_0000_0001);
    assert_eq!(clues_in(&Vec::from_iter(floats), 0), None);
    let indices = Vec::from_iter(0x67_0100..0x67_0200);
    assert!(!clues_in(&indices, 0).unwrap().has_disguised_addresses());
}
