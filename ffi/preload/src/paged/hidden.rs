//! Keeping the record of which memory holds addresses: after copies, after kernels, and by reading.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cuda_sys_shim::cuda::*;
use rustc_hash::{FxHashMap, FxHashSet};
use ulms_core::arguments::find_addresses;
use ulms_core::disjoint::intersection;
use ulms_core::epoch;
use ulms_core::tables::{Habits, Stamp, Targets};

use super::device::{ordinal_at, owns};
use super::foreign::Foreign;
use super::reach::{Basis, Found, INDIRECT, MemoryKind, Operand, Reach};
use super::scanner::Scanner;
use super::state::State;
use crate::driver::{Context, Result, output};
use crate::work::{Source, Transfer};
use crate::{blocks, kernels};

/// A larger upload is searched on the GPU, which is a hundred times as fast but must be waited for.
const MOST_BYTES_TO_READ_AT_UPLOAD: u64 = 256 << 10;

/// Relaxed: the program orders the call that sets it before the work that depends on it.
static HAS_LATE_HOST_WRITES: AtomicBool = AtomicBool::new(false);

/// The program can make the GPU wait for the host. From now on, what pinned memory holds when work is
/// queued need not be what that work reads.
pub fn expect_late_host_writes() {
    HAS_LATE_HOST_WRITES.store(true, Relaxed);
}

pub fn has_late_host_writes() -> bool {
    HAS_LATE_HOST_WRITES.load(Relaxed)
}

/// Keeps, for each block that is pointed into, the range of those addresses.
#[derive(Default)]
struct Distinct {
    ranges: Vec<Range<u64>>,
    /// Indices into `ranges`, by the start of their block.
    blocks: FxHashMap<u64, usize>,
    /// Tables mostly point into one block many times over.
    last: (Range<u64>, usize),
}

impl Distinct {
    /// False if the address leads nowhere.
    fn add(&mut self, address: u64, state: &State) -> bool {
        if !self.last.0.contains(&address) {
            let block = match state.block_near(address, &epoch::enter()) {
                Found::Block(range, _) => range,
                Found::Unbounded => (state.foreign.at(address)).map_or(0..0, |it| it.range.clone()),
                Found::Nothing => return false,
            };
            let index = *self.blocks.entry(block.start).or_insert(self.ranges.len());
            (self.ranges).extend((index == self.ranges.len()).then_some(address..address));
            self.last = (block, index);
        }
        let range = &mut self.ranges[self.last.1];
        *range = range.start.min(address)..range.end.max(address + 1);
        true
    }
}

/// Groups the addresses that a search finds, in ascending places, by the block that holds them.
#[derive(Default)]
struct Findings {
    tables: Vec<(Range<u64>, Distinct)>,
    holder: Range<u64>,
}

impl Findings {
    fn add(&mut self, place: u64, address: u64, state: &State) {
        if !self.holder.contains(&place) {
            let Found::Block(holder, _) = state.block_at(place, &epoch::enter()) else {
                return;
            };
            self.holder = holder;
            self.tables.push((0..0, Distinct::default()));
        }
        if let Some((range, targets)) = self.tables.last_mut()
            && targets.add(address, state)
        {
            *range = if range.is_empty() {
                place..place + 8
            } else {
                range.start.min(place)..range.end.max(place + 8)
            };
        }
    }
}

/// # Safety
/// The host can read the range. Another thread may be writing it, which at worst shows a wrong address.
unsafe fn host_bytes<'a>(range: &Range<u64>) -> &'a [u8] {
    // SAFETY: the caller's.
    unsafe {
        std::slice::from_raw_parts(range.start as *const u8, (range.end - range.start) as usize)
    }
}

/// # Safety
/// As for [`host_bytes`].
unsafe fn search_host(range: &Range<u64>, position: u64, mut found: impl FnMut(u64, u64)) {
    // SAFETY: the caller's.
    let bytes = unsafe { host_bytes(range) };
    find_addresses(bytes, position, &blocks::window(), |offset, address| {
        found(range.start + offset as u64, address)
    });
}

impl State {
    /// The blocks that host memory points into, if it is read from `position`.
    ///
    /// # Safety
    /// The host can read the range.
    pub unsafe fn targets_in_host(&self, range: &Range<u64>, position: u64) -> Vec<Range<u64>> {
        let mut targets = Distinct::default();
        // SAFETY: the caller's.
        unsafe { search_host(range, position, |_, address| _ = targets.add(address, self)) };
        targets.ranges
    }

    /// Call once the driver has accepted the transfer.
    pub fn note_transfer(&mut self, transfer: &Transfer) {
        let to = &transfer.to;
        if !owns(to.start) && self.foreign.at(to.start).is_none() {
            return;
        }
        // An address that is written in parts is in no one source. Some part begins inside its word,
        // and any other changes a word that is then on record.
        let word_at = |edge: u64| (!edge.is_multiple_of(8)).then(|| edge & !7..(edge | 7) + 1);
        let last = word_at(to.end).filter(|word| self.tables.any_in(word));
        let from = transfer.source().cloned().unwrap_or_default();
        self.tables.copy(&from, to, transfer.is_dense);
        match transfer.from {
            Source::Pattern => {}
            Source::Unknown => self.tables.add(to.clone(), Targets::Unknown),
            Source::Memory(_) => self.note_upload(&from, transfer),
        }
        for word in word_at(to.start).into_iter().chain(last) {
            self.tables.add(word, Targets::Unknown);
        }
    }

    /// Records what a source holds, if it is not memory whose tables are on record.
    fn note_upload(&mut self, from: &Range<u64>, transfer: &Transfer) {
        let is_readable = match self.foreign.at(from.start).map(|foreign| foreign.kind) {
            Some(Foreign::Unbounded) => false,
            Some(Foreign::Host) => !has_late_host_writes(),
            Some(Foreign::Device) => return,
            None if from.is_empty() || owns(from.start) => return,
            // The driver knows nothing of pageable memory.
            None => {
                // SAFETY: `output` supplies the only pointer, of the attribute's width.
                output::<u32>(|kind| unsafe {
                    cuPointerGetAttribute(kind.cast(), CU_POINTER_ATTRIBUTE_MEMORY_TYPE, from.start)
                }) == Err(CUDA_ERROR_INVALID_VALUE)
            }
        };
        let (to, bytes) = (transfer.to.clone(), from.end - from.start);
        if !is_readable || !transfer.is_dense || bytes > MOST_BYTES_TO_READ_AT_UPLOAD {
            return self.tables.add(to, Targets::Unknown);
        }
        // SAFETY: host memory that the driver has accepted, in a call that has not yet returned.
        let (targets, bytes) = unsafe { (self.targets_in_host(from, to.start), host_bytes(from)) };
        self.tables.add(to.clone(), Targets::Known(targets));
        if kernels::is_any_custom() && !to.is_empty() {
            (self.tables).set_clues(to.clone(), super::clues::in_bytes(bytes, to.start));
        }
    }

    /// Records what a launch may have written, going by its kernel's habits.
    pub fn guess_writes(&mut self, reach: &Reach, habits: &Habits) {
        let has_table = reach.has_table;
        let given = || {
            reach
                .operands
                .iter()
                .filter(|it| it.basis != Basis::Suspected)
        };
        if reach.is_custom() {
            // It may begin to write addresses at any launch.
            let live = given().filter(|it| it.memory != MemoryKind::Paged { is_dropped: true });
            (self.tables).suspect(&Vec::from_iter(live.map(|it| it.range.clone())));
        }
        for holder in given().filter(|operand| habits.writes_addresses(operand.position, has_table))
        {
            let others = given().filter(|other| other.range != holder.range);
            let targets = Targets::guess(others.map(|other| other.range.clone()));
            self.tables.add(holder.range.clone(), targets);
        }
    }

    /// Reads the blocks of a launch that has finished. Returns those to which it wrote addresses.
    pub fn find_writes<'a>(&mut self, reach: &'a Reach, stamp: Stamp) -> Result<Vec<&'a Operand>> {
        let targets_of = |state: &Self, holder: &Operand| -> FxHashSet<u64> {
            let held = state
                .tables
                .overlapping(&holder.range)
                .flat_map(|(_, targets)| targets.ranges());
            let guard = &epoch::enter();
            let block = |target: &Range<u64>| {
                if let Found::Block(range, _) = state.block_near(target.start, guard) {
                    Some(range)
                } else {
                    None
                }
            };
            held.filter_map(block)
                .filter(|range| *range != holder.range)
                .map(|range| range.start)
                .collect()
        };
        let before: Vec<_> = reach
            .operands
            .iter()
            .map(|holder| targets_of(self, holder))
            .collect();
        self.read_tables(&reach.operands, stamp)?;
        if reach.is_custom() {
            self.read_clues(&reach.operands, reach)?;
        }
        let was_given = |target: &u64, is_new: bool| {
            // What a table held before proves nothing, unless the kernel was also given it directly.
            let mut givers = reach
                .operands
                .iter()
                .filter(|operand| operand.range.contains(target));
            givers.any(|giver| is_new || giver.position != INDIRECT)
        };
        let wrote = |(holder, before): &(&Operand, FxHashSet<u64>)| {
            targets_of(self, holder)
                .iter()
                .any(|target| was_given(target, !before.contains(target)))
        };
        Ok(reach
            .operands
            .iter()
            .zip(before)
            .filter(wrote)
            .map(|(holder, _)| holder)
            .collect())
    }

    /// Replaces the record of some mapped memory by what it holds. Work queued before `stamp` has finished.
    pub fn read_tables(&mut self, operands: &[Operand], stamp: Stamp) -> Result {
        let mut seen = FxHashSet::default();
        let operands: Vec<_> = operands
            .iter()
            .filter(|operand| seen.insert(operand.range.clone()))
            .collect();
        let mut findings = Findings::default();
        let mut on_devices: Vec<(Context, Range<u64>)> = Vec::new();
        for operand in operands.iter().copied() {
            let pinned = self.foreign.overlapping(&operand.range);
            for foreign in pinned.filter(|foreign| foreign.kind == Foreign::Host) {
                let part = intersection(&foreign.range, &operand.range);
                // SAFETY: pinned memory on record, which cannot be freed while the state is locked.
                unsafe {
                    search_host(&part, part.start, |place, address| {
                        findings.add(place, address, self)
                    })
                };
            }
            on_devices.extend(self.readable_parts(operand)?);
        }
        on_devices.sort_by_key(|(context, _)| context.0);
        for group in on_devices.chunk_by(|one, other| one.0 == other.0) {
            let scanner = self.scanner_in(group[0].0)?;
            let ranges = group.iter().map(|(_, range)| range.clone());
            scanner.search(ranges, &blocks::window(), |place, address| {
                findings.add(place, address, self)
            })?;
        }
        operands
            .iter()
            .for_each(|operand| self.tables.clear_up_to(&operand.range, stamp));
        for (range, targets) in findings.tables {
            self.tables.add(range, Targets::Known(targets.ranges));
        }
        Ok(())
    }

    /// Nothing was recorded while the job fitted, so the pages of that time are all read.
    pub fn find_first_tables(
        &mut self,
        anchored: &BTreeSet<u64>,
        are_others_written: bool,
    ) -> Result {
        let (mut mapped, mut unknown): (Vec<Operand>, _) = (Vec::new(), Vec::new());
        for device in self.devices.values() {
            for page in device.arena.occupied_pages() {
                let range = page..page + device.page_bytes;
                if !anchored.contains(&page) {
                    unknown.extend(are_others_written.then_some(range));
                } else if let Some(last) = mapped.last_mut().filter(|last| last.range.end == page) {
                    last.range.end = range.end;
                } else {
                    mapped.push(Operand::new(
                        range,
                        MemoryKind::Paged { is_dropped: false },
                        INDIRECT,
                    ));
                }
            }
        }
        self.read_tables(&mapped, self.tables.stamp())?;
        let foreign = self
            .foreign
            .overlapping(&(0..u64::MAX))
            .filter(|foreign| foreign.kind == Foreign::Device);
        unknown.extend(foreign.map(|foreign| foreign.range.clone()));
        unknown
            .into_iter()
            .for_each(|range| self.tables.add(range, Targets::Unknown));
        Ok(())
    }

    /// The device memory in an operand, each part with a context that can read it.
    pub fn readable_parts(&self, operand: &Operand) -> Result<Vec<(Context, Range<u64>)>> {
        let mut parts = Vec::new();
        let foreign = self.foreign.overlapping(&operand.range);
        for foreign in foreign.filter(|foreign| foreign.kind == Foreign::Device) {
            let part = intersection(&foreign.range, &operand.range);
            let context = (foreign.context).map_or_else(|| self.context_at(part.start), Ok)?;
            parts.push((context, part));
        }
        if matches!(operand.memory, MemoryKind::Paged { .. }) {
            let context = self.context_at(operand.range.start)?;
            let allocated = self.allocations.within(&operand.range);
            parts.extend(allocated.into_iter().map(|part| (context, part)));
        }
        Ok(parts)
    }

    fn context_at(&self, address: u64) -> Result<Context> {
        self.context_on(ordinal_at(address).ok_or(CUDA_ERROR_INVALID_VALUE)?)
    }

    pub fn scanner_in(&mut self, context: Context) -> Result<Scanner> {
        if let Some(scanner) = self
            .scanners
            .iter()
            .find(|scanner| scanner.context == context)
        {
            return Ok(*scanner);
        }
        Scanner::new(context).inspect(|scanner| self.scanners.push(*scanner))
    }
}
