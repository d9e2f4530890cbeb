//! Which 64ths of a page hold data.

use core::ops::Range;

/// A set of a page's 64 equal parts; bit 0 is the lowest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sectors(pub u64);

impl Sectors {
    /// The runs of adjacent sectors, as byte offsets within a page of `page_bytes`.
    ///
    /// ```
    /// let runs: Vec<_> = ulms_core::paging::Sectors(0b1011).runs(6400).collect();
    /// assert_eq!(runs, [0..200, 300..400]);
    /// ```
    pub fn runs(self, page_bytes: u64) -> impl Iterator<Item = Range<u64>> {
        let sector_bytes = page_bytes / 64;
        let mut left = self.0;
        core::iter::from_fn(move || {
            let first = u64::from(left.trailing_zeros());
            let end = first + u64::from(left.checked_shr(first as u32)?.trailing_ones());
            left &= !span(first, end);
            Some(first * sector_bytes..end * sector_bytes)
        })
    }

    /// Their total size in a page of `page_bytes`.
    pub fn bytes(self, page_bytes: u64) -> u64 {
        u64::from(self.0.count_ones()) * (page_bytes / 64)
    }
}

/// The address of each page that `range` overlaps. `page_bytes` is a power of two.
pub fn pages_of(range: &Range<u64>, page_bytes: u64) -> impl Iterator<Item = u64> + use<> {
    let geometry = Geometry::new(page_bytes);
    (geometry.numbers(range)).map(move |number| geometry.address(number))
}

/// Address arithmetic for one page size.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    page_shift: u32,
}

impl Geometry {
    pub fn new(page_bytes: u64) -> Self {
        Self {
            page_shift: page_bytes.max(64).ilog2(),
        }
    }

    pub fn page_bytes(self) -> u64 {
        1 << self.page_shift
    }

    pub fn number(self, address: u64) -> u64 {
        address >> self.page_shift
    }

    pub fn address(self, number: u64) -> u64 {
        number << self.page_shift
    }

    /// The numbers of the pages that `range` overlaps.
    pub fn numbers(self, range: &Range<u64>) -> Range<u64> {
        if range.is_empty() {
            0..0
        } else {
            self.number(range.start)..self.number(range.end - 1) + 1
        }
    }

    /// The sectors of a page that `range` overlaps.
    pub fn overlapped(self, number: u64, range: &Range<u64>) -> u64 {
        let (start, end) = self.offsets(number, range);
        span(start >> self.sector_shift(), self.sectors_below(end))
    }

    /// The sectors of a page that lie wholly in `range`.
    pub fn covered(self, number: u64, range: &Range<u64>) -> u64 {
        let (start, end) = self.offsets(number, range);
        span(self.sectors_below(start), end >> self.sector_shift())
    }

    fn sector_shift(self) -> u32 {
        self.page_shift - 6
    }

    fn sectors_below(self, offset: u64) -> u64 {
        (offset + (1 << self.sector_shift()) - 1) >> self.sector_shift()
    }

    fn offsets(self, number: u64, range: &Range<u64>) -> (u64, u64) {
        let offset = |at: u64| {
            at.saturating_sub(self.address(number))
                .min(self.page_bytes())
        };
        (offset(range.start), offset(range.end))
    }
}

/// Bits `first..end`.
fn span(first: u64, end: u64) -> u64 {
    if first < end {
        (u64::MAX >> (64 - (end - first))) << first
    } else {
        0
    }
}
