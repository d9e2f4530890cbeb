//! What packing saves and costs.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use ulms_core::costs::PACKING_SPEED;
use ulms_core::engine::{Copy, Direction, Kernel, Report, Run};
use ulms_core::paging::pages_of;

use super::conditions::Savings;

/// An H100 copies this many bytes between frames in a nanosecond.
const SHELVING_SPEED: f64 = 1200.0;

/// Stands in for the packing kernels.
pub struct Codec {
    savings: Option<Savings>,
    /// Of the pages that have not been written since they were last packed.
    fingerprints: FxHashMap<u64, u64>,
    /// With a given share of unchanged pages, it grows with each packed eviction. One that takes it
    /// to 1 finds its page unchanged.
    unchanged_due: f64,
    /// Such pages whose copies are yet to be queued, and are to cost nothing.
    unchanged: FxHashSet<u64>,
    runs: u64,
}

impl Codec {
    pub fn new(savings: Option<Savings>) -> Self {
        Self {
            savings,
            fingerprints: FxHashMap::default(),
            unchanged_due: 0.0,
            unchanged: FxHashSet::default(),
            runs: 0,
        }
    }

    /// The data in `range` has changed.
    pub fn note_write(&mut self, range: &Range<u64>, page_bytes: u64) {
        if !self.fingerprints.is_empty() {
            pages_of(range, page_bytes).for_each(|page| _ = self.fingerprints.remove(&page));
        }
    }

    /// The kernel's report, and the nanoseconds that it takes from the GPU.
    pub fn run(&mut self, run: &Run) -> (Report, f64) {
        let bytes = run.data.bytes(run.plain.bytes) as f64;
        self.runs += 1;
        let mut fingerprint = self.runs;
        match (run.kernel, self.savings.and_then(|it| it.unchanged)) {
            (Kernel::Shelve(_), _) => _ = self.unchanged.remove(&run.page),
            (Kernel::Pack, Some(share)) => {
                let due = self.unchanged_due + share;
                self.unchanged_due = due.fract();
                self.unchanged.extend((due >= 1.0).then_some(run.page));
            }
            (Kernel::Pack, None) => {
                fingerprint = *self.fingerprints.entry(run.page).or_insert(fingerprint);
            }
            _ => {}
        }
        let report = Report {
            packed_bytes: (bytes * self.savings.map_or(1.0, |it| it.compressed_to)) as u64,
            fingerprint: [fingerprint; 4],
        };
        let time = match run.kernel {
            Kernel::Pack | Kernel::Unpack => bytes / PACKING_SPEED,
            Kernel::Shelve(_) | Kernel::Unshelve(_) => report.packed_bytes as f64 / SHELVING_SPEED,
        };
        (report, time)
    }

    /// The bytes that a copy puts on the link.
    pub fn bytes_of(&mut self, copy: &Copy) -> u64 {
        match self.unchanged.remove(&copy.page) && copy.direction == Direction::Out {
            true => 0,
            false => copy.bytes(),
        }
    }
}
