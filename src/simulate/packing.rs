//! What packing saves and costs. A trace holds no data, so the user says how well it packs.

use std::collections::HashSet;

use ulms_core::engine::{Copy, Direction, Kernel, Packing, Report, Run};

/// An H100 packs or unpacks this many bytes in a nanosecond while the link is busy, using all of the GPU.
const KERNEL_SPEED: f64 = 600.0;
/// It copies this many between frames.
const SHELVING_SPEED: f64 = 1200.0;

/// Two shares from a real run's statistics. With neither, pages move as they are.
#[derive(Clone, Copy, clap::Args)]
pub struct Savings {
    /// Pack pages, and compress each to this share of its size, such as 0.7
    #[arg(long, value_name = "SHARE", value_parser = share)]
    compressed_to: Option<f64>,
    /// Pack pages, and find this share of the evicted ones unchanged, such as 0.1
    #[arg(long, value_name = "SHARE", value_parser = share)]
    unchanged: Option<f64>,
}

fn share(text: &str) -> Result<f64, String> {
    let text = text.trim();
    let (number, whole) = text
        .strip_suffix('%')
        .map_or((text, 1.0), |number| (number.trim_end(), 100.0));
    let share = number.parse().ok().map(|number: f64| number / whole);
    share
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or_else(|| "expected a share between 0 and 1, such as 0.7 or 70%".into())
}

/// Stands in for the packing kernels.
pub struct Codec {
    savings: Savings,
    /// Grows with each packed eviction. One that takes it to 1 finds its page unchanged.
    unchanged_due: f64,
    /// Pages whose copies are yet to be queued, and are to cost nothing.
    unchanged: HashSet<u64>,
    runs: u64,
}

impl Savings {
    pub fn packing(self) -> Packing {
        match self.compressed_to.or(self.unchanged) {
            Some(_) => Packing::Auto,
            None => Packing::Never,
        }
    }
}

impl Codec {
    pub fn new(savings: Savings) -> Self {
        Self {
            savings,
            unchanged_due: 0.0,
            unchanged: HashSet::new(),
            runs: 0,
        }
    }

    /// The kernel's report, and the nanoseconds that it takes from the GPU.
    pub fn run(&mut self, run: &Run) -> (Report, f64) {
        let bytes = run.data.bytes(run.plain.bytes) as f64;
        if let Kernel::Shelve(_) = run.kernel {
            self.unchanged.remove(&run.page);
        } else if run.kernel == Kernel::Pack {
            let due = self.unchanged_due + self.savings.unchanged.unwrap_or(0.0);
            self.unchanged_due = due.fract();
            self.unchanged.extend((due >= 1.0).then_some(run.page));
        }
        self.runs += 1;
        let report = Report {
            packed_bytes: (bytes * self.savings.compressed_to.unwrap_or(1.0)) as u64,
            fingerprint: [self.runs; 4],
        };
        let time = match run.kernel {
            Kernel::Pack | Kernel::Unpack => bytes / KERNEL_SPEED,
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
