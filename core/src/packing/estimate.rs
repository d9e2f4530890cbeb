//! How large a block would be in the [format](super::format), worked out on the host with no encoding.

use super::format::{BLOCK_BYTES, ELEMENTS, UNIT_BYTES};

const SIGN: u16 = 1 << 15;
const HEADER_BITS: usize = 32;

/// Within a few hundredths of what the kernel leaves, which chooses its codes from fewer elements.
pub fn packed_bytes(block: &[u8; BLOCK_BYTES]) -> usize {
    let (words, _) = block.as_chunks::<4>();
    let half =
        |at| core::array::from_fn(|it| u16::from_le_bytes([words[it][at], words[it][at + 1]]));
    let (upper, lower): ([u16; ELEMENTS], _) = (half(2), half(0));
    if upper.iter().chain(&lower).all(|&it| it == 0) {
        return 0;
    }
    let (upper_bits, flags) = half_bits(&upper, None);
    let bits = upper_bits + half_bits(&lower, flags.as_ref()).0;
    (bits.div_ceil(8).next_multiple_of(UNIT_BYTES)).min(BLOCK_BYTES)
}

type Flags = [bool; ELEMENTS];

/// Also gives the half's flags, if it has any.
fn half_bits(half: &[u16; ELEMENTS], earlier: Option<&Flags>) -> (usize, Option<Flags>) {
    let mut stored = half.iter().fold(0, |used, it| used | it);
    let hides_nothing = |flags: &Flags| half.iter().zip(flags).all(|(&it, &flag)| flag || it == 0);
    let (mut bits, mut flags) = (HEADER_BITS, earlier.copied().filter(hides_nothing));
    if flags.is_none() {
        let own = half.map(|it| it & !SIGN != 0);
        let zeros = own.iter().filter(|flag| !**flag).count();
        if zeros * (stored & !SIGN).count_ones() as usize > ELEMENTS {
            (bits, flags) = (bits + ELEMENTS, Some(own));
            if !hides_nothing(&own) {
                (bits, stored) = (bits + ELEMENTS, stored & !SIGN);
            }
        }
    }
    let mut exponents = [0; 256];
    let present = (0..ELEMENTS).filter(|&it| flags.as_ref().is_none_or(|flags| flags[it]));
    present.for_each(|it| exponents[usize::from((half[it] >> 7) as u8)] += 1);
    let narrow: [usize; 32] = core::array::from_fn(|it| exponents[8 * it..][..8].iter().sum());
    let planes = |mask: u16| mask.count_ones() as usize * narrow.iter().sum::<usize>();
    let choices = [
        planes(stored),
        planes(stored & 0x807f) + coded_bits(&exponents),
        planes(stored & 0x83ff) + coded_bits(&narrow),
    ];
    (bits + choices.into_iter().min().unwrap_or(0), flags)
}

/// The codes of exponents that occur so many times each, when the commonest has a short one.
fn coded_bits(counts: &[usize]) -> usize {
    let (values, total) = (counts.len(), counts.iter().sum::<usize>());
    let commonest = (0..values).max_by_key(|&it| counts[it]).unwrap_or(0);
    let with_base = |base: usize| {
        let count = |step: usize| counts[(base + step) % values];
        let (short, any): (usize, usize) = ((5..8).map(count).sum(), (0..10).map(count).sum());
        2 * total + 3 * (total - short) + values.ilog2() as usize * (total - any)
    };
    let bases = (5..8).map(|step| commonest + values - step);
    bases.map(with_base).min().unwrap_or(0)
}
