//! Replacing the record of some memory by what it holds.

use std::ops::Range;

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashSet;
use ulms_core::disjoint::intersection;
use ulms_core::small_list::SmallList;
use ulms_core::tables::{Stamp, Targets};

use super::addresses::ordinal_at;
use super::foreign::{self, Foreign, Reading};
use super::operands::{MemoryKind, Operand};
use super::search::{self, Findings};
use super::{contexts, tables};
use crate::blocks;
use crate::driver::{Context, Result};

/// The state of some devices' records. Take it before waiting for the work that a reading follows,
/// so that the reading does not erase what later work has written.
pub struct Stamps(SmallList<(CUdevice, Stamp), 2>);

impl Stamps {
    pub fn of(operands: &[Operand]) -> Self {
        let addresses = operands.iter().map(|it| it.range.start);
        Self::of_devices(addresses.filter_map(tables::device_at))
    }

    pub fn of_devices(devices: impl Iterator<Item = CUdevice>) -> Self {
        let mut stamps = SmallList::default();
        for device in devices {
            if !stamps.iter().any(|&(known, _)| known == device) {
                stamps.push((device, tables::of(device).stamp()));
            }
        }
        Self(stamps)
    }

    pub fn at(&self, address: u64) -> Option<(CUdevice, Stamp)> {
        let device = tables::device_at(address)?;
        self.0.iter().copied().find(|&(known, _)| known == device)
    }
}

/// Device memory, and a context that can read it.
pub struct Readable {
    pub context: Context,
    pub range: Range<u64>,
    _foreign: Option<Reading>,
}

/// The device memory in an operand.
pub fn readable_parts(operand: &Operand) -> Result<Vec<Readable>> {
    let context_at = |address| contexts::on(ordinal_at(address).ok_or(CUDA_ERROR_INVALID_VALUE)?);
    let mut parts = Vec::new();
    let foreign = foreign::overlapping(&operand.range).into_iter();
    for foreign in foreign.filter(|foreign| foreign.kind == Foreign::Device) {
        let range = intersection(&foreign.range, &operand.range);
        let context = (foreign.context).map_or_else(|| context_at(range.start), Ok)?;
        let _foreign = Some(foreign);
        parts.push(Readable {
            context,
            range,
            _foreign,
        });
    }
    if matches!(operand.memory, MemoryKind::Paged { .. }) {
        let context = context_at(operand.range.start)?;
        blocks::for_each_allocated(&operand.range, |range| {
            parts.push(Readable {
                context,
                range,
                _foreign: None,
            })
        });
    }
    Ok(parts)
}

/// The operands are mapped, and the work that was queued before `stamps` has finished.
pub fn read_tables(operands: &[Operand], stamps: &Stamps) -> Result {
    let mut seen = FxHashSet::default();
    let operands = Vec::from_iter(operands.iter().filter(|it| seen.insert(it.range.clone())));
    let (mut findings, mut parts) = (Findings::default(), Vec::new());
    for operand in &operands {
        search::search_pinned(&operand.range, |place, address| {
            findings.add(place, address)
        });
        parts.extend(readable_parts(operand)?);
    }
    parts.sort_by_key(|part| part.context.0);
    for group in parts.chunk_by(|one, other| one.context == other.context) {
        let ranges = group.iter().map(|part| part.range.clone());
        contexts::note(group[0].context)?.with_scanner(|scanner| {
            scanner.search(ranges, &blocks::window(), |place, address| {
                findings.add(place, address)
            })
        })?;
    }
    let mut found = Vec::from_iter(findings.into_tables());
    for &(device, stamp) in stamps.0.iter() {
        let is_covered = |range: &Range<u64>| tables::device_at(range.start) == Some(device);
        // In one go, so that no launch finds the old record gone and the new one not yet there.
        let mut tables = tables::of(device);
        for operand in operands.iter().filter(|it| is_covered(&it.range)) {
            tables.clear_up_to(&operand.range, stamp);
        }
        for (range, targets) in found.extract_if(.., |(range, _)| is_covered(range)) {
            tables.add(range, Targets::Known(targets));
        }
    }
    Ok(())
}
