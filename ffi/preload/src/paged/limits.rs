//! Saying which limit was met when memory runs out, and how to raise it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cuda_sys_shim::cuda::*;
use ulms_settings::Size;

use super::tiers::host_limit;
use crate::statistics::counters;

#[derive(Clone, Copy)]
pub enum Limit {
    /// Our own, on pinned memory.
    Host,
    /// The system will pin no more, although our own limit allows it.
    System,
    /// The card, for memory that cannot be paged.
    Card,
    /// Our reservation.
    Addresses,
}

/// The error for the program. Each limit is named once, since programs probe and retry.
#[cold]
pub fn met(limit: Limit) -> CUresult {
    // Relaxed: they only keep a line from being repeated.
    static IS_NAMED: [AtomicBool; 4] = [const { AtomicBool::new(false) }; 4];
    if !IS_NAMED[limit as usize].swap(true, Relaxed) {
        log!(Warn, "out of memory: {}", explanation(limit));
    }
    CUDA_ERROR_OUT_OF_MEMORY
}

fn explanation(limit: Limit) -> String {
    let pinned = Size(counters().host_bytes.load(Relaxed));
    match limit {
        Limit::Host => format!(
            "an allocation would pass the host limit of {} ({pinned} pinned); raise it with \
             --host-memory or ULMS_HOST_MEMORY",
            Size(host_limit())
        ),
        Limit::System => format!(
            "the system will pin no more than {pinned}; free some host memory, or raise the \
             container's limit"
        ),
        Limit::Card => "the card has no room for memory that cannot be paged (code, stacks, \
                        NCCL's); end other jobs on it, or use a larger one"
            .into(),
        Limit::Addresses => {
            "no addresses are left for an allocation of that size; see ulimit -v".into()
        }
    }
}
