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

/// Copies in flight per direction while packing. Kernels start late when the program's own fill
/// the GPU, and the link needs work in the meantime.
const COPIES_IN_FLIGHT: usize = 8;
/// Staging buffers for both directions together.
pub const MOST_BUFFERS: usize = 12;
/// With fewer, the link would stand idle for longer than packing saves.
const LEAST_BUFFERS: usize = 8;
const FRAMES_PER_BUFFER: usize = 12;

/// How many of `frames` are worth giving up as staging buffers.
pub fn buffers_for(frames: usize) -> usize {
    match frames / FRAMES_PER_BUFFER {
        ..LEAST_BUFFERS => 0,
        buffers => buffers.min(MOST_BUFFERS),
    }
}

/// The frames that `buffers` leave to the pager, and the copies that it should keep in flight.
pub fn share_for_pager(frames: usize, buffers: usize) -> (usize, usize) {
    match buffers {
        0 => (frames, crate::paging::COPIES_IN_FLIGHT),
        _ => (frames.saturating_sub(buffers), COPIES_IN_FLIGHT),
    }
}

/// The most that `bytes` of data may take when packed. More would not repay the unpacking.
pub fn most_packed_bytes(bytes: u64) -> u64 {
    bytes / 16 * 15
}
