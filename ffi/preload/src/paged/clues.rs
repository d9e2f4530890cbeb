//! Reading the start of a custom kernel's blocks closely, for offsets and disguised addresses.

use std::ops::Range;

use ulms_core::epoch::enter;
use ulms_core::reach::Clues;

use super::operands::{INDIRECT, MemoryKind, Operand, Reach, block_at};
use super::reading::{Readable, Stamps, readable_parts};
use super::{addresses, contexts, replays, tables};
use crate::blocks::{self, TRACKER};
use crate::driver::Result;
use crate::work::Work;

/// How much is read after a pointer: at first, and where clues have been found.
const HEAD_BYTES: u64 = 32 << 10;
const TABLE_BYTES: u64 = 1 << 20;

pub fn in_bytes(bytes: &[u8], position: u64) -> Option<Clues> {
    let ours = addresses::addresses();
    let window = blocks::window();
    let addresses = ours.start.max(window.start)..ours.end.min(window.end);
    Clues::read(bytes, position, &addresses, &TRACKER, &enter())
}

/// Adds the blocks that the clues on record lead to.
pub fn follow_clues(work: &Work, reach: &mut Reach) {
    let guard = &enter();
    let mut found = Vec::new();
    for words in &reach.custom {
        let bases = Vec::from_iter(words.iter().map(|&(_, address)| address));
        let is_given = |operand: &&Operand| {
            matches!(work, Work::Launch(_)) || bases.iter().any(|it| operand.range.contains(it))
        };
        for operand in reach.live().filter(is_given) {
            let record = tables::at(operand.range.start);
            for clues in record.iter().flat_map(|it| it.clues_in(&operand.range)) {
                if clues.has_disguised_addresses() {
                    let custom = work.kernels().iter().filter(|kernel| kernel.is_custom);
                    custom.for_each(|it| it.doubt("it is given packed or tagged pointers"));
                }
                let add =
                    |block: ulms_core::tracker::Block| found.push((block.range, operand.position));
                clues.follow(&TRACKER, &bases, guard, add);
            }
        }
    }
    let mut seen = rustc_hash::FxHashSet::default();
    if !found.is_empty() {
        seen.extend(reach.operands.iter().map(|it| it.range.clone()));
    }
    for (range, position) in found {
        if seen.insert(range.clone()) {
            let found = block_at(range.start, guard);
            match work {
                Work::Graph(_) => reach.add(replays::widened(found), INDIRECT),
                _ => reach.add(found, INDIRECT),
            }
            if !reach.with_clues.contains(&position) {
                reach.with_clues.push(position);
            }
        }
    }
}

/// Replaces the clues of some of the blocks in `reach`, which are mapped and at rest.
pub fn read_clues(operands: &[Operand], reach: &Reach, stamps: &Stamps) -> Result {
    for operand in operands.iter().filter(|it| it.memory != MemoryKind::Host) {
        let pointers = reach.custom.iter().flatten().map(|&(_, address)| address);
        let mut starts = Vec::from_iter(pointers.filter(|it| operand.range.contains(it)));
        starts.sort_unstable();
        starts.dedup();
        starts.extend(starts.is_empty().then_some(operand.range.start));
        let most = match reach.with_clues.contains(&operand.position) {
            true => TABLE_BYTES,
            false => HEAD_BYTES,
        };
        let ends = starts.iter().skip(1).chain([&operand.range.end]);
        for (&start, &end) in starts.iter().zip(ends) {
            read_clues_in(start..end.min(start + most), operand.memory, stamps)?;
        }
    }
    Ok(())
}

fn read_clues_in(range: Range<u64>, memory: MemoryKind, stamps: &Stamps) -> Result {
    for Readable { context, range, .. } in &readable_parts(&Operand::new(range, memory, INDIRECT))?
    {
        let bytes = contexts::note(*context)?.with_scanner(|scanner| scanner.download(range))?;
        let clues = in_bytes(&bytes, range.start);
        if let Some((device, stamp)) = stamps.at(range.start) {
            tables::of(device).set_clues(range.clone(), clues, stamp);
        }
    }
    Ok(())
}
