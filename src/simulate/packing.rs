//! What packing saves and costs. A trace holds no data, so the user says how well it packs.

use ulms_core::packing::{self, most_packed_bytes};
use ulms_core::paging::{Move, MoveKind, Pager};

/// An H100 packs or unpacks this many bytes in a nanosecond while the link is busy, using all of the GPU.
const KERNEL_SPEED: f64 = 220.0;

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

pub struct Packer {
    savings: Savings,
    page_bytes: u64,
    buffers: usize,
    /// Grows with each eviction. One that takes it to 1 finds its page unchanged.
    unchanged_due: f64,
}

impl Packer {
    pub fn new(savings: Savings, budget: u64, page_bytes: u64) -> Self {
        let is_on = savings.compressed_to.or(savings.unchanged).is_some();
        let frames = if is_on { budget / page_bytes } else { 0 };
        Self {
            savings,
            page_bytes,
            buffers: packing::buffers_for(frames as usize),
            unchanged_due: 0.0,
        }
    }

    fn is_on(&self) -> bool {
        self.buffers > 0
    }

    /// Gives the pager the frames that the staging buffers leave.
    pub fn set_capacity(&self, pager: &mut Pager, frames: usize, slots: usize) {
        let (frames, copies) = packing::share_for_pager(frames, self.buffers);
        pager.set_capacity(frames, slots + self.buffers);
        pager.set_copies_in_flight(copies);
    }

    /// The bytes that a move puts on the link, and the nanoseconds that it takes from the GPU.
    pub fn cost_of(&mut self, Move { kind, data, .. }: Move) -> (u64, f64) {
        let bytes = data.bytes(self.page_bytes);
        let packed = (bytes as f64 * self.savings.compressed_to.unwrap_or(1.0)) as u64;
        let packed = Some(packed).filter(|&packed| packed <= most_packed_bytes(bytes));
        let kernel = bytes as f64 / KERNEL_SPEED;
        match kind {
            _ if !self.is_on() => (bytes, 0.0),
            MoveKind::Evict => {
                let due = self.unchanged_due + self.savings.unchanged.unwrap_or(0.0);
                self.unchanged_due = due.fract();
                (
                    if due < 1.0 {
                        packed.unwrap_or(bytes)
                    } else {
                        0
                    },
                    kernel,
                )
            }
            MoveKind::Fetch => packed.map_or((bytes, 0.0), |packed| (packed, kernel)),
            MoveKind::Back | MoveKind::Discard | MoveKind::MapHost => (0, 0.0),
        }
    }
}
