//! The packed tier on the card: frames that hold packed pages end to end.
//!
//! A shelved page still has its slot, unwritten. So any frame can be emptied with two plain copies
//! for each of its pages, whether or not a kernel can run, and the shelf never makes memory run out.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::messages::{Fingerprint, Piece};
use crate::paging::{Extent, Sectors};

/// Pieces begin at multiples of this, so that the kernel which moves them reads whole lines.
const ALIGNMENT: u64 = 256;

#[derive(Clone, Copy)]
pub(super) struct Shelved {
    pub pieces: [Piece; 2],
    pub identity: (Sectors, Fingerprint),
}

impl Shelved {
    pub fn packed_bytes(&self) -> u64 {
        self.pieces.iter().map(|it| it.bytes).sum()
    }
}

#[derive(Default)]
pub(super) struct Shelf {
    pages: BTreeMap<u64, Shelved>,
    empty: Vec<Extent>,
    /// By start: each frame in use, and the pages in it. Pages that leave together mostly come back
    /// together, so the gaps in a frame are not filled.
    used: BTreeMap<u64, (Extent, Vec<u64>)>,
    /// The frame that is being filled, and how far it is.
    open: Option<(Extent, u64)>,
}

impl Shelf {
    pub fn frames(&self) -> usize {
        self.empty.len() + self.used.len()
    }

    pub fn frames_in_use(&self) -> usize {
        self.used.len()
    }

    pub fn get(&self, page: u64) -> Option<Shelved> {
        self.pages.get(&page).copied()
    }

    pub fn lend(&mut self, frame: Extent) {
        self.empty.push(frame);
    }

    pub fn take_empty(&mut self) -> Option<Extent> {
        self.empty.pop()
    }

    /// Makes room for a page of `bytes`, which is less than a frame.
    pub fn add(
        &mut self,
        page: u64,
        bytes: u64,
        identity: (Sectors, Fingerprint),
    ) -> Option<[Piece; 2]> {
        let open = self.open.filter(|(frame, used)| *used < frame.bytes);
        let (frame, offset) = open.or_else(|| Some((self.empty.pop()?, 0)))?;
        let first = Piece {
            frame,
            offset,
            start: 0,
            bytes: bytes.min(frame.bytes - offset),
        };
        let frame = if first.bytes < bytes {
            self.empty.pop()?
        } else {
            frame
        };
        let second = Piece {
            frame,
            offset: 0,
            start: first.bytes,
            bytes: bytes - first.bytes,
        };
        let pieces = [first, second];
        for piece in pieces.iter().filter(|it| it.bytes > 0) {
            let (_, pages) = self
                .used
                .entry(piece.frame.start)
                .or_insert((piece.frame, Vec::new()));
            pages.push(page);
            self.open = Some((
                piece.frame,
                (piece.offset + piece.bytes).next_multiple_of(ALIGNMENT),
            ));
        }
        self.pages.insert(page, Shelved { pieces, identity });
        Some(pieces)
    }

    pub fn remove(&mut self, page: u64) {
        for Piece { frame, .. } in self.pages.remove(&page).iter().flat_map(|it| it.pieces) {
            let Some((_, pages)) = self.used.get_mut(&frame.start) else {
                continue;
            };
            pages.retain(|&other| other != page);
            if pages.is_empty() {
                self.used.remove(&frame.start);
                self.open.take_if(|(open, _)| *open == frame);
                self.empty.push(frame);
            }
        }
    }

    /// The pages of the `count` frames that hold the fewest.
    pub fn pages_in_the_way(&self, count: usize) -> Vec<u64> {
        let mut frames = Vec::from_iter(self.used.values().map(|(_, pages)| pages));
        frames.sort_by_key(|pages| pages.len());
        frames.into_iter().take(count).flatten().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::paging::Tier;

    const FRAME: u64 = 12 * ALIGNMENT;

    #[test]
    fn two_frames_hold_three_pages_and_are_free_when_their_last_page_goes() {
        let mut shelf = Shelf::default();
        for start in [FRAME, 0] {
            shelf.lend(Extent {
                tier: Tier::Card,
                start,
                bytes: FRAME,
            });
        }
        let mut add = |page| {
            let pieces = shelf.add(page, FRAME / 3 * 2, (Sectors(1), [0; 4]))?;
            Some(pieces.map(|it| {
                (
                    (it.frame.start + it.offset) / ALIGNMENT,
                    it.bytes / ALIGNMENT,
                )
            }))
        };
        assert_eq!(add(1), Some([(0, 8), (0, 0)]));
        assert_eq!(add(2), Some([(8, 4), (12, 4)]));
        assert_eq!(add(3), Some([(16, 8), (12, 0)]));
        assert_eq!(add(4), None);
        shelf.remove(3);
        assert_eq!(
            (shelf.take_empty(), shelf.pages_in_the_way(1)),
            (None, [2].into())
        );
        shelf.remove(2);
        assert_eq!(shelf.take_empty().map(|it| it.start), Some(FRAME));
        assert_eq!(
            (shelf.frames(), shelf.get(1).map(|it| it.packed_bytes())),
            (1, Some(2048))
        );
    }
}
