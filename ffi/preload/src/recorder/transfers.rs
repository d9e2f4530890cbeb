//! Copies and fills, as a trace has them.

use ulms_core::epoch::enter;
use ulms_core::trace::Record;

use crate::blocks::TRACKER;
use crate::work::{Source, Transfer};

pub fn is_allocated(address: u64) -> bool {
    TRACKER.allocation_at(address, &enter()).is_some()
}

/// A transfer as the trace has it, with 0 for host memory.
pub struct Copied {
    bytes: u64,
    destination: u64,
    source: Option<u64>,
}

impl From<&Transfer> for Copied {
    fn from(transfer: &Transfer) -> Self {
        let on_device = |address| if is_allocated(address) { address } else { 0 };
        let source = match &transfer.from {
            Source::Memory(from) => Some(on_device(from.start)),
            Source::Unknown => Some(0),
            Source::Pattern => None,
        };
        // Rows with gaps span different lengths on the two sides; the device's side is what pages.
        let mut ranges = transfer.ranges().filter(|range| is_allocated(range.start));
        let range = ranges.next().unwrap_or(&transfer.to);
        Self {
            bytes: range.end - range.start,
            destination: on_device(transfer.to.start),
            source,
        }
    }
}

impl Copied {
    pub fn record(&self, stream: u64, nanos: u64) -> Record<'static> {
        let Self {
            bytes,
            destination,
            source,
        } = *self;
        match source {
            Some(source) => Record::Copy {
                stream,
                nanos,
                bytes,
                destination,
                source,
            },
            None => Record::Fill {
                stream,
                nanos,
                bytes,
                destination,
            },
        }
    }
}
