//! The format of a packed page, and a decoder for the host. Numbers are little-endian, and bits are
//! counted from the lowest.
//!
//! A page is cut into blocks of 8 KiB. The packed page begins with a 32-bit entry for each: its size
//! (10 bits) and its offset (22), both in units of 16 bytes. A block of no units is all zeros, and
//! one of 512 is stored as it is. Any other begins with:
//!
//! | bits | field |
//! |---|---|
//! | 2 | the kind of element: 32-bit float, bfloat16, 16-bit float, or a byte with no exponent |
//! | 1 | whether zeros are flagged |
//! | 1 | whether signs are stored |
//! | 4 | the number of heads in the code of ranks |
//! | 8, 16 | the lowest stored bit of the mantissa, and how many are stored; the others are zero |
//! | 16 × 8 | the 14 commonest exponents in order of rank, and padding |
//! | 32 × 12 | the length in bits of each stream |
//!
//! The 32 streams follow with no gaps. Stream *n* holds the elements of units *n*, *n* + 32 and so
//! on. An element is its flag (0 for a zero, and then nothing more), its exponent's rank, its
//! mantissa and its sign. A rank is one of the heads in truncated binary; the last head goes on in
//! unary. Rank 14 is followed by the exponent itself.

use crate::paging::Sectors;

/// The unit of compression.
pub const BLOCK_BYTES: usize = 8192;
/// What sizes and offsets are counted in.
pub const UNIT_BYTES: usize = 16;
/// The streams of a block, one for each lane of a warp.
pub const STREAMS: usize = 32;
/// The width of a stream's length.
pub const LENGTH_BITS: u32 = 12;
/// The width of a block's size in its entry.
pub const SIZE_BITS: u32 = 10;
/// The rank of exponents that are not listed.
pub const ESCAPE: u32 = 14;

/// Each kind's width and exponent, in bits.
const KINDS: [(u32, u32); 4] = [(32, 8), (16, 8), (16, 5), (8, 0)];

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
        let value = self.peek() & ((1 << bits) - 1);
        self.position += bits as usize;
        value
    }

    fn take_rank(&mut self, heads: u32) -> u32 {
        let bits = heads.ilog2();
        let short_codes = (2 << bits) - heads;
        let mut rank = self.take(bits);
        if rank >= short_codes {
            rank += self.take(1) * ((1 << bits) - short_codes);
        }
        if rank == heads - 1 {
            let zeros = self.peek().trailing_zeros();
            self.position += zeros as usize + 1;
            rank += zeros;
        }
        rank
    }
}

fn decode(bytes: &[u8], block: &mut [u8]) -> Option<()> {
    let mut reader = Reader { bytes, position: 0 };
    let [kind, flags_zeros, sign_bits, heads, low_bit, run_bits] =
        [2, 1, 1, 4, 8, 16].map(|bits| reader.take(bits));
    let exponents = [8; 16].map(|bits| reader.take(bits));
    let lengths = [LENGTH_BITS; STREAMS].map(|bits| reader.take(bits));
    let (width, exponent_bits) = KINDS[kind as usize];
    let mantissa_bits = width - 1 - exponent_bits;
    if heads < 2 || low_bit + run_bits > mantissa_bits {
        return None;
    }
    let take_element = |reader: &mut Reader<'_>| {
        if flags_zeros == 1 && reader.take(1) == 0 {
            return Some(0);
        }
        let exponent = match (exponent_bits > 0).then(|| reader.take_rank(heads)) {
            Some(rank @ ..ESCAPE) => exponents[rank as usize],
            None | Some(ESCAPE) => reader.take(exponent_bits),
            Some(_) => return None,
        };
        let mantissa = reader.take(run_bits) << low_bit;
        Some(mantissa | exponent << mantissa_bits | reader.take(sign_bits) << (width - 1))
    };
    let (units, _) = block.as_chunks_mut::<UNIT_BYTES>();
    for (stream, length) in lengths.into_iter().enumerate() {
        let end = reader.position + length as usize;
        for unit in units[stream..].iter_mut().step_by(STREAMS) {
            let mut elements = 0;
            for bit in (0..u128::BITS).step_by(width as usize) {
                elements |= u128::from(take_element(&mut reader)?) << bit;
            }
            *unit = elements.to_le_bytes();
        }
        if reader.position != end {
            return None;
        }
    }
    (reader.position <= 8 * bytes.len()).then_some(())
}
