//! How a launch keeps its pages in their frames without asking the engine.

use core::ops::Range;

use crate::block_map::BlockMap;
use crate::epoch::Guard;
use crate::paging::Touch;
use crate::sync::atomic::{AtomicU32, Ordering::*};

const OPEN: u32 = 1;
const ONE_HOLDER: u32 = 2;
/// The pages of a tensor share a block of the map, and mostly a cache line.
const PAGES_IN_A_BLOCK: u64 = if cfg!(loom) { 2 } else { 256 };

/// Any number of threads can hold it while it is open, and it closes only when none does. It begins
/// closed. No call waits.
#[derive(Default)]
pub struct Latch(AtomicU32);

impl Latch {
    /// Lets holders in. One thread at a time opens and closes.
    pub fn open(&self) {
        // Release: pairs with `take`, whose caller then uses what was put in place.
        self.0.fetch_or(OPEN, Release);
    }

    /// False if it is closed. If not, it stays open until [`Latch::release`].
    #[inline]
    pub fn take(&self) -> bool {
        let hold = |state| (state & OPEN != 0).then_some(state + ONE_HOLDER);
        // Acquire: pairs with `open`. Relaxed on failure: the caller then uses nothing.
        self.0.fetch_update(Acquire, Relaxed, hold).is_ok()
    }

    /// Undoes one [`Latch::take`].
    #[inline]
    pub fn release(&self) {
        // Release: pairs with `close`, whose caller then takes away what the holder used.
        self.0.fetch_sub(ONE_HOLDER, Release);
    }

    /// False if it is held.
    pub fn close(&self) -> bool {
        // Acquire: pairs with `release`. Relaxed on failure: the caller then changes nothing.
        matches!(
            self.0.compare_exchange(OPEN, 0, Acquire, Relaxed),
            Ok(_) | Err(0)
        )
    }

    fn is_open(&self) -> bool {
        // Relaxed: only a hint.
        self.0.load(Relaxed) & OPEN != 0
    }
}

/// A latch for each page of a device, open while the page is resident.
pub struct Latches {
    page_shift: u32,
    /// By page number. A block is added when one of its pages first opens, and stays.
    blocks: BlockMap<[Latch; PAGES_IN_A_BLOCK as usize]>,
}

impl Latches {
    /// All closed. `page_bytes` is a power of two.
    pub fn new(page_bytes: u64) -> Self {
        Self {
            page_shift: page_bytes.ilog2(),
            blocks: BlockMap::new(),
        }
    }

    /// Takes the latch of every page in `touches`, or none. After a refusal the operation must be
    /// submitted, since the engine may have seen some of them held.
    #[inline]
    pub fn take(&self, touches: &[Touch], guard: &Guard) -> bool {
        let mut taken = 0_usize;
        let take = |latch: &Latch| latch.take().then(|| taken += 1).is_some();
        if self.all(touches.iter().map(|it| &it.range), guard, take) {
            return true;
        }
        self.all(touches.iter().map(|it| &it.range), guard, |latch| {
            let left = taken.checked_sub(1).inspect(|_| latch.release());
            left.map(|left| taken = left).is_some()
        });
        false
    }

    /// Whether all of `range` was resident a moment ago.
    pub fn are_open(&self, range: &Range<u64>, guard: &Guard) -> bool {
        self.all([range].into_iter(), guard, Latch::is_open)
    }

    pub(super) fn release(&self, touches: &[Touch], guard: &Guard) {
        self.all(touches.iter().map(|it| &it.range), guard, |latch| {
            latch.release();
            true
        });
    }

    pub(super) fn open(&self, page: u64, guard: &Guard) {
        let number = page >> self.page_shift;
        let first = number - number % PAGES_IN_A_BLOCK;
        let block = self.blocks.get(first, guard).unwrap_or_else(|| {
            let closed = core::array::from_fn(|_| Latch::default());
            (self
                .blocks
                .insert(first..first + PAGES_IN_A_BLOCK, closed, guard))
            .block()
        });
        block.value()[(number - first) as usize].open();
    }

    pub(super) fn close(&self, page: u64, guard: &Guard) -> bool {
        self.all([&(page..page + 1)].into_iter(), guard, Latch::close)
    }

    /// Visits the latches in order until `visit` says false, or a page has none.
    #[inline]
    fn all<'a>(
        &self,
        ranges: impl Iterator<Item = &'a Range<u64>>,
        guard: &Guard,
        mut visit: impl FnMut(&Latch) -> bool,
    ) -> bool {
        let mut last: Option<(u64, &[Latch])> = None;
        let mut numbers = (ranges.filter(|range| !range.is_empty()))
            .flat_map(|it| it.start >> self.page_shift..((it.end - 1) >> self.page_shift) + 1);
        numbers.all(|number| {
            let first = number - number % PAGES_IN_A_BLOCK;
            if last.is_none_or(|(known, _)| known != first) {
                last = (self.blocks.get(first, guard)).map(|block| (first, &block.value()[..]));
            }
            last.is_some_and(|(_, latches)| visit(&latches[(number - first) as usize]))
        })
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::epoch::Handle;

    #[test]
    fn a_launch_holds_all_of_its_pages_or_none() {
        let (latches, guard) = (Latches::new(64), &Handle::register().enter());
        let touch = |pages: Range<u64>| Touch {
            range: pages.start * 64..pages.end * 64,
            dropped: false,
        };
        (250..260).for_each(|page| latches.open(page * 64, guard));
        for missing in [260..261, 1000..1001] {
            assert!(!latches.take(&[touch(250..260), touch(missing)], guard));
        }
        let held = [touch(255..257), touch(256..257)];
        assert!(latches.take(&held, guard));
        let close = |page: &u64| latches.close(page * 64, guard);
        assert!((250..260).filter(|page| !close(page)).eq([255, 256]));
        assert!(latches.are_open(&held[0].range, guard) && !latches.are_open(&(0..1), guard));
        latches.release(&held, guard);
        assert!(close(&255) && close(&256) && !latches.take(&held, guard));
    }
}
