//! Finding addresses in bytes whose types are unknown: kernel arguments and pointer tables.

use core::ops::Range;

/// So many are ruled out together.
const GROUP_BYTES: usize = 64;

/// Calls `found(offset, address)` for each 8-byte word of `bytes` whose value lies in `addresses`.
///
/// `position` is where `bytes` begins in device memory or among a kernel's parameters. Only words
/// that are aligned there count, since the GPU cannot load any other as a pointer.
#[inline(always)]
pub fn find_addresses(
    bytes: &[u8],
    position: u64,
    addresses: &Range<u64>,
    mut found: impl FnMut(usize, u64),
) {
    let skipped = (position.wrapping_neg() % 8) as usize;
    let Some(aligned) = bytes.get(skipped..) else {
        return;
    };
    let (lowest, span) = (
        addresses.start,
        addresses.end.saturating_sub(addresses.start),
    );
    let upper = |address: u64| (address >> 32) as u32;
    let upper_span = upper(lowest + span) - upper(lowest);
    // Testing both halves of each word, with no branch, takes a few vector instructions on any processor.
    let may_hold_one = |group: &[u8; GROUP_BYTES]| {
        group.as_chunks::<4>().0.iter().fold(false, |any, half| {
            any | (u32::from_le_bytes(*half).wrapping_sub(upper(lowest)) <= upper_span)
        })
    };
    let (mut offset, mut rest) = (skipped, aligned);
    loop {
        while let Some((group, after)) = rest.split_first_chunk()
            && !may_hold_one(group)
        {
            (offset, rest) = (offset + GROUP_BYTES, after);
        }
        for _ in 0..GROUP_BYTES / 8 {
            let Some((word, after)) = rest.split_first_chunk() else {
                return;
            };
            let address = u64::from_le_bytes(*word);
            if address.wrapping_sub(lowest) < span {
                found(offset, address);
            }
            (offset, rest) = (offset + 8, after);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use alloc::vec::Vec;

    const ARENA: Range<u64> = 0x7e00_0000_0000..0x7f00_0000_0000;

    fn found_in(bytes: &[u8], position: u64) -> Vec<(usize, u64)> {
        let mut all = Vec::new();
        find_addresses(bytes, position, &ARENA, |offset, address| {
            all.push((offset, address))
        });
        all
    }

    #[test]
    fn only_words_inside_the_range_count() {
        let words = [
            ARENA.start - 1,
            ARENA.start,
            0,
            ARENA.end - 1,
            ARENA.end,
            u64::MAX,
        ];
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        assert_eq!(found_in(&bytes, 0), [(8, ARENA.start), (24, ARENA.end - 1)]);
    }

    #[test]
    fn a_word_is_found_wherever_it_is_aligned_on_the_device() {
        for offset in 0..300 {
            let mut bytes = alloc::vec![0; offset];
            bytes.extend(ARENA.start.to_le_bytes());
            assert_eq!(
                found_in(&bytes, 1024 - offset as u64),
                [(offset, ARENA.start)]
            );
            assert_eq!(found_in(&bytes[..offset + 7], 1024 - offset as u64), []);
            bytes.extend([0; GROUP_BYTES]);
            assert_eq!(
                found_in(&bytes, 1024 - offset as u64),
                [(offset, ARENA.start)]
            );
        }
    }
}
