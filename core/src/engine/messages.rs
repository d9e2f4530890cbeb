//! What an executor and the engine say to each other. A move goes by the address of its page.

use alloc::vec::Vec;
use core::ops::Range;
use core::time::Duration;

use crate::paging::{Extent, Operation, Sectors, Ticket, Tier};

/// Something that has happened.
#[derive(Clone, Debug)]
pub enum Event<'a> {
    /// An allocation needs memory under these addresses. See [`Engine::has_enough`](super::Engine::has_enough).
    Occupied(Range<u64>),
    /// It no longer does. While the job fits, no queued work may touch them.
    Vacated(Range<u64>),
    /// The program has been promised these bytes, for which it has yet to choose addresses.
    Promised(u64),
    /// Undoes one promise.
    Unpromised(u64),
    /// Memory that is not paged has taken these bytes of the budget.
    Charged(u64),
    /// It has given them back.
    Refunded(u64),
    /// The card has room for this many bytes of frames. Those beyond it go as far as the grant stands in.
    Limited(u64),
    /// It may take this much more off the card, when it needs to.
    Granted(Grant),
    /// An extent of one page is now the engine's to use.
    Stocked(Extent),
    /// It is time to give back the memory that no allocation needs.
    Tidy,

    /// A tensor or an allocation is born.
    Created(Range<u64>),
    /// So many tensors were born in resident pages while the job fitted, and not reported one by one.
    CreatedInPlace(u64),
    /// The framework has dropped a tensor.
    Dropped(Range<u64>),
    /// A graph's replay has no more use for these bytes. The next will use them again, unreported.
    Spent(Range<u64>),
    /// An allocation is dead.
    Freed(Range<u64>),
    /// These addresses must stay mapped. Anchors are counted.
    Anchored(Range<u64>),
    /// Undoes one anchor.
    Unanchored(Range<u64>),

    /// A launch has latched the pages of a listed operation. Those latches are now the engine's.
    Started(Operation<'a>, Position),
    /// An admitted operation is being queued.
    Queued(Ticket, Position),
    /// A submitted operation needs its pages no longer, and is not queued.
    Cancelled(Ticket),
    /// A waiting operation is to use pages from their slots rather than wait for other operations.
    Expedited(Ticket),
    /// An admitted operation waits for other processes, so it may run for any time.
    OpenEnded(Ticket),
    /// A lane's operations have finished, up to this one.
    Finished(Position),

    /// The last command for this move has succeeded, or has failed and left all as it was.
    Done {
        /// The move's page; the first, for a mapping of several.
        page: u64,
        /// Which of the two.
        succeeded: bool,
    },
    /// The answer to [`Command::Run`].
    Ran {
        /// The move's page.
        page: u64,
        /// `None` if the kernel has touched nothing.
        report: Option<Report>,
        /// It is still queued, though it will not touch the page. [`Event::BufferFreed`] follows.
        is_withdrawn: bool,
    },
    /// The withdrawn kernel of this staging buffer has left the GPU.
    BufferFreed(usize),
    /// The packing kernels can run on this many staging buffers. With none, none is still queued.
    BuffersLoaded(usize),
    /// Ends a [`Command::Grow`] or a [`Command::Release`] of this tier, after a `Stocked` for each
    /// extent that it left.
    StockChanged(Tier),

    /// All work and all blocks are reported from now on. Earlier work may still be running.
    PagingBegan,
    /// That work has finished.
    EarlierWorkFinished,
    /// Nothing more is reported. Only valid when [`Engine::can_end_paging`](super::Engine::can_end_paging).
    PagingEnded,
    /// Since the last such event.
    TimePassed(Duration),
}

/// Something to do. Each one that names a page is answered, and its move waits until then.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// Make the page's address lead nowhere.
    Unmap(u64),
    /// Map these extents one after the other, from this page on; all of them or none.
    Map(u64, Vec<Extent>),
    /// Queue a copy over the link. Those of one direction end in order.
    Copy(Copy),
    /// Queue a packing kernel.
    Run(Run),
    /// Move a page with the host's own processor. These may end in any order.
    Carry(Carry),
    /// Get up to this many bytes of extents of a tier off the card. They are within the grant.
    Grow(Tier, u64),
    /// Grant up to this many bytes more of the host, if it can spare them. It need not be answered.
    Ask(u64),
    /// Take back this much of the grant.
    Forgo(Grant),
    /// Give an extent back to the driver.
    Release(Extent),
    /// A submitted operation has its pages, and may be queued.
    Admit(Ticket),
    /// It cannot have them, and is to be cancelled. See [`Engine::refusal`](super::Engine::refusal).
    Refuse(Ticket),
    /// This device has not needed paging for a while, so end it if all devices can.
    EndPaging {
        /// Even if only the live data fits.
        allows_gaps: bool,
    },
}

/// An operation's place in a *lane*, whose operations finish in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// Any number that no other lane of the device has.
    pub lane: u64,
    /// It rises with each operation.
    pub number: u64,
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the device.
    In,
    /// To the host.
    Out,
}

/// The memory off the card that an engine may count on, whether or not it has taken it yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Bytes of the bank and of slots together.
    pub host: u64,
    /// Bytes of the disk.
    pub disk: u64,
}

/// Why an operation cannot have its pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// The data no longer packs into the grant.
    Grant,
    /// More must be mapped at once than the card and the host's grant hold.
    Mapping,
    /// The host would not give what was granted.
    Host,
    /// Nor would the disk.
    Disk,
}

/// A copy over the link. The pieces of each side follow each other, and have the same size in all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Copy {
    /// The move's page.
    pub page: u64,
    /// Which side is written.
    pub direction: Direction,
    /// Parts of the page's frame, of a staging buffer or of the shelf.
    pub on_card: Vec<Extent>,
    /// Parts of its slot or of the bank.
    pub on_host: Vec<Extent>,
}

impl Copy {
    /// Pieces of equal size, on the card and on the host.
    pub fn runs(&self) -> impl Iterator<Item = [Extent; 2]> {
        let mut sides = [&self.on_card, &self.on_host].map(|it| it.iter().copied());
        let mut rest = sides.each_mut().map(Iterator::next);
        core::iter::from_fn(move || {
            let both = [rest[0]?, rest[1]?];
            let bytes = both[0].bytes.min(both[1].bytes);
            rest = [0, 1].map(|side| match both[side] {
                piece if piece.bytes > bytes => Some(piece.part(bytes..piece.bytes)),
                _ => sides[side].next(),
            });
            Some(both.map(|it| it.part(0..bytes)))
        })
    }

    /// The size of each side.
    pub fn bytes(&self) -> u64 {
        self.on_card.iter().map(|it| it.bytes).sum()
    }
}

/// A move of a stored page that needs no kernel, and no memory of the engine's between its two ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Carry {
    /// The move's page.
    pub page: u64,
    /// Pieces of one tier, which follow each other.
    pub from: Vec<Extent>,
    /// Likewise.
    pub to: Vec<Extent>,
    /// If so, `from` is packed and stands for these sectors, and `to` has a piece for each run of them.
    pub unpacks: Option<Sectors>,
}

/// What a packing kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// From a page into a staging buffer.
    Pack,
    /// The other way.
    Unpack,
    /// From a staging buffer to two pieces of the shelf. The second may be empty.
    Shelve([Extent; 2]),
    /// The other way.
    Unshelve([Extent; 2]),
}

/// A frame that is lent to a staging buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Staging {
    /// The buffer's index.
    pub buffer: usize,
    /// Its memory.
    pub frame: Extent,
    /// No kernel has done its work there since the frame was lent.
    pub is_fresh: bool,
}

/// A launch of a packing kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The move's page.
    pub page: u64,
    /// Which kernel.
    pub kernel: Kernel,
    /// Where the packed bytes are, or go.
    pub staging: Staging,
    /// Where the plain ones are, or go.
    pub plain: Extent,
    /// Their sectors.
    pub data: Sectors,
}

/// Equal only for equal data.
pub type Fingerprint = [u64; 4];

/// What a kernel has to say. Only packing fills it in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The size of the packed page.
    pub packed_bytes: u64,
    /// That of the plain one.
    pub fingerprint: Fingerprint,
}
