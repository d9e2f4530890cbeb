//! Finds the steps of a trace that has no `step` records.
//!
//! Some kernels meet some long-lived address exactly once a step, as an optimiser meets its state
//! or a decoder its weights. So the number of steps is the smallest count that many such pairs
//! share, and the pair with that count that comes last marks each step's end.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use ulms_core::trace::Record;

const FEWEST_STEPS: u64 = 3;
/// A count must have this share of the evidence. Stale pointers make rarer ones.
const LEAST_SHARE: f64 = 0.1;
/// A loop that ends the trace needs only this share of its launches, since the rest is set-up.
const LEAST_SHARE_AT_THE_END: f64 = 0.1;
/// Pointers that advance through a block would otherwise add pairs without end.
const MOST_PAIRS_IN_A_BLOCK: usize = 1 << 14;
/// Every launch meets this one, so that a job which keeps no block for long has pairs too.
const ANY_ADDRESS: u64 = 0;

/// The launches of one kernel on one address, numbered among all launches.
#[derive(Clone, Copy, Default)]
struct Meetings {
    kernel: u64,
    address: u64,
    count: u64,
    first: u64,
    last: u64,
    last_gap: u64,
    /// The sum of the gaps that were about as long as the one before.
    on_the_beat: u64,
}

impl Meetings {
    fn add(&mut self, launch: u64) {
        if self.count == 0 {
            self.first = launch;
        } else if launch == self.last {
            return;
        } else {
            let gap = launch - self.last;
            if 4 * gap.abs_diff(self.last_gap) <= gap {
                self.on_the_beat += gap + if self.count == 2 { self.last_gap } else { 0 };
            }
            self.last_gap = gap;
        }
        (self.count, self.last) = (self.count + 1, launch);
    }

    fn span(&self) -> u64 {
        self.last - self.first
    }

    /// With the step that ends at the first meeting.
    fn covered(&self) -> u64 {
        self.span() * self.count / (self.count - 1)
    }

    /// A kernel that only some batch sizes use comes unevenly, and counts for little. A loop that is
    /// interrupted now and then, by a new prompt or an evaluation, counts almost in full.
    fn evidence(&self) -> f64 {
        self.span() as f64 * (self.on_the_beat as f64 / self.span() as f64).powi(4)
    }
}

/// By kernel and address.
type Pairs = FxHashMap<(u64, u64), Meetings>;

#[derive(Default)]
pub struct Search {
    launches: u64,
    /// The end and the pairs of each live block, by its start. A tensor replaces its allocation.
    blocks: BTreeMap<u64, (u64, Pairs)>,
    kernels: Pairs,
    has_tensors: bool,
    /// For each count: the evidence of its pairs, and the one that would mark the steps.
    counts: BTreeMap<u64, (f64, Meetings)>,
}

impl Search {
    pub fn note(&mut self, record: Record<'_>) {
        match record {
            Record::Alloc { address, bytes } | Record::Tensor { address, bytes } => {
                self.has_tensors |= matches!(record, Record::Tensor { .. });
                while let Some((&start, (end, _))) =
                    self.blocks.range(..address + bytes).next_back()
                    && *end > address
                {
                    self.retire(start);
                }
                self.blocks
                    .insert(address, (address + bytes, Pairs::default()));
            }
            Record::Free { address } | Record::Drop { address } => self.retire(address),
            Record::Launch { id, addresses, .. } => {
                self.launches += 1;
                meet(&mut self.kernels, id, ANY_ADDRESS, self.launches);
                let together = (addresses.first().filter(|_| !self.has_tensors))
                    .map(|&first| (first, as_one(addresses)));
                for (address, key) in addresses.iter().map(|&it| (it, it)).chain(together) {
                    if let Some((_, (end, pairs))) = self.blocks.range_mut(..=address).next_back()
                        && address < *end
                    {
                        meet(pairs, id, key, self.launches);
                    }
                }
            }
            _ => {}
        }
    }

    fn retire(&mut self, start: u64) {
        if let Some((_, pairs)) = self.blocks.remove(&start) {
            self.weigh(pairs);
        }
    }

    fn weigh(&mut self, pairs: Pairs) {
        for pair in pairs.into_values().filter(|it| it.count >= FEWEST_STEPS) {
            let (evidence, marker) = self.counts.entry(pair.count).or_insert((0.0, pair));
            *evidence += pair.evidence();
            // Of those that keep the beat about equally, the last. The address makes it repeatable.
            let is_better = match pair.evidence() / marker.evidence() {
                ..0.9 => false,
                1.1.. => true,
                _ => (pair.last, pair.address) > (marker.last, marker.address),
            };
            if is_better {
                *marker = pair;
            }
        }
    }

    pub fn finish(mut self) -> Option<Marker> {
        let blocks = std::mem::take(&mut self.blocks).into_values();
        let kernels = std::mem::take(&mut self.kernels);
        for pairs in blocks.map(|(_, pairs)| pairs).chain([kernels]) {
            self.weigh(pairs);
        }
        let total: f64 = self.counts.values().map(|(evidence, _)| evidence).sum();
        let likely = (self.counts.values()).filter(|(evidence, _)| *evidence > LEAST_SHARE * total);
        let mut markers = likely.map(|&(_, pair)| pair);
        let longest = markers.clone().map(|it| it.covered()).max()?;
        // A loop inside each step, as over accumulated batches, may have a smaller count.
        let pair = markers.find(|it| 2 * it.covered() > longest)?;
        let share = pair.covered() as f64 / self.launches as f64;
        let is_at_the_end = 3 * (self.launches - pair.last) <= pair.covered();
        let is_the_job = share > 0.5 || (is_at_the_end && share >= LEAST_SHARE_AT_THE_END);
        is_the_job.then_some(Marker { pair, launches: 0 })
    }
}

/// A program with no framework often has few kernels, each of which meets an array several times a
/// step. But its arrays stay where they are, so a launch's addresses together can serve as one.
fn as_one(addresses: &[u64]) -> u64 {
    FxBuildHasher.hash_one(addresses)
}

fn meet(pairs: &mut Pairs, kernel: u64, address: u64, launch: u64) {
    if pairs.len() < MOST_PAIRS_IN_A_BLOCK || pairs.contains_key(&(kernel, address)) {
        let fresh = Meetings {
            kernel,
            address,
            ..Meetings::default()
        };
        pairs.entry((kernel, address)).or_insert(fresh).add(launch);
    }
}

/// Recognises the last launch of each step, when shown the same records again.
#[derive(Clone)]
pub struct Marker {
    pair: Meetings,
    launches: u64,
}

impl Marker {
    pub fn ends_step(&mut self, record: Record<'_>) -> bool {
        let Record::Launch { id, addresses, .. } = record else {
            return false;
        };
        self.launches += 1;
        id == self.pair.kernel
            && (self.pair.first..=self.pair.last).contains(&self.launches)
            && (addresses.iter().chain(&[ANY_ADDRESS, as_one(addresses)]))
                .any(|&it| it == self.pair.address)
    }
}
