//! Finds the steps of a trace that has no `step` records.
//!
//! Some kernels meet some long-lived block exactly once a step, as an optimiser meets its state.
//! So the number of steps is the smallest count that many such pairs share, and the pair with that
//! count that comes last marks each step's end.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;

use ulms_core::trace::Record;

const FEWEST_STEPS: u64 = 3;
/// A count must have this share of the evidence. Stale pointers make rarer ones.
const LEAST_SHARE: f64 = 0.1;

/// The launches of one kernel on one block, numbered among all launches.
#[derive(Clone, Copy)]
struct Meetings {
    kernel: u64,
    address: u64,
    count: u64,
    first: u64,
    last: u64,
    longest_gap: u64,
}

#[derive(Default)]
pub struct Survey {
    launches: u64,
    has_own_steps: bool,
    /// By the address of each live block, then by kernel.
    live: HashMap<u64, HashMap<u64, Meetings>>,
    /// For each count: the launches that its pairs span, weighted by evenness, and the pair that ends last.
    counts: BTreeMap<u64, (f64, Meetings)>,
}

impl Survey {
    /// Breaks off once the trace proves to have steps of its own.
    pub fn note(&mut self, record: Record<'_>) -> ControlFlow<()> {
        match record {
            Record::Alloc { address, .. } | Record::Tensor { address, .. } => {
                self.retire(address);
                self.live.insert(address, HashMap::new());
            }
            Record::Free { address } | Record::Drop { address } => self.retire(address),
            Record::Launch {
                id: kernel,
                addresses,
                ..
            } => {
                self.launches += 1;
                for &address in addresses {
                    if let Some(kernels) = self.live.get_mut(&address) {
                        let fresh = Meetings {
                            kernel,
                            address,
                            count: 0,
                            first: self.launches,
                            last: 0,
                            longest_gap: 0,
                        };
                        let pair = kernels.entry(kernel).or_insert(fresh);
                        pair.count += u64::from(pair.last != self.launches);
                        pair.longest_gap = pair
                            .longest_gap
                            .max(self.launches - pair.last.max(pair.first));
                        pair.last = self.launches;
                    }
                }
            }
            Record::Step => {
                self.has_own_steps = true;
                return ControlFlow::Break(());
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn retire(&mut self, address: u64) {
        let pairs = self.live.remove(&address).unwrap_or_default().into_values();
        for pair in pairs.filter(|pair| pair.count >= FEWEST_STEPS) {
            let (evidence, latest) = self.counts.entry(pair.count).or_insert((0.0, pair));
            let span = (pair.last - pair.first) as f64;
            // 1 for even gaps. A kernel that only some batch sizes use comes unevenly.
            let evenness = span / (pair.count - 1) as f64 / pair.longest_gap as f64;
            *evidence += span * evenness.powi(8);
            // The longest-lived breaks ties; the address makes the choice repeatable.
            let rank = |pair: &Meetings| {
                (
                    pair.last - pair.first > self.launches / 2,
                    pair.last,
                    !pair.first,
                    pair.address,
                )
            };
            if rank(&pair) > rank(latest) {
                *latest = pair;
            }
        }
    }

    pub fn finish(mut self) -> Option<Marker> {
        let addresses: Vec<_> = self.live.keys().copied().collect();
        addresses
            .into_iter()
            .for_each(|address| self.retire(address));
        let total: f64 = self.counts.values().map(|(evidence, _)| evidence).sum();
        let found = self.counts.values().find(|(evidence, pair)| {
            *evidence >= LEAST_SHARE * total && pair.last - pair.first > self.launches / 2
        });
        found
            .filter(|_| !self.has_own_steps)
            .map(|&(_, pair)| Marker { pair, launches: 0 })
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
            && addresses.contains(&self.pair.address)
    }
}
