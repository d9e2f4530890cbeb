//! Which blocks a recording takes samples of.
//!
//! What gets paged is a block that *returns* to use after much other memory has been used: a weight,
//! an optimiser's state, an activation saved for the backward pass. So those are sampled, and again
//! at ever longer intervals, which shows whether they change.

use core::hash::BuildHasher;
use core::ops::Range;

use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

use crate::arena::GRANULE;
use crate::trace::SAMPLE_BYTES;

/// Smaller blocks are many, and hold few of a job's bytes.
const LEAST_BLOCK_BYTES: u64 = 128 << 10;
/// Enough for the weights of a large model, and for a step or two of its activations.
const MOST_BLOCKS: usize = 2048;
/// A use is a return once one part in this many of the allocated bytes has been used since the last.
const RETURN_DIVISOR: u64 = 4;

struct Uses {
    /// On the clock.
    last: u64,
    returns: u64,
    /// Where its first sample was taken.
    place: Option<u64>,
}

/// Hears of each use of a block, and says when to sample it.
#[derive(Default)]
pub struct Sampling {
    /// The sum of the sizes of all blocks used so far.
    clock: u64,
    /// By start.
    blocks: HashMap<u64, Uses, FxBuildHasher>,
    sampled_blocks: usize,
}

impl Sampling {
    /// The block that starts here is born, or has gone.
    pub fn forget(&mut self, start: u64) {
        self.blocks.remove(&start);
    }

    /// A launch has been given `address`, in `block`. Says where to take a sample after it, if one is
    /// due. That place is always the same for a block, and is in the page of the address, which the
    /// launch keeps still whatever becomes of the block.
    pub fn note_use(
        &mut self,
        address: u64,
        block: &Range<u64>,
        allocated_bytes: u64,
    ) -> Option<u64> {
        let (bytes, now) = (block.end - block.start, self.clock);
        if bytes < LEAST_BLOCK_BYTES {
            return None;
        }
        self.clock += bytes;
        let fresh = Uses {
            last: now,
            returns: 0,
            place: None,
        };
        let uses = self.blocks.entry(block.start).or_insert(fresh);
        let idle = now - core::mem::replace(&mut uses.last, now);
        let is_new = uses.place.is_none();
        if idle <= allocated_bytes / RETURN_DIVISOR
            || (is_new && self.sampled_blocks == MOST_BLOCKS)
        {
            return None;
        }
        let end = block.end.min((address + 1).next_multiple_of(GRANULE));
        let places = (end / SAMPLE_BYTES).checked_sub(address.div_ceil(SAMPLE_BYTES))?;
        // The start of a tensor is often unlike the rest, as with padding.
        let index = (FxBuildHasher.hash_one(address) >> 16).checked_rem(places)?;
        let place = (address.div_ceil(SAMPLE_BYTES) + index) * SAMPLE_BYTES;
        self.sampled_blocks += usize::from(is_new);
        (*uses.place.get_or_insert(place) == place).then_some(())?;
        uses.returns += 1;
        uses.returns.is_power_of_two().then_some(place)
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    const MIB: u64 = 1 << 20;

    fn block(index: u64) -> Range<u64> {
        index * MIB + 512..(index + 1) * MIB
    }

    fn use_block(sampling: &mut Sampling, index: u64, blocks: u64) -> Option<u64> {
        sampling.note_use(block(index).start, &block(index), blocks * MIB)
    }

    #[test]
    fn a_sample_lies_in_the_block_and_in_the_page_of_the_address() {
        let (block, mut taken) = (GRANULE - 9000..3 * GRANULE + 9000, 0);
        for address in block.clone().step_by(997) {
            let mut sampling = Sampling::default();
            sampling.note_use(address, &block, 0);
            if let Some(place) = sampling.note_use(address, &block, 0) {
                let last = place + SAMPLE_BYTES - 1;
                assert!(
                    place >= address && last < block.end && last / GRANULE == address / GRANULE
                );
                taken += 1;
            }
        }
        assert!(taken > 4000, "{taken}");
    }

    #[test]
    fn weights_are_sampled_ever_more_rarely_in_one_place_and_temporaries_never() {
        let (mut sampling, mut samples) = (Sampling::default(), Vec::new());
        for step in 0..20 {
            for layer in 0..16 {
                let sample = use_block(&mut sampling, layer, 17);
                samples.extend(sample.filter(|_| layer == 3).map(|it| (step, it)));
                sampling.forget(block(99).start);
                (0..2).for_each(|_| assert_eq!(use_block(&mut sampling, 99, 17), None));
            }
        }
        let address = samples[0].1;
        assert_eq!(samples, [1, 2, 4, 8, 16].map(|step| (step, address)));
        assert!(block(3).start <= address && address + SAMPLE_BYTES <= block(3).end);
    }

    #[test]
    fn a_long_job_takes_no_more_than_a_short_one() {
        let mut sampling = Sampling::default();
        let mut step = || {
            (0..100).for_each(|it| sampling.forget(block(it).start));
            let uses = (0..100).chain(0..100);
            (uses.filter_map(|it| use_block(&mut sampling, it, 100))).count()
        };
        assert_eq!((0..1000).map(|_| step()).sum::<usize>(), MOST_BLOCKS);
    }
}
