//! When to put a fence behind a lane's operations. Each fence costs the launching thread an event
//! and the worker a turn, so one serves a batch of small operations.

use core::ops::Range;

use crate::paging::Touch;
use crate::tuning::TUNING;

/// The operations of one lane that have no fence behind them yet.
#[derive(Default)]
pub struct Batch {
    bytes: u64,
    operations: usize,
    /// Page numbers that it holds already, as far as there is room to note them.
    held: heapless::Vec<Range<u64>, 16>,
}

impl Batch {
    /// Counts an operation. True if it is time for a fence, and then a new batch begins.
    #[inline]
    pub fn add(&mut self, touches: &[Touch], page_bytes: u64) -> bool {
        let shift = page_bytes.ilog2();
        let (mut bytes, mut holds_more) = (0_u64, false);
        for Touch { range, .. } in touches.iter().filter(|it| !it.range.is_empty()) {
            bytes = bytes.saturating_add(range.end - range.start);
            let pages = range.start >> shift..((range.end - 1) >> shift) + 1;
            if !(self.held.iter()).any(|it| it.start <= pages.start && pages.end <= it.end) {
                holds_more = true;
                let _ = self.held.push(pages);
            }
        }
        // An operation that holds no page more keeps nothing else from moving.
        self.bytes = (self.bytes).saturating_add(if holds_more { bytes } else { 0 });
        self.operations += 1;
        let is_full = self.bytes >= TUNING.batch_pages * page_bytes
            || self.operations >= TUNING.batch_operations;
        if is_full {
            *self = Self::default();
        }
        is_full
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_pages_count_towards_its_size() {
        let bytes = 1024;
        let operations_until_full = |stride: u64| {
            let mut batch = Batch::default();
            (1..).find(|index| {
                let (range, dropped) = (index * stride..index * stride + bytes, false);
                batch.add(&[Touch { range, dropped }], bytes)
            })
        };
        assert_eq!(operations_until_full(bytes), Some(TUNING.batch_pages));
        assert_eq!(
            operations_until_full(0),
            Some(TUNING.batch_operations as u64)
        );
    }
}
