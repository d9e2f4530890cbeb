//! Predicts when each block is next used, from nothing but the operations so far.
//!
//! Programs repeat themselves, so the present is aligned with an earlier position in the history,
//! the *cursor*, and what followed the cursor is expected again. A block that was there last time,
//! such as a weight, is expected where it was used then. A newer one, such as an activation, has a
//! *twin*: the block that played its part. Addresses, sizes and even kernels may differ between
//! repetitions. Recording is cheap; aligning waits until an [`Outlook`] is asked for.

mod alignment;
mod history;

use alloc::vec::Vec;
use core::ops::Range;

use alignment::{Alignment, is_landmark};
use history::{History, Position, Use, UseId};

use crate::tuning::TUNING;

/// What is expected of a block. Distances are in operations; the next operation is at 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is used at this distance.
    Used(u64),
    /// It dies at this distance, without another use.
    Dies(u64),
    /// Nothing is known; the distance ranks it by how long it has been idle.
    Unknown(u64),
}

impl Fate {
    /// The rank of something idle for so many operations, of which nothing else is known.
    pub fn by_idleness(operations: u64) -> Self {
        Self::Unknown(2 * operations + 2)
    }

    /// How long the block would occupy memory for nothing. Evict the largest first.
    pub fn distance(self) -> u64 {
        match self {
            Self::Used(distance) | Self::Dies(distance) | Self::Unknown(distance) => distance,
        }
    }
}

/// An expected use of some block, and the wait until its next use or its death.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// The distance of the use.
    pub start: u64,
    /// The distance of what ends the wait, greater than `start`.
    pub end: u64,
    /// Where the block was last time. Caching allocators often repeat themselves too.
    pub address: u64,
    /// The block's expected size.
    pub bytes: u64,
    /// This is the block's first use.
    pub is_first: bool,
    /// The block dies at `end`.
    pub is_last: bool,
}

/// The expected future. Reuse one, to spare allocations.
#[derive(Default)]
pub struct Outlook {
    /// How many operations ahead the spans reach: the length of a repetition, or 0 with no pattern.
    pub period: u64,
    /// Every block that has been used and has not ended, in address order.
    pub blocks: Vec<(Range<u64>, Fate)>,
    /// Set this to leave blocks of fewer bytes out of `spans`, which makes predicting cheaper.
    pub smallest_span: u64,
    /// In order of `start`.
    pub spans: Vec<Span>,
    /// New blocks have lately been where the spans said. They are not when a job's shapes vary.
    pub do_addresses_repeat: bool,
}

/// See the [module](self). It remembers up to 65,536 operations, in at most 16 MiB.
///
/// ```
/// use ulms_core::forecast::{Fate, Forecast, Outlook};
///
/// let mut forecast = Forecast::default();
/// for block in (0..10).cycle().take(30) {
///     forecast.record(7, [block * 100..block * 100 + 50]);
/// }
/// let mut outlook = Outlook::default();
/// forecast.predict(&mut outlook);
/// assert_eq!(outlook.blocks[2], (200..250, Fate::Used(3)));
/// ```
#[derive(Default)]
pub struct Forecast {
    history: History,
    alignment: Alignment,
}

impl Forecast {
    /// Notes an operation: its kernel, and the blocks that it uses in argument order.
    pub fn record(&mut self, kind: u64, blocks: impl IntoIterator<Item = Range<u64>>) {
        self.history.record(kind, blocks);
    }

    /// Notes that the blocks that start in `range` have died, or that a new one replaces them.
    pub fn end_blocks(&mut self, range: Range<u64>) {
        self.history.end_blocks(range);
    }

    /// Does the aligning that [`Forecast::predict`] would.
    pub fn catch_up(&mut self) {
        self.alignment.catch_up(&mut self.history);
    }

    /// Fills `outlook`, in time proportional to its size and the operations since the last call.
    pub fn predict(&mut self, outlook: &mut Outlook) {
        self.alignment.catch_up(&mut self.history);
        let (history, now) = (&self.history, self.history.now());
        let cursor = self.alignment.cursor(history);
        outlook.period = cursor.map_or(0, |cursor| now - cursor);
        outlook.do_addresses_repeat = self.alignment.do_addresses_repeat();
        outlook.blocks.clear();
        outlook.spans.clear();
        let blocks = history
            .blocks()
            .map(|(range, last)| (range, self.fate(last, cursor)));
        outlook.blocks.extend(blocks);
        if let Some(cursor) = cursor {
            let (scale, smallest) = (self.alignment.scale(), outlook.smallest_span);
            let uses = history
                .uses_after(cursor)
                .filter(|(_, used)| used.bytes >= smallest);
            outlook
                .spans
                .extend(uses.map(|(id, used)| self.span(id, used, cursor, scale)));
        }
    }

    fn fate(&self, last: UseId, cursor: Option<Position>) -> Fate {
        cursor
            .and_then(|cursor| self.own_fate(last, cursor))
            .or_else(|| self.twins_fate(last, cursor))
            .unwrap_or_else(|| Fate::by_idleness(self.history.now() - self.history[last].at))
    }

    fn span(&self, id: UseId, used: &Use, cursor: Position, scale: f64) -> Span {
        let history = &self.history;
        let period = history.now() - cursor;
        let end = history
            .next(id)
            .map(|next| history[next].at)
            .or(used.death());
        let is_transient = used.at - used.born() < period;
        Span {
            start: used.at - cursor,
            // A repetition from now, a live block's successor will be where that block is.
            end: end.map_or_else(
                || period + self.fate(id, Some(cursor)).distance(),
                |end| end - cursor,
            ),
            address: used.start,
            bytes: if is_transient {
                (used.bytes as f64 * scale) as u64
            } else {
                used.bytes
            },
            is_first: used.born() == used.at,
            is_last: used.death().is_some(),
        }
    }

    /// For a block that was in use both before and after the cursor.
    fn own_fate(&self, last: UseId, cursor: Position) -> Option<Fate> {
        let history = &self.history;
        if history[last].born() > cursor {
            return None;
        }
        let ahead = history
            .earlier(last)
            .map(|id| history[id].at)
            .take_while(|&at| at > cursor);
        ahead.last().map(|at| Fate::Used(at - cursor))
    }

    fn twins_fate(&self, last: UseId, cursor: Option<Position>) -> Option<Fate> {
        let history = &self.history;
        let twin = history.twin(last)?;
        // Where the present would be, had nothing been added or skipped since the twins were paired.
        let steady = history.now() - history[last].lag();
        let tolerance = 64 + (history.now() - history[last].at) / 4;
        let present = cursor
            .filter(|cursor| cursor.abs_diff(steady) <= tolerance)
            .unwrap_or(steady);
        let (mut latest, mut missed) = (twin, 0);
        for id in history.later(twin) {
            if history[id].at > present {
                return Some(Fate::Used(history[id].at - present));
            }
            // Or a model that waits for another would always seem to be next.
            missed += u64::from(is_landmark(history, id) && id != twin);
            if missed >= TUNING.missed_returns {
                return None;
            }
            latest = id;
        }
        history[latest]
            .death()
            .filter(|&death| death > present)
            .map(|death| Fate::Dies(death - present))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_whose_turn_is_overdue_is_needed_later_than_the_one_in_use() {
        const LAYERS: u64 = 40;
        let (mut forecast, mut outlook) = (Forecast::default(), Outlook::default());
        for (model, tokens) in [(0, 20), (1, 20), (0, 20), (1, 20), (0, 30)] {
            for layer in (0..LAYERS).cycle().take(tokens * LAYERS as usize) {
                let start = (model * LAYERS + layer) * 100;
                forecast.record(7, core::iter::once(start..start + 50));
            }
        }
        forecast.predict(&mut outlook);
        let (in_use, waiting) = outlook.blocks.split_at(LAYERS as usize);
        assert!(in_use.iter().all(|(_, it)| it.distance() <= LAYERS));
        assert!(waiting.iter().all(|(_, it)| it.distance() > LAYERS));
    }
}
