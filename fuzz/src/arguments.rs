//! The argument scanner against a look at every offset.

use arbitrary::{Arbitrary, Unstructured};
use ulms_core::arguments::find_addresses;

#[derive(Arbitrary)]
struct Case {
    position: u64,
    start: u64,
    length: u64,
    /// Shortens the range, so that every scale of length is common.
    length_shift: u8,
    pieces: Vec<Piece>,
}

#[derive(Arbitrary)]
enum Piece {
    Byte(u8),
    Zeros(u8),
    Word(u64),
    NearStart(i8),
    NearEnd(i8),
}

/// Builds argument bytes with values at and around the edges of a range, and scans them.
pub fn check(input: &[u8]) {
    let Ok(case) = Case::arbitrary_take_rest(Unstructured::new(input)) else {
        return;
    };
    // It may wrap, which makes an empty range.
    let end = case
        .start
        .wrapping_add(case.length >> (case.length_shift % 64));
    let addresses = case.start..end;
    let near = |edge: u64, distance: i8| edge.wrapping_add_signed(distance.into()).to_le_bytes();
    let mut bytes = Vec::new();
    for piece in case.pieces {
        match piece {
            Piece::Byte(byte) => bytes.push(byte),
            Piece::Zeros(count) => bytes.resize(bytes.len() + usize::from(count), 0),
            Piece::Word(word) => bytes.extend(word.to_le_bytes()),
            Piece::NearStart(distance) => bytes.extend(near(case.start, distance)),
            Piece::NearEnd(distance) => bytes.extend(near(end, distance)),
        }
    }
    let expected: Vec<_> = (0..bytes.len())
        .filter(|&offset| case.position.wrapping_add(offset as u64).is_multiple_of(8))
        .filter_map(|offset| Some((offset, u64::from_le_bytes(*bytes[offset..].first_chunk()?))))
        .filter(|(_, word)| addresses.contains(word))
        .collect();
    let mut found = Vec::new();
    find_addresses(&bytes, case.position, &addresses, |offset, word| {
        found.push((offset, word))
    });
    assert_eq!(found, expected);
}
