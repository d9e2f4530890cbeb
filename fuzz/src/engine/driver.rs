//! A model of the driver: extents with contents, a page table, and copies and kernels that end later.
//! It checks each command before it obeys.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use ulms_core::engine::{Command, Copy, Direction, Event, Kernel, Parts, Piece, Report, Run};
use ulms_core::paging::{Extent, Sectors, Tier};

pub const PAGE: u64 = 1024;
pub const SECTOR: u64 = PAGE / 64;

/// Each sector holds the number of the operation that wrote it, or zero for garbage.
type Values = [u32; 64];

#[derive(Clone, Copy)]
enum Contents {
    Plain(Values),
    /// With the size that the kernel reported.
    Packed(Values, u64),
    /// A slot that has the first so many bytes of a packed page.
    Spilled(Values, u64),
    /// A frame of the shelf.
    Pieces,
}

#[derive(Default)]
pub struct Driver {
    extents: HashMap<Extent, Contents>,
    /// What each piece on the shelf is a part of, until it is overwritten.
    pieces: Vec<(Piece, Values, u64)>,
    made: u64,
    mapped: BTreeMap<u64, Extent>,
    copies: [VecDeque<Copy>; 2],
    kernels: Vec<Run>,
    withdrawn: Vec<Run>,
    pins: Vec<u64>,
    /// For the engine to be told.
    pub answers: Vec<Event<'static>>,
}

fn only(values: Values, data: Sectors) -> Values {
    std::array::from_fn(|sector| values[sector] * u32::from(data.0 >> sector & 1 != 0))
}

fn pieces_of(run: &Run) -> Vec<Piece> {
    match run.kernel {
        Kernel::Shelve(pieces) | Kernel::Unshelve(pieces) => {
            pieces.into_iter().filter(|it| it.bytes > 0).collect()
        }
        Kernel::Pack | Kernel::Unpack => Vec::new(),
    }
}

impl Driver {
    /// The packed page that a piece is still a part of.
    fn read_piece(&self, piece: Piece) -> (Values, u64) {
        assert!(matches!(self.extents[&piece.frame], Contents::Pieces));
        let found = self.pieces.iter().find(|(it, ..)| *it == piece);
        found
            .map(|&(_, values, bytes)| (values, bytes))
            .expect("a whole piece")
    }

    fn write_piece(&mut self, piece: Piece, values: Values, bytes: u64) {
        assert!(piece.offset + piece.bytes <= PAGE && piece.frame.tier == Tier::Card);
        assert!(!self.mapped.values().any(|it| *it == piece.frame));
        let was_shelf = matches!(
            self.extents.insert(piece.frame, Contents::Pieces),
            Some(Contents::Pieces)
        );
        self.pieces.retain(|(it, ..)| {
            let is_apart =
                it.offset + it.bytes <= piece.offset || piece.offset + piece.bytes <= it.offset;
            it.frame != piece.frame || (was_shelf && is_apart)
        });
        self.pieces.push((piece, values, bytes));
    }

    pub fn create(&mut self, tier: Tier) -> Event<'static> {
        self.made += 1;
        let (start, bytes) = (self.made * PAGE, PAGE);
        let extent = Extent { tier, start, bytes };
        self.extents.insert(extent, Contents::Plain([0; 64]));
        Event::Stocked(extent)
    }

    pub fn bytes(&self, tier: Tier) -> u64 {
        self.extents.keys().filter(|it| it.tier == tier).count() as u64 * PAGE
    }

    pub fn mapped_pages(&self) -> impl Iterator<Item = u64> {
        self.mapped.keys().copied()
    }

    /// A sector as a kernel sees it; `None` if that faults.
    pub fn sector(&mut self, address: u64) -> Option<&mut u32> {
        let extent = self.mapped.get(&(address - address % PAGE))?;
        match self.extents.get_mut(extent) {
            Some(Contents::Plain(values)) => Some(&mut values[(address % PAGE / SECTOR) as usize]),
            _ => panic!("{address} leads to a packed or released extent"),
        }
    }

    /// Nothing may be mapped to an extent that a command uses, and no other command may have it.
    fn assert_unused(&self, extent: Extent) {
        let copied = self
            .copies
            .iter()
            .flatten()
            .flat_map(|it| [it.frame, it.slot]);
        let run = (self.kernels.iter()).flat_map(|it| [it.plain, it.staging.frame]);
        let shelved = self.kernels.iter().flat_map(pieces_of).map(|it| it.frame);
        let set_aside = self.withdrawn.iter().map(|it| it.staging.frame);
        let mut used = copied
            .chain(run)
            .chain(shelved)
            .chain(set_aside)
            .chain(self.mapped.values().copied());
        assert!(
            self.extents.contains_key(&extent),
            "{extent:?} does not exist"
        );
        assert!(!used.any(|it| it == extent), "{extent:?} is in use");
    }

    fn answer(&mut self, page: u64, succeeded: bool) {
        self.answers.push(Event::Done { page, succeeded });
    }

    pub fn obey(&mut self, command: Command, succeeds: bool) {
        match command {
            Command::Unmap(page) => {
                assert!(self.mapped.contains_key(&page), "{page} is not mapped");
                self.mapped.retain(|&other, _| other != page || !succeeds);
                self.answer(page, succeeds);
            }
            Command::Map(start, extents) => {
                for (page, extent) in (start..).step_by(PAGE as usize).zip(extents) {
                    self.assert_unused(extent);
                    assert!(!self.mapped.contains_key(&page), "{page} is mapped");
                    if succeeds {
                        self.mapped.insert(page, extent);
                        // A frame that served as a buffer holds garbage.
                        let values = self.plain(extent).unwrap_or([0; 64]);
                        self.extents.insert(extent, Contents::Plain(values));
                    }
                }
                self.answer(start, succeeds);
            }
            Command::Copy(copy) => {
                if !matches!(copy.parts, Parts::Piece(_)) {
                    self.assert_unused(copy.frame);
                }
                self.assert_unused(copy.slot);
                assert_eq!((copy.frame.tier, copy.slot.tier), (Tier::Card, Tier::Host));
                self.copies[copy.direction as usize].push_back(copy);
            }
            Command::Run(run) => {
                self.assert_unused(run.plain);
                self.assert_unused(run.staging.frame);
                let mut others = self.kernels.iter().chain(&self.withdrawn);
                assert!(others.all(|it| it.staging.buffer != run.staging.buffer));
                self.kernels.push(run);
            }
            Command::Unpack {
                page,
                slot,
                packed_bytes,
                data,
            } => {
                self.assert_unused(slot);
                assert!(
                    matches!(self.extents[&slot], Contents::Packed(_, it) if it == packed_bytes)
                );
                if succeeds {
                    self.unpack(slot, slot, data);
                }
                self.answer(page, succeeds);
            }
            Command::Pin(bytes) => self.pins.push(bytes),
            Command::Release(extent) => {
                self.assert_unused(extent);
                self.extents
                    .retain(|&other, _| other != extent || !succeeds);
                self.answers
                    .extend((!succeeds).then_some(Event::Stocked(extent)));
                self.answers.push(Event::StockChanged);
            }
            Command::Admit(_) | Command::EndPaging { .. } => {}
        }
    }

    fn plain(&self, extent: Extent) -> Option<Values> {
        match self.extents[&extent] {
            Contents::Plain(values) => Some(values),
            _ => None,
        }
    }

    fn unpack(&mut self, from: Extent, to: Extent, data: Sectors) {
        let Contents::Packed(values, _) = self.extents[&from] else {
            panic!("{from:?} is not packed");
        };
        self.extents.insert(to, Contents::Plain(only(values, data)));
    }

    /// Lets one of the things under way end, well unless `luck` is bad. False if there is none.
    pub fn end_one(&mut self, first: u8, luck: u8) -> bool {
        (0..5).any(|offset| {
            match (first % 5 + offset) % 5 {
                way @ 0..2 => {
                    (self.copies[way as usize].pop_front()).map(|it| self.end_copy(it, luck != 0))
                }
                2 => self.kernels.pop().map(|run| self.end_kernel(run, luck)),
                3 => (self.withdrawn.pop())
                    .map(|it| self.answers.push(Event::BufferFreed(it.staging.buffer))),
                _ => self.pins.pop().map(|bytes| {
                    for _ in 0..(bytes / PAGE).min(u64::from(luck % 3)) {
                        let stocked = self.create(Tier::Host);
                        self.answers.push(stocked);
                    }
                    self.answers.push(Event::StockChanged);
                }),
            }
            .is_some()
        })
    }

    fn end_copy(&mut self, copy: Copy, succeeds: bool) {
        let (to, from) = match copy.direction {
            Direction::In => (copy.frame, copy.slot),
            Direction::Out => (copy.slot, copy.frame),
        };
        let contents = match (copy.parts, self.extents[&from]) {
            (Parts::Plain(data), Contents::Plain(values)) => Contents::Plain(only(values, data)),
            (Parts::Packed(bytes), packed @ Contents::Packed(_, size)) if bytes == size => packed,
            (Parts::Plain(Sectors(0)), _) => Contents::Plain([0; 64]),
            (Parts::Piece(piece), _) => {
                let (values, bytes) = self.read_piece(piece);
                let follows = matches!(self.extents[&to], Contents::Spilled(it, end) if (it, end) == (values, piece.start));
                assert!(piece.start == 0 || follows);
                match piece.start + piece.bytes {
                    end if end == bytes => Contents::Packed(values, bytes),
                    end => Contents::Spilled(values, end),
                }
            }
            _ => panic!("{copy:?} mistakes what it copies"),
        };
        self.extents.insert(
            to,
            if succeeds {
                contents
            } else {
                Contents::Plain([0; 64])
            },
        );
        self.answer(copy.page, succeeds);
    }

    fn end_kernel(&mut self, run: Run, luck: u8) {
        let report = (luck > 1).then(|| match run.kernel {
            Kernel::Unpack => {
                self.unpack(run.staging.frame, run.plain, run.data);
                Report::default()
            }
            Kernel::Shelve(pieces) => {
                let Contents::Packed(values, bytes) = self.extents[&run.staging.frame] else {
                    panic!("{run:?} has nothing packed");
                };
                assert_eq!(
                    pieces.map(|it| it.start + it.bytes),
                    [pieces[1].start, bytes]
                );
                (pieces_of(&run).into_iter()).for_each(|it| self.write_piece(it, values, bytes));
                Report::default()
            }
            Kernel::Unshelve(_) => {
                let wholes =
                    Vec::from_iter(pieces_of(&run).into_iter().map(|it| self.read_piece(it)));
                assert!(wholes.iter().all(|it| *it == wholes[0]));
                (self.extents).insert(
                    run.staging.frame,
                    Contents::Packed(wholes[0].0, wholes[0].1),
                );
                Report::default()
            }
            Kernel::Pack => {
                let values = only(self.plain(run.plain).expect("a plain page"), run.data);
                let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(values);
                let packed_bytes = run.data.bytes(PAGE) * (1 + hash % 3) / 3;
                (self.extents).insert(run.staging.frame, Contents::Packed(values, packed_bytes));
                let fingerprint = [hash; 4];
                Report {
                    packed_bytes,
                    fingerprint,
                }
            }
        });
        let (page, is_withdrawn) = (run.page, luck == 1);
        self.withdrawn.extend(is_withdrawn.then_some(run));
        self.answers.push(Event::Ran {
            page,
            report,
            is_withdrawn,
        });
    }
}
