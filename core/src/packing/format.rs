//! The format of a packed page, and a decoder for the host. Numbers are little-endian, and bits are
//! counted from the lowest.
//!
//! A page is cut into blocks of 4 KiB. The packed page begins with a 32-bit entry for each: its size
//! (9 bits) and its offset (23), both in units of 16 bytes. A block of no units is all zeros, and
//! one of 256 is stored as it is.
//!
//! Any other holds two *halves*: the upper 16 bits of each 32-bit word, and then the lower. So a half
//! is a float of 16 bits, or one end of a wider number. Its 1,024 elements come in the order of
//! [`word_of`]. A *plane* is one bit of each of some elements. A half begins at a multiple of 32
//! bits, with:
//!
//! | bits | field |
//! |---|---|
//! | 16 | which bits of the elements are stored as planes; those not stored at all are zero |
//! | 8 | the base of the exponents |
//! | 4 | the width of the exponent, which lies just below the sign: 8, 5, or 0 if none is coded |
//! | 2 | which elements are *present*: 0 for all, 1 for those flagged, 2 as in the half before |
//! | 2 | 1 if the signs of all elements follow the flags, because some zeros are negative |
//!
//! These follow with no gaps, where they apply:
//!
//! 1. The plane of flags, and that of all signs.
//! 2. The stored planes of the present elements, lowest first.
//! 3. Two planes of their short codes. Codes 1 to 3 are exponents 5 to 7 above the base.
//! 4. Three planes of long codes, for those whose short code is 0. Codes 0 to 4 are that far above
//!    the base, and 6 and 7 are 8 and 9 above it. Sums wrap around.
//! 5. The exponents themselves, one after another, of those whose long code is 5.

use crate::paging::Sectors;

/// The unit of compression.
pub const BLOCK_BYTES: usize = 4096;
/// What sizes and offsets are counted in.
pub const UNIT_BYTES: usize = 16;
/// The width of a block's size in its entry.
pub const SIZE_BITS: u32 = 9;
/// The elements in each half of a block.
pub const ELEMENTS: usize = BLOCK_BYTES / 4;
/// Says that flags follow the header.
pub const OWN_FLAGS: u32 = 1;
/// Says that the flags of the half before still hold.
pub const SAME_FLAGS: u32 = 2;

const SIGN: u32 = 15;

/// Which of a block's words an element is part of. Each lane of a warp has 32 elements in a row,
/// which it loads from every 32nd unit.
pub fn word_of(element: usize) -> usize {
    let (lane, row) = (element / 32, element % 32 / 4);
    4 * (32 * row + lane) + element % 4
}

/// Turns 32 words into their 32 planes, or back.
pub fn transpose(words: &mut [u32; 32]) {
    for width in [16, 8, 4, 2, 1] {
        let mask = u32::MAX / ((1 << width) + 1);
        for group in words.chunks_exact_mut(2 * width) {
            let (lows, highs) = group.split_at_mut(width);
            for (low, high) in lows.iter_mut().zip(highs) {
                let difference = (*low >> width ^ *high) & mask;
                *low ^= difference << width;
                *high ^= difference;
            }
        }
    }
}

/// Restores the `data` sectors of `page`. `None` if `packed` is not in the format.
pub fn unpack(packed: &[u8], data: Sectors, page: &mut [u8]) -> Option<()> {
    let (entries, _) = packed.as_chunks();
    for run in data.runs(page.len() as u64) {
        let first = run.start as usize / BLOCK_BYTES;
        let blocks = page[run.start as usize..run.end as usize].chunks_exact_mut(BLOCK_BYTES);
        for (number, block) in (first..).zip(blocks) {
            let entry = u32::from_le_bytes(*entries.get(number)?) as usize;
            let (offset, size) = (entry >> SIZE_BITS, entry % (1 << SIZE_BITS));
            match packed.get(offset * UNIT_BYTES..(offset + size) * UNIT_BYTES)? {
                [] => block.fill(0),
                plain if plain.len() == BLOCK_BYTES => block.copy_from_slice(plain),
                coded => decode(coded, block)?,
            }
        }
    }
    Some(())
}

struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl Reader<'_> {
    /// The next 32 bits, with zeros past the end.
    fn peek(&self) -> u32 {
        let rest = self.bytes.get(self.position / 8..).unwrap_or_default();
        let word = rest
            .first_chunk()
            .copied()
            .unwrap_or_else(|| core::array::from_fn(|index| rest.get(index).copied().unwrap_or(0)));
        (u64::from_le_bytes(word) >> (self.position % 8)) as u32
    }

    fn take(&mut self, bits: u32) -> u32 {
        let value = self.peek() & (u32::MAX >> (32 - bits));
        self.position += bits as usize;
        value
    }

    /// Takes a plane of `count` elements for each bit of `planes`, and gives the elements.
    fn take_planes(&mut self, planes: u32, count: usize) -> [u32; ELEMENTS] {
        let mut elements = [0; ELEMENTS];
        let (groups, _) = elements.as_chunks_mut::<32>();
        let groups = &mut groups[..count.div_ceil(32)];
        for bit in (0..32).filter(|bit| planes >> bit & 1 == 1) {
            for (index, group) in groups.iter_mut().enumerate() {
                group[bit] = self.take((count - 32 * index).min(32) as u32);
            }
        }
        groups.iter_mut().for_each(transpose);
        elements
    }

    /// Adds their exponents to the present elements.
    fn take_exponents(&mut self, width: u32, base: u32, elements: &mut [u32]) {
        let short_codes = &self.take_planes(0b11, elements.len())[..elements.len()];
        let far = short_codes.iter().filter(|code| **code == 0).count();
        let mut long_codes = self.take_planes(0b111, far).into_iter();
        for (element, &short_code) in elements.iter_mut().zip(short_codes) {
            let exponent = match (short_code == 0).then(|| long_codes.next()).flatten() {
                None => base + 4 + short_code,
                Some(code @ ..5) => base + code,
                Some(5) => self.take(width),
                Some(code) => base + code + 2,
            };
            *element |= (exponent % (1 << width)) << (SIGN - width);
        }
    }

    /// `flags` are those of the half before, and become this one's.
    fn take_half(&mut self, flags: &mut [u32; ELEMENTS]) -> Option<[u32; ELEMENTS]> {
        self.position = self.position.next_multiple_of(32);
        let [stored, base, width, presence, signs] = [16, 8, 4, 2, 2].map(|bits| self.take(bits));
        match presence {
            0 => flags.fill(1),
            OWN_FLAGS => *flags = self.take_planes(1, ELEMENTS),
            SAME_FLAGS => {}
            _ => return None,
        }
        let mut half = match signs {
            0 => [0; ELEMENTS],
            1 => self.take_planes(1 << SIGN, ELEMENTS),
            _ => return None,
        };
        let count = flags.iter().sum::<u32>() as usize;
        let present = &mut self.take_planes(stored, count)[..count];
        match width {
            0 => {}
            5 | 8 => self.take_exponents(width, base, present),
            _ => return None,
        }
        let places = half.iter_mut().zip(flags).filter(|(_, flag)| **flag == 1);
        for ((element, _), bits) in places.zip(present) {
            *element |= *bits;
        }
        Some(half)
    }
}

fn decode(bytes: &[u8], block: &mut [u8]) -> Option<()> {
    let (mut reader, mut flags) = (Reader { bytes, position: 0 }, [1; ELEMENTS]);
    let (upper, lower) = (reader.take_half(&mut flags)?, reader.take_half(&mut flags)?);
    let (words, _) = block.as_chunks_mut();
    for element in 0..ELEMENTS {
        words[word_of(element)] = (upper[element] << 16 | lower[element]).to_le_bytes();
    }
    (reader.position.div_ceil(8 * UNIT_BYTES) == bytes.len() / UNIT_BYTES).then_some(())
}
