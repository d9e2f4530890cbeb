//! The process's counters, and the changes to them that the trace also records.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ulms_core::trace::Record;
use ulms_settings::Counters;

use crate::{recorder, runtime};

static COUNTERS: OnceLock<&'static Counters> = OnceLock::new();

/// The statistics. Nothing is ordered by them, so every access is Relaxed.
#[inline]
pub fn counters() -> &'static Counters {
    COUNTERS.get_or_init(|| {
        runtime::watch_for_forks();
        let counters = Counters::publish();
        counters.note_start();
        recorder::start(counters);
        counters
    })
}

/// `None` if the program has never called the driver through us.
pub fn if_started() -> Option<&'static Counters> {
    COUNTERS.get().copied()
}

/// The program has been given memory.
pub fn count_allocation(range: &Range<u64>) {
    let (bytes, counters) = (range.end - range.start, counters());
    let total = counters.allocated_bytes.fetch_add(bytes, Relaxed) + bytes;
    counters.peak_allocated_bytes.fetch_max(total, Relaxed);
    recorder::write(Record::Alloc {
        address: range.start,
        bytes,
    });
}

pub fn count_free(range: &Range<u64>) {
    counters()
        .allocated_bytes
        .fetch_sub(range.end - range.start, Relaxed);
    recorder::write_free(range);
}

/// Adds to a statistic and to its peak.
pub fn count_up(now: &AtomicU64, peak: &AtomicU64, bytes: u64) {
    peak.fetch_max(now.fetch_add(bytes, Relaxed) + bytes, Relaxed);
}
