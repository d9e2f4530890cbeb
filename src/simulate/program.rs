//! Turns a trace's records into what the library would tell its engine.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use ulms_core::arena::{Arena, is_decoy};
use ulms_core::engine::{self, Phase};
use ulms_core::epoch::enter;
use ulms_core::paging::{Access, Operation, Touch, page_bytes_for};
use ulms_core::trace::Record;
use ulms_core::tracker::{Kind, Tracker};
use ulms_settings::Size;

use super::blocks::Blocks;
use super::conditions::Conditions;
use super::machine::Machine;
use super::slices::Slices;
use super::{Age, Event, Missing, Observer, Outcome, Work};

/// Where allocations are placed: 4 TiB.
const ARENA: Range<u64> = 1 << 44..(1 << 44) + (1 << 42);

/// One of the trace's allocations, and where it is in the arena.
struct Allocation {
    bytes: u64,
    placed: Range<u64>,
}

/// A live tensor, or an allocation.
#[derive(Default)]
struct Block {
    /// How many boundaries of steps came before its first use.
    first_used: Option<usize>,
}

pub struct Program<'a> {
    conditions: &'a Conditions,
    machine: Machine,
    arena: Arena,
    tracker: Tracker,
    /// By trace address.
    allocations: BTreeMap<u64, Allocation>,
    blocks: Blocks<Block>,
    /// `None` for a trace that does not describe its card. Nor does that tell nodes from kernels.
    slices: Option<Slices>,
    /// The next operation's blocks, the trace address of each, and the pointers that led to them.
    touches: Vec<Touch>,
    trace_addresses: Vec<u64>,
    pointers: Vec<u64>,
    /// It is a graph's, and so wants whole blocks.
    is_node: bool,
}

impl<'a> Program<'a> {
    pub fn new(budget: u64, conditions: &'a Conditions) -> Self {
        let page_bytes = page_bytes_for(budget);
        Self {
            conditions,
            blocks: Blocks::default(),
            machine: Machine::new(budget, page_bytes, conditions),
            arena: Arena::new(ARENA, page_bytes),
            tracker: Tracker::new(),
            allocations: BTreeMap::new(),
            slices: None,
            touches: Vec::new(),
            trace_addresses: Vec::new(),
            pointers: Vec::new(),
            is_node: false,
        }
    }

    /// Like the engine, ignores what concerns no known allocation.
    pub fn apply(&mut self, record: Record<'_>, observe: Observer<'_>) -> Result<()> {
        self.blocks.note(record);
        match record {
            Record::Alloc { address, bytes } => self.allocate(address, bytes, observe)?,
            Record::Free { address } => self.free(address, observe),
            Record::Tensor { address, bytes } => {
                if let Some(range) = self.translate(address, bytes) {
                    self.tracker.create_tensor(range.clone(), &enter());
                    self.machine.create(range, observe);
                }
            }
            Record::Drop { address } => {
                let start = self.translate(address, 0);
                if let Some(range) =
                    start.and_then(|start| self.tracker.drop_tensor(start.start, &enter()))
                {
                    self.machine.tell(engine::Event::Dropped(range));
                }
            }
            Record::Launch {
                id,
                stream,
                nanos,
                addresses,
            } => {
                addresses
                    .iter()
                    .for_each(|&address| self.touch(address, None));
                self.run(Work::Kernel(id), stream, nanos, observe)?;
            }
            Record::Copy {
                stream,
                nanos,
                bytes,
                destination,
                source,
            } => {
                self.touch(destination, Some(bytes));
                self.touch(source, Some(bytes));
                self.run(Work::Copy, stream, nanos, observe)?;
            }
            Record::Fill {
                stream,
                nanos,
                bytes,
                destination,
            } => {
                self.touch(destination, Some(bytes));
                self.run(Work::Fill, stream, nanos, observe)?;
            }
            Record::Host { nanos } => self.machine.work(nanos, observe),
            Record::Sync { stream } => self.machine.synchronize(Some(stream), observe),
            Record::Step => {
                let totals = self.machine.totals();
                self.machine.outcome.boundaries.push(totals);
                let time = totals.time as u64;
                observe(Event::Step { time });
            }
            Record::Node => self.is_node = true,
            Record::Card { megabytes } => {
                let (budget, speed) = (self.machine.outcome.gpu_memory, megabytes as f64 * 1e6);
                self.slices = Some(Slices::new(budget, page_bytes_for(budget), speed));
            }
            Record::Name { .. } | Record::Call { .. } => {}
            Record::Link { .. } | Record::Sample { .. } => {}
            Record::Activate { .. } | Record::Deactivate { .. } => {}
        }
        Ok(())
    }

    pub fn finish(self) -> Outcome {
        Outcome {
            totals: self.machine.totals(),
            ..self.machine.outcome
        }
    }

    /// The arena's addresses for a range of the trace, cut at the end of its allocation.
    fn translate(&self, address: u64, bytes: u64) -> Option<Range<u64>> {
        let (start, allocation) = self.allocations.range(..=address).next_back()?;
        let offset =
            Some(address - start).filter(|&offset| offset < allocation.bytes && address != 0)?;
        let start = allocation.placed.start + offset;
        Some(start..start + bytes.min(allocation.bytes - offset))
    }

    /// Adds the block at `address` to the next operation, or just `bytes` from there.
    fn touch(&mut self, address: u64, bytes: Option<u64>) {
        let Some(exact) = self.translate(address, bytes.unwrap_or(0)) else {
            return;
        };
        if let Some(block) = self.tracker.resolve(exact.start, &enter()) {
            // A trace may come from the driver's own addresses. Under the engine, such a word leads nowhere.
            let is_named = bytes.is_some()
                || (block.range.start == exact.start && block.kind != Kind::Dropped);
            if !is_named && is_decoy(address, block.allocation.end - block.allocation.start) {
                return;
            }
            let range = if bytes.is_some() {
                exact.clone()
            } else {
                block.range
            };
            self.trace_addresses
                .push(address - (exact.start - range.start));
            self.pointers.push(exact.start);
            self.touches.push(Touch {
                range,
                dropped: block.kind == Kind::Dropped,
            });
        }
    }

    fn run(&mut self, work: Work, stream: u64, nanos: u64, observe: Observer<'_>) -> Result<()> {
        let kind = match work {
            Work::Kernel(id) => id,
            Work::Copy => u64::MAX,
            Work::Fill => u64::MAX - 1,
        };
        self.machine.finish_starting(&self.tracker, observe);
        let is_node = std::mem::take(&mut self.is_node);
        let is_on_card = !matches!(work, Work::Copy) || self.touches.len() == 2;
        let may_be_partial = !is_node
            && matches!(work, Work::Kernel(_))
            && self.machine.engine.phase() != Phase::Fitting;
        let access = match self.slices.as_mut().filter(|_| may_be_partial) {
            Some(slices) => slices.narrow(kind, &mut self.touches, &self.pointers),
            None => Access::Listed,
        };
        let missing = self.largest_missing_block();
        let operation = Operation {
            kind,
            touches: &self.touches,
            access,
        };
        let budget = Size(self.machine.outcome.gpu_memory);
        let timing = (self
            .machine
            .run(operation, is_on_card && !is_node, stream, nanos, observe))
        .with_context(|| format!("with a budget of {budget}"))?;
        let (start, end, stall) = (timing.start as u64, timing.end as u64, timing.stall as u64);
        if let Some(slices) = &mut self.slices {
            let is_resident = |range: &Range<u64>| self.machine.engine.is_resident(range);
            slices.learn(Duration::from_nanos(end - start), is_resident);
        }
        observe(Event::Operation {
            work,
            start,
            end,
            stall,
            across_the_link: timing.across_the_link as u64,
            missing,
        });
        self.note_uses(work);
        self.touches.clear();
        self.trace_addresses.clear();
        self.pointers.clear();
        Ok(())
    }

    /// A trace does not say what an operation writes, so it is all but the frozen blocks of a kernel.
    fn note_uses(&mut self, work: Work) {
        for (touch, address) in self.touches.iter().zip(&self.trace_addresses) {
            let mut is_frozen = false;
            if let Some((number, block)) = self.blocks.get_mut(*address) {
                (block.first_used).get_or_insert(self.machine.outcome.boundaries.len());
                is_frozen =
                    self.conditions.frozen.contains(&number) && matches!(work, Work::Kernel(_));
            }
            if !is_frozen {
                self.machine.note_write(&touch.range);
            }
        }
    }

    fn largest_missing_block(&self) -> Option<Missing> {
        let blocks = self
            .touches
            .iter()
            .map(|touch| &touch.range)
            .zip(&self.trace_addresses);
        let (address, bytes) = blocks
            .filter(|(range, _)| !self.machine.engine.is_resident(range))
            .map(|(range, &address)| (address, range.end - range.start))
            .max_by_key(|&(_, bytes)| bytes)?;
        let boundaries = self.machine.outcome.boundaries.len();
        let age = match self.blocks.get(address).and_then(|it| it.first_used) {
            None => Age::New,
            Some(_) if boundaries == 0 => Age::Unknown,
            Some(then) if then == boundaries => Age::OfThisStep,
            Some(_) => Age::Lasting,
        };
        Some(Missing {
            address,
            bytes,
            age,
        })
    }

    fn allocate(&mut self, address: u64, bytes: u64, observe: Observer<'_>) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // The driver hands out an address again only after its release, recorded or not.
        while let Some((&start, old)) = self.allocations.range(..address + bytes).next_back()
            && start + old.bytes > address
        {
            self.free(start, observe);
        }
        let placed = self
            .arena
            .place(bytes)
            .context("the allocations add up to more than the limit of 4 TiB")?;
        let range = placed.start..placed.start + bytes;
        self.machine.catch_up();
        self.machine.tell(engine::Event::Occupied(placed.clone()));
        self.machine.create(range.clone(), observe);
        self.tracker.allocate(range, &enter());
        self.allocations
            .insert(address, Allocation { bytes, placed });
        Ok(())
    }

    fn free(&mut self, address: u64, observe: Observer<'_>) {
        if let Some(Allocation { placed, .. }) = self.allocations.remove(&address) {
            self.tracker.free(placed.start, &enter());
            self.machine.free(placed.clone(), observe);
            self.arena.release(placed);
        }
    }
}
