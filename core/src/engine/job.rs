//! The steps of one move.
//!
//! Out: unmap; pack; then send the packed bytes, the page itself, or nothing. In: copy; unpack, or
//! take the fingerprint of a page that left before packing began; map. No move depends on a kernel:
//! if one does not run, the page leaves as it is, or the host unpacks it.
//!
//! For a page on the shelf, a kernel takes the place of each copy. If the one on the way in does not
//! run, the page is spilled to its slot first.

use super::messages::{Command, Copy, Direction, Kernel, Parts, Report, Run, Staging};
use super::stock::{Contents, Stock};
use crate::packing::most_packed_bytes;
use crate::paging::{Extent, Location, Move, MoveKind, Tier};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// First, so that a kernel which was not seen to need the page faults rather than race the copy.
    Unmap,
    Run(Kernel),
    /// Copy this piece from the shelf to the slot.
    Spill(usize),
    UnpackOnHost,
    Copy(Direction),
    Map,
    /// The data has left the page's old extent, unless the page is recalled.
    Leave,
    /// Map that extent again.
    Restore,
    /// With the page there.
    End(Option<Location>),
}

impl Step {
    /// The way in which it uses the link.
    pub fn direction(self) -> Option<Direction> {
        match self {
            Self::Copy(direction) => Some(direction),
            Self::Spill(_) => Some(Direction::Out),
            _ => None,
        }
    }
}

/// A move under way.
pub(super) struct Job {
    pub order: Move,
    pub step: Step,
    /// The extent that it has taken for the page.
    pub taken: Option<Extent>,
    pub staging: Option<Staging>,
    /// What the slot will hold once the page is out.
    pub outgoing: Contents,
    /// The slot held the same already.
    pub is_unchanged: bool,
    /// By its last copy, and by all.
    pub last_copied: u64,
    pub bytes_copied: u64,
    /// The step after the unmapping.
    route: Step,
    /// The page's address no longer leads to its old extent.
    is_unmapped: bool,
}

/// What a move that reads a slot finds there.
pub(super) fn incoming(order: Move, stock: &Stock) -> Option<Contents> {
    let is_read = matches!(order.kind, MoveKind::Fetch | MoveKind::MapHost) && order.data.0 != 0;
    Some(stock.contents_for(order.page, order.from.filter(|_| is_read)?.extent))
}

pub(super) fn must_unpack(order: Move, stock: &Stock) -> bool {
    incoming(order, stock).is_some_and(|contents| contents.packed_bytes.is_some())
}

/// The step that moves a page as it is.
fn plain_step(kind: MoveKind) -> Step {
    match kind {
        MoveKind::Fetch => Step::Copy(Direction::In),
        MoveKind::Evict => Step::Copy(Direction::Out),
        MoveKind::Back | MoveKind::MapHost => Step::Map,
        MoveKind::Discard => Step::Leave,
        MoveKind::Spill => Step::Spill(0),
    }
}

/// The first step of unpacking a page with no kernel.
fn host_step(page: u64, stock: &Stock) -> Step {
    match stock.shelf.get(page) {
        Some(_) => Step::Spill(0),
        None => Step::UnpackOnHost,
    }
}

impl Job {
    /// With `packs`, an eviction that has a staging buffer uses it.
    pub fn new(order: Move, staging: Option<Staging>, packs: bool, stock: &mut Stock) -> Self {
        let taken = match order.kind {
            MoveKind::Back | MoveKind::Fetch => stock.frames.pop(),
            MoveKind::MapHost if order.from.is_some() => None,
            MoveKind::Evict | MoveKind::MapHost => stock.slots.take_for(order.page),
            MoveKind::Discard | MoveKind::Spill => None,
        };
        let shelved = stock
            .shelf
            .get(order.page)
            .filter(|_| must_unpack(order, stock));
        let route = match (order.kind, staging) {
            (MoveKind::Evict, Some(_)) if packs => Step::Run(Kernel::Pack),
            (MoveKind::MapHost, Some(_)) => Step::Copy(Direction::In),
            (_, None) if must_unpack(order, stock) => host_step(order.page, stock),
            (kind, _) => plain_step(kind),
        };
        let route =
            (staging.and(shelved)).map_or(route, |it| Step::Run(Kernel::Unshelve(it.pieces)));
        let is_mapped = order.from.is_some_and(|from| from.is_mapped);
        Self {
            order,
            step: if is_mapped { Step::Unmap } else { route },
            taken,
            staging,
            outgoing: Contents::default(),
            is_unchanged: false,
            last_copied: 0,
            bytes_copied: 0,
            route,
            is_unmapped: false,
        }
    }

    /// The page's extent in a tier, old or new.
    fn extent_in(&self, tier: Tier) -> Option<Extent> {
        let old = self.order.from.map(|from| from.extent);
        [old, self.taken]
            .into_iter()
            .flatten()
            .find(|it| it.tier == tier)
    }

    /// What the page's address leads to now.
    pub fn mapped(&self) -> Option<Extent> {
        let from = self.order.from?;
        (from.is_mapped && !self.is_unmapped).then_some(from.extent)
    }

    /// What a `Map` or a `Restore` maps.
    pub fn to_map(&self) -> Option<Extent> {
        let old = self.order.from.map(|from| from.extent);
        self.taken.filter(|_| self.step == Step::Map).or(old)
    }

    /// The command for a step that needs no turn with others. `None` if it lacks an extent.
    pub fn command(&mut self, stock: &mut Stock) -> Option<Command> {
        let Move { page, data, .. } = self.order;
        let slot = self.extent_in(Tier::Host);
        Some(match self.step {
            Step::Unmap => Command::Unmap(page),
            Step::Run(kernel) => Command::Run(Run {
                page,
                kernel,
                staging: self.staging?,
                plain: self.extent_in(Tier::Card).or(slot)?,
                data,
            }),
            Step::UnpackOnHost => Command::Unpack {
                page,
                slot: slot?,
                packed_bytes: stock.contents(slot?).packed_bytes?,
                data,
            },
            Step::Copy(_) | Step::Spill(_) => Command::Copy(self.copy(slot?, stock)?),
            Step::Map | Step::Leave | Step::Restore | Step::End(_) => return None,
        })
    }

    fn copy(&mut self, slot: Extent, stock: &mut Stock) -> Option<Copy> {
        let (page, direction) = (self.order.page, self.step.direction()?);
        let contents = match direction {
            Direction::In => stock.contents(slot),
            Direction::Out => {
                stock.set_contents(slot, Contents::default());
                self.outgoing
            }
        };
        let (frame, parts) = match (self.step, self.staging.zip(contents.packed_bytes)) {
            (Step::Spill(index), _) => {
                let piece = stock.shelf.get(page)?.pieces[index];
                (piece.frame, Parts::Piece(piece))
            }
            (_, Some((staging, bytes))) => (staging.frame, Parts::Packed(bytes)),
            (_, None) => (self.extent_in(Tier::Card)?, Parts::Plain(self.order.data)),
        };
        let copy = Copy {
            page,
            direction,
            frame,
            slot,
            parts,
        };
        self.last_copied = copy.bytes();
        self.bytes_copied += self.last_copied;
        Some(copy)
    }

    /// Its step has succeeded. A `Run` ends with [`Job::after_kernel`].
    pub fn succeed(&mut self, stock: &mut Stock) {
        let (page, slot) = (self.order.page, self.extent_in(Tier::Host));
        let is_split = stock
            .shelf
            .get(page)
            .is_some_and(|it| it.pieces[1].bytes > 0);
        let mut set_contents = |contents| slot.map(|slot| stock.set_contents(slot, contents));
        self.step = match self.step {
            Step::Unmap => {
                self.is_unmapped = true;
                self.route
            }
            Step::Copy(Direction::Out) => {
                set_contents(self.outgoing);
                Step::Leave
            }
            Step::Copy(Direction::In) if self.staging.is_none() => Step::Map,
            Step::Copy(Direction::In) => match must_unpack(self.order, stock) {
                true => Step::Run(Kernel::Unpack),
                false => Step::Run(Kernel::Pack),
            },
            Step::Spill(0) if is_split => Step::Spill(1),
            Step::Spill(_) => {
                if let Some(slot) = slot {
                    stock.set_contents(slot, stock.contents_for(page, slot));
                }
                stock.shelf.remove(page);
                match self.order.kind {
                    MoveKind::Spill => Step::End(self.order.from),
                    _ => Step::UnpackOnHost,
                }
            }
            Step::UnpackOnHost | Step::Run(_) => {
                set_contents(Contents::default());
                stock.shelf.remove(page);
                plain_step(self.order.kind)
            }
            Step::Map => {
                if self.order.kind == MoveKind::MapHost {
                    // The program can write to the slot from now on.
                    set_contents(Contents::default());
                }
                Step::End(self.to_map().map(Location::mapped))
            }
            Step::Leave => Step::End(self.taken.map(Location::unmapped)),
            Step::Restore | Step::End(_) => Step::End(self.order.from),
        };
    }

    /// Its step has failed, or the page is wanted where it was.
    pub fn turn_back(&mut self, is_needed: bool) {
        self.step = match self.order.from {
            Some(from) if self.step == Step::Restore => match from.extent.tier {
                Tier::Host => Step::End(Some(Location::unmapped(from.extent))),
                // A frame is of use only mapped, so this is tried for as long as the page lasts.
                Tier::Card if is_needed => Step::Restore,
                Tier::Card => Step::End(None),
            },
            _ if self.is_unmapped => Step::Restore,
            from => Step::End(from),
        };
    }

    /// Ends a `Run`, whether or not the kernel ran. `prefers_shelf` is told whether a packed page's
    /// slot holds the same already.
    pub fn after_kernel(
        &mut self,
        report: Option<Report>,
        stock: &mut Stock,
        prefers_shelf: impl FnOnce(bool) -> bool,
    ) {
        if let Some(staging) = &mut self.staging {
            staging.is_fresh &= report.is_none();
        }
        let (Some(slot), Step::Run(kernel)) = (self.extent_in(Tier::Host), self.step) else {
            return self.turn_back(true);
        };
        let (
            Move {
                page, kind, data, ..
            },
            kept,
        ) = (self.order, stock.contents(slot));
        let identity = report.map(|report| (data, report.fingerprint));
        self.step = match (kernel, report) {
            (Kernel::Pack, _) if kind == MoveKind::Evict => {
                let most = most_packed_bytes(data.bytes(slot.bytes));
                let packed_bytes = report.map(|it| it.packed_bytes).filter(|&it| it <= most);
                self.outgoing = Contents {
                    packed_bytes,
                    identity,
                };
                self.is_unchanged = identity.is_some() && kept.identity == identity;
                let packed = packed_bytes
                    .zip(identity)
                    .filter(|_| prefers_shelf(self.is_unchanged));
                let pieces =
                    packed.and_then(|(bytes, identity)| stock.shelf.add(page, bytes, identity));
                pieces.map_or(self.way_to_the_slot(), |it| Step::Run(Kernel::Shelve(it)))
            }
            (Kernel::Pack, _) => {
                stock.set_contents(slot, Contents { identity, ..kept });
                Step::Map
            }
            (Kernel::Shelve(_), Some(_)) => {
                // What the slot holds is of no use to this page, and must not pass for its copy.
                if !self.is_unchanged {
                    stock.set_contents(slot, Contents::default());
                }
                Step::Leave
            }
            (Kernel::Shelve(_), None) => {
                stock.shelf.remove(page);
                // The packed bytes went with the buffer, if the kernel was withdrawn.
                self.outgoing
                    .packed_bytes
                    .take_if(|_| self.staging.is_none());
                self.way_to_the_slot()
            }
            (Kernel::Unshelve(_), Some(_)) => Step::Run(Kernel::Unpack),
            (Kernel::Unpack, Some(_)) if kind == MoveKind::Fetch => Step::Map,
            (Kernel::Unpack, Some(_)) => return self.succeed(stock),
            (Kernel::Unshelve(_) | Kernel::Unpack, None) => host_step(page, stock),
        };
    }

    fn way_to_the_slot(&self) -> Step {
        match self.is_unchanged {
            true => Step::Leave,
            false => Step::Copy(Direction::Out),
        }
    }
}
