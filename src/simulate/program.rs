//! Turns a trace's records into the calls that the engine would make.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};
use ulms_core::arena::{Arena, is_decoy};
use ulms_core::epoch::enter;
use ulms_core::paging::{Access, Operation, Pager, Touch, page_bytes_for};
use ulms_core::trace::Record;
use ulms_core::tracker::{Kind, Tracker};

use super::link::Speeds;
use super::machine::{Machine, Observer};
use super::{Event, Outcome, Work};

/// Where allocations are placed: 4 TiB.
const ARENA: Range<u64> = 1 << 44..(1 << 44) + (1 << 42);

/// One of the trace's allocations, and where it is in the arena.
struct Allocation {
    bytes: u64,
    placed: Range<u64>,
}

pub struct Program {
    machine: Machine,
    page_bytes: u64,
    frames: usize,
    arena: Arena,
    tracker: Tracker,
    /// By trace address.
    allocations: BTreeMap<u64, Allocation>,
    /// The next operation's blocks, and the trace address of each.
    touches: Vec<Touch>,
    trace_addresses: Vec<u64>,
    last_step: Option<f64>,
}

impl Program {
    pub fn new(budget: u64, speeds: Speeds) -> Self {
        let page_bytes = page_bytes_for(budget);
        Self {
            machine: Machine::new(budget, page_bytes, speeds),
            page_bytes,
            frames: (budget / page_bytes) as usize,
            arena: Arena::new(ARENA, page_bytes),
            tracker: Tracker::new(),
            allocations: BTreeMap::new(),
            touches: Vec::new(),
            trace_addresses: Vec::new(),
            last_step: None,
        }
    }

    /// Like the engine, ignores what concerns no known allocation.
    pub fn apply(&mut self, record: Record<'_>, observe: Observer<'_>) -> Result<()> {
        match record {
            Record::Alloc { address, bytes } => self.allocate(address, bytes, observe)?,
            Record::Free { address } => self.free(address, observe)?,
            Record::Tensor { address, bytes } => {
                if let Some(range) = self.translate(address, bytes) {
                    self.tracker.create_tensor(range.clone(), &enter());
                    self.tell_pager(|pager| pager.block_created(range));
                }
            }
            Record::Drop { address } => {
                let start = self.translate(address, 0);
                if let Some(range) =
                    start.and_then(|start| self.tracker.drop_tensor(start.start, &enter()))
                {
                    self.tell_pager(|pager| pager.block_dropped(range));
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
                let now = self.machine.end();
                let seconds = self.last_step.replace(now).map(|last| (now - last) / 1e9);
                self.machine.outcome.step_seconds.extend(seconds);
                observe(Event::Step { time: now as u64 });
            }
            Record::Name { .. } | Record::Call { .. } => {}
            Record::Activate { .. } | Record::Deactivate { .. } => {}
        }
        Ok(())
    }

    pub fn finish(self) -> Outcome {
        let total_seconds = self.machine.end() / 1e9;
        let mut outcome = Outcome {
            total_seconds,
            ..self.machine.outcome
        };
        if outcome.step_seconds.is_empty() {
            outcome.step_seconds.push(total_seconds);
        }
        outcome
    }

    fn tell_pager(&mut self, tell: impl FnOnce(&mut Pager)) {
        self.machine.pager.as_mut().map(tell);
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
        let missing = self.largest_missing_block();
        let operation = Operation {
            kind,
            touches: &self.touches,
            access: Access::Listed,
        };
        let timing = self.machine.run(operation, stream, nanos, observe)?;
        let (start, end, stall) = (timing.start as u64, timing.end as u64, timing.stall as u64);
        observe(Event::Operation {
            work,
            start,
            end,
            stall,
            missing,
        });
        self.touches.clear();
        self.trace_addresses.clear();
        Ok(())
    }

    fn largest_missing_block(&self) -> Option<(u64, u64)> {
        let pager = self.machine.pager.as_ref()?;
        let blocks = self
            .touches
            .iter()
            .map(|touch| &touch.range)
            .zip(&self.trace_addresses);
        blocks
            .filter(|(range, _)| {
                self.arena
                    .pages_of(range)
                    .any(|page| !pager.is_resident(page))
            })
            .map(|(range, &address)| (address, range.end - range.start))
            .max_by_key(|&(_, bytes)| bytes)
    }

    fn allocate(&mut self, address: u64, bytes: u64, observe: Observer<'_>) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // The driver hands out an address again only after its release, recorded or not.
        while let Some((&start, old)) = self.allocations.range(..address + bytes).next_back()
            && start + old.bytes > address
        {
            self.free(start, observe)?;
        }
        let placed = self
            .arena
            .place(bytes)
            .context("the allocations add up to more than the limit of 4 TiB")?;
        let mut new_pages = Vec::new();
        self.arena.occupy(&placed, |page| new_pages.push(page));
        let page_count = self.arena.occupied_pages().len();
        if self.machine.pager.is_none() && page_count > self.frames {
            self.begin_paging(&new_pages, observe);
        }
        let range = placed.start..placed.start + bytes;
        self.tracker.allocate(range.clone(), &enter());
        self.allocations
            .insert(address, Allocation { bytes, placed });
        let page_bytes = self.page_bytes;
        self.tell_pager(|pager| {
            for page in new_pages {
                pager.add_page(page, false);
                pager.block_freed(page..page + page_bytes);
            }
            pager.block_created(range);
        });
        self.resize(observe);
        Ok(())
    }

    /// Starts a pager that knows only what the tracker does. `new_pages` are in address order.
    fn begin_paging(&mut self, new_pages: &[u64], observe: Observer<'_>) {
        // Work queued so far has no tickets, so it must end before anything moves.
        self.machine.synchronize(None, observe);
        let mut pager = Pager::new(self.page_bytes);
        let old_pages = self
            .arena
            .occupied_pages()
            .filter(|page| new_pages.binary_search(page).is_err());
        old_pages.for_each(|page| pager.add_page(page, true));
        self.tracker
            .for_each_dropped(ARENA, &enter(), |range| pager.block_dropped(range));
        self.machine.pager = Some(pager);
    }

    fn free(&mut self, address: u64, observe: Observer<'_>) -> Result<()> {
        let Some(Allocation { placed, .. }) = self.allocations.remove(&address) else {
            return Ok(());
        };
        // As the driver's own free does.
        self.machine.synchronize(None, observe);
        self.tracker.free(placed.start, &enter());
        self.tell_pager(|pager| pager.block_freed(placed.clone()));
        let mut unused = Vec::new();
        self.arena.vacate(&placed, |page| unused.push(page));
        unused
            .into_iter()
            .try_for_each(|page| self.machine.remove_page(page, observe))?;
        self.arena.release(placed);
        self.resize(observe);
        Ok(())
    }

    /// Follows a change in the number of pages.
    fn resize(&mut self, observe: Observer<'_>) {
        let pages = self.arena.occupied_pages().len();
        if let Some(pager) = &mut self.machine.pager {
            let (_, slots) = ulms_core::paging::slots_for(pages, self.frames, self.page_bytes);
            let slots = slots.max(pager.slots_in_use());
            self.machine
                .mover
                .packer
                .set_capacity(pager, self.frames, slots);
        } else {
            self.machine
                .note_memory(self.machine.end(), pages, 0, observe);
        }
    }
}
