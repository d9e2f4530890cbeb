//! What a forecast has yet to be told. Writing it down is all that a launch pays for.

use alloc::vec::Vec;
use core::ops::Range;

use super::history::History;

enum Entry {
    /// An operation's kernel, and how many of the next entries are its blocks.
    Operation {
        kind: u64,
        blocks: usize,
    },
    Block(Range<u64>),
    End(Range<u64>),
}

/// Operations and deaths, in their order.
#[derive(Default)]
pub struct Journal(Vec<Entry>);

impl Journal {
    /// Stands for [`Forecast::record`](super::Forecast::record).
    #[inline]
    pub fn record(&mut self, kind: u64, used: impl ExactSizeIterator<Item = Range<u64>>) {
        let blocks = used.len();
        self.0.push(Entry::Operation { kind, blocks });
        self.0.extend(used.map(Entry::Block));
    }

    /// Stands for [`Forecast::end_blocks`](super::Forecast::end_blocks).
    pub fn end_blocks(&mut self, range: Range<u64>) {
        self.0.push(Entry::End(range));
    }

    /// One for each operation, each of its blocks, and each end.
    pub fn entries(&self) -> usize {
        self.0.len()
    }

    /// Moves the entries of `later` to the end.
    pub fn append(&mut self, later: &mut Self) {
        self.0.append(&mut later.0);
    }

    pub(super) fn empty_into(&mut self, history: &mut History) {
        let mut entries = self.0.drain(..);
        while let Some(entry) = entries.next() {
            match entry {
                Entry::Operation { kind, blocks } => {
                    let used = entries.by_ref().take(blocks);
                    history.record(kind, used.filter_map(Entry::into_block));
                }
                Entry::End(range) => history.end_blocks(range),
                // The history keeps only so many of one operation's.
                Entry::Block(_) => {}
            }
        }
    }
}

impl Entry {
    fn into_block(self) -> Option<Range<u64>> {
        match self {
            Self::Block(range) => Some(range),
            Self::Operation { .. } | Self::End(_) => None,
        }
    }
}
