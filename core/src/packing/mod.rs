//! Moving fewer bytes: the format of a packed page, and the decisions about when to pack one.
//!
//! To *pack* a page is to compress and fingerprint it, in one pass on the GPU, into a *staging
//! buffer* there. If the fingerprint matches that of a copy which the host still has, nothing
//! crosses the link at all.

pub mod format;
mod payoff;
mod pressure;
mod spare_slots;
mod verdicts;

pub use payoff::Payoff;
pub use pressure::Pressure;
pub use spare_slots::SpareSlots;
pub use verdicts::{Prospect, Verdicts, Write};

use crate::tuning::TUNING;

/// How many of `frames` are worth giving up as staging buffers.
pub fn buffers_for(frames: usize) -> usize {
    match frames / TUNING.frames_per_buffer {
        buffers if buffers < TUNING.least_buffers => 0,
        buffers => buffers.min(TUNING.most_buffers),
    }
}

/// The frames that `buffers` leave to the pager, and the copies that it should keep in flight.
pub fn share_for_pager(frames: usize, buffers: usize) -> (usize, usize) {
    match buffers {
        0 => (frames, TUNING.copies_in_flight),
        _ => (
            frames.saturating_sub(buffers),
            TUNING.copies_in_flight_when_packing,
        ),
    }
}

/// The most that `bytes` of data may take when packed. More would not repay the unpacking.
pub fn most_packed_bytes(bytes: u64) -> u64 {
    bytes / 16 * 15
}
