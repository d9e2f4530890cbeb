//! The blocks that a piece of work can reach: those that it names, and those that they point to.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;
use ulms_core::epoch::{self, Guard};
use ulms_core::reach::{block_after, for_each_neighbour};
use ulms_core::small_list::SmallList;
use ulms_core::tables::{Position, Targets};
use ulms_core::tracker::Kind;

use super::device::{ordinal_at, owns};
use super::foreign::{Foreign, ForeignRange};
use super::state::State;
use crate::batches;
use crate::blocks::TRACKER;
use crate::driver::Context;
use crate::factor;
use crate::hints::HINTS;
use crate::kernels::Kernel;
use crate::statistics::counters;
use crate::work::{Graph, Launch, Transfer, Work};

/// The position of every block that is reached through a table.
pub const INDIRECT: Position = 0;
/// That of a module's variables, and of everything in a graph.
const IMPLIED: Position = 1;
pub const FIRST_ARGUMENT: Position = 2;

/// Pinned host memory is read at each launch that names it, up to this size.
const MOST_HOST_BYTES_TO_READ: u64 = 64 << 20;

/// Blocks that are only suspected are held while they take no more than this share of the budget.
const BUDGETS_PER_SUSPECTED_BYTE: u64 = 16;
const MOST_OPERANDS_WITH_SUSPECTS: usize = 64;

/// What an operand lies in. `Host` and `Device` are foreign memory, which is never paged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MemoryKind {
    Paged { is_dropped: bool },
    Host,
    Device,
}

#[derive(Clone)]
pub struct Operand {
    pub range: Range<u64>,
    pub memory: MemoryKind,
    pub position: Position,
    pub is_table: bool,
    pub basis: Basis,
}

/// How sure it is that the work was given a block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Basis {
    Seen,
    /// By the habits of the kernel that wrote a table.
    Guessed,
    /// Only because a custom kernel once had it together with another operand.
    Suspected,
}

#[derive(Default)]
pub struct Reach {
    pub operands: SmallList<Operand, 16>,
    /// Tables that must be read before the work can run.
    pub unread: Vec<Operand>,
    /// Some operand is a table.
    pub has_table: bool,
    /// It may touch more than `operands`.
    pub is_unbounded: bool,
    /// For each custom kernel in the work, its pointers and their positions.
    pub custom: Vec<Vec<(Position, u64)>>,
    /// The positions whose clues have led to a block.
    pub with_clues: Vec<Position>,
    suspected_bytes: u64,
}

impl Operand {
    pub fn new(range: Range<u64>, memory: MemoryKind, position: Position) -> Self {
        Self {
            range,
            memory,
            position,
            is_table: false,
            basis: Basis::Seen,
        }
    }
}

/// What an address leads to.
pub enum Found {
    Block(Range<u64>, MemoryKind),
    Unbounded,
    Nothing,
}

impl Reach {
    /// The operands that the framework has not dropped. Stale bytes in arguments often point to the others.
    pub fn live(&self) -> impl Iterator<Item = &Operand> + Clone {
        self.operands
            .iter()
            .filter(|operand| operand.memory != MemoryKind::Paged { is_dropped: true })
    }

    /// A kernel's operands, and then the blocks that the framework has activated for it, if any.
    /// Those are only hints, so they may not take the kernel past half of the budget.
    pub fn with_activated_blocks(&self, work: &Work) -> Option<Vec<Operand>> {
        if !matches!(work, Work::Launch(_)) || !factor::framework_activates() {
            return None;
        }
        let length = |range: &Range<u64>| range.end - range.start;
        let named: u64 = self.operands.iter().map(|it| length(&it.range)).sum();
        let mut room = (counters().budget_bytes.load(Relaxed) / 2).saturating_sub(named);
        let (mut operands, guard) = (self.operands.to_vec(), &epoch::enter());
        HINTS.take(
            |_| true,
            guard,
            |hint, _| {
                let is_named = (self.operands.iter())
                    .any(|it| it.range.start <= hint.start && hint.end <= it.range.end);
                if let Some(block) = TRACKER.resolve(hint.start, guard)
                    && owns(hint.start)
                    && block.kind != Kind::Dropped
                    && !is_named
                    && let range = (hint.start..hint.end.min(block.range.end))
                    && let Some(left) = room.checked_sub(length(&range))
                {
                    room = left;
                    operands.push(Operand::new(
                        range,
                        MemoryKind::Paged { is_dropped: false },
                        IMPLIED,
                    ));
                }
            },
        );
        Some(operands)
    }

    /// A copy moves addresses without following them.
    pub fn add_transfers(&mut self, transfers: &[Transfer]) {
        let guard = &epoch::enter();
        for range in transfers.iter().flat_map(Transfer::ranges) {
            // The driver refuses a copy that runs past its allocation, and absurd ones must cost nothing.
            if let Some(block) = TRACKER
                .resolve(range.start, guard)
                .filter(|_| owns(range.start))
            {
                let memory = MemoryKind::Paged {
                    is_dropped: block.kind == Kind::Dropped,
                };
                let end = range.end.min(block.allocation.end);
                self.add(Found::Block(range.start..end, memory), IMPLIED);
            }
        }
    }

    pub fn is_custom(&self) -> bool {
        !self.custom.is_empty()
    }

    #[inline]
    pub fn add(&mut self, found: Found, position: Position) {
        match found {
            Found::Block(range, memory) => {
                self.operands.push(Operand::new(range, memory, position))
            }
            Found::Unbounded => self.is_unbounded = true,
            Found::Nothing => {}
        }
    }

    fn remove_repeats(&mut self) {
        let mut seen = FxHashSet::default();
        self.operands = self
            .operands
            .iter()
            .filter(|operand| seen.insert(operand.range.clone()))
            .cloned()
            .collect();
    }
}

impl fmt::Display for Reach {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_unbounded {
            return write!(formatter, "may reach anything");
        }
        write!(formatter, "reaches")?;
        self.operands.iter().try_for_each(
            |Operand {
                 range,
                 memory,
                 position,
                 is_table,
                 ..
             }| {
                let notes = [
                    (*position == INDIRECT, ",indirect"),
                    (*is_table, ",table"),
                    (
                        *memory == MemoryKind::Paged { is_dropped: true },
                        ",dropped",
                    ),
                ];
                write!(formatter, " {:x}+{}", range.start, range.end - range.start)?;
                notes
                    .iter()
                    .filter(|(applies, _)| *applies)
                    .try_for_each(|(_, note)| formatter.write_str(note))
            },
        )
    }
}

impl State {
    #[inline]
    pub fn block_at(&self, address: u64, guard: &Guard) -> Found {
        let is_ours = owns(address);
        let foreign = if is_ours && !self.allocations.has_reservations {
            None
        } else {
            self.foreign.at(address)
        };
        match foreign {
            Some(ForeignRange {
                kind: Foreign::Unbounded,
                ..
            }) => Found::Unbounded,
            // A tensor in a reservation may lie partly in memory that no longer pages.
            _ if is_ours => TRACKER
                .resolve(address, guard)
                .map_or(Found::Nothing, |block| {
                    Found::Block(
                        block.range,
                        MemoryKind::Paged {
                            is_dropped: block.kind == Kind::Dropped,
                        },
                    )
                }),
            Some(ForeignRange {
                kind: Foreign::Host,
                range,
                ..
            }) => Found::Block(range.clone(), MemoryKind::Host),
            Some(ForeignRange { range, .. }) => Found::Block(range.clone(), MemoryKind::Device),
            None => Found::Nothing,
        }
    }

    /// Like [`State::block_at`], but an address that is in no block may be the end of one, or lie
    /// before one, as with an array that is indexed from 1.
    #[inline]
    pub fn block_near(&self, address: u64, guard: &Guard) -> Found {
        match self.block_at(address, guard) {
            Found::Nothing if owns(address) => block_after(&TRACKER, address, guard)
                .map_or(Found::Nothing, |near| {
                    self.block_at(near.range.start, guard)
                }),
            found => found,
        }
    }

    /// Overwrites `reach`, which is too large to be worth returning.
    pub fn find_reach(&mut self, work: &Work, context: Context, reach: &mut Reach) {
        reach.operands.clear();
        reach.unread.clear();
        reach.custom.clear();
        reach.with_clues.clear();
        (reach.has_table, reach.is_unbounded, reach.suspected_bytes) = (false, false, 0);
        match work {
            Work::Transfers(transfers) => return reach.add_transfers(transfers),
            Work::Unbounded => reach.is_unbounded = true,
            Work::Launch(launch) => self.add_launch(launch, context, reach),
            Work::Graph(graph) => self.add_graph(graph, context, reach),
        }
        if reach.is_custom() {
            self.follow_clues(work, reach);
        }
        reach.is_unbounded |= work.kernels().iter().any(|kernel| kernel.is_doubted());
        let may_be_table = |operand: &Operand| {
            operand.memory == MemoryKind::Host || self.tables.any_in(&operand.range)
        };
        if cfg!(feature = "unprotected") {
            reach.is_unbounded = false;
        } else if reach.is_custom() || reach.operands.iter().any(may_be_table) {
            self.follow_tables(reach);
            reach.has_table = reach.operands.iter().any(|operand| operand.is_table);
        }
    }

    fn add_launch(&mut self, launch: &Launch, context: Context, reach: &mut Reach) {
        let guard = epoch::enter();
        for word in launch.words.iter() {
            reach.add(
                self.block_near(word.address, &guard),
                FIRST_ARGUMENT + word.position,
            );
        }
        let mut add_implied = |position, address| match self.block_at(address, &guard) {
            Found::Block(range, _) if reach.operands.iter().any(|it| it.range == range) => {}
            found => reach.add(found, position),
        };
        launch.for_each_implied(false, |word, address| {
            add_implied(FIRST_ARGUMENT + word, address)
        });
        batches::for_each_further_block(|address| add_implied(IMPLIED, address));
        if launch.kernel.is_custom {
            let words = launch.words.iter();
            let words = words.map(|word| (FIRST_ARGUMENT + word.position, word.address));
            self.add_custom(words.collect(), &launch.pointers, reach);
        }
        drop(guard);
        self.add_variables(&launch.kernel, context, reach);
    }

    fn add_custom(&self, words: Vec<(Position, u64)>, pointers: &[u64], reach: &mut Reach) {
        // Such memory is the device's heap, a graphics API's or the host's, and may hold tables.
        let is_unknown = |&pointer: &u64| !owns(pointer) && self.foreign.at(pointer).is_none();
        reach.is_unbounded |= pointers.iter().any(is_unknown);
        reach.custom.push(words);
    }

    /// The tensors of the time of capture are long gone, so a graph reaches whole allocations.
    fn add_graph(&mut self, graph: &Graph, context: Context, reach: &mut Reach) {
        let guard = epoch::enter();
        for address in graph.nodes.all_addresses() {
            let found = match self.block_near(address, &guard) {
                Found::Block(range, MemoryKind::Paged { .. }) => Found::Block(
                    TRACKER.allocation_at(range.start, &guard).unwrap_or(range),
                    MemoryKind::Paged { is_dropped: false },
                ),
                other => other,
            };
            reach.add(found, IMPLIED);
        }
        for (words, pointers) in &graph.nodes.custom {
            let words = words.iter().map(|&address| (IMPLIED, address));
            self.add_custom(words.collect(), pointers, reach);
        }
        // A copy from pageable memory may bring in a table that we have no way to read safely.
        let is_unseen =
            |range: &Range<u64>| matches!(self.block_at(range.start, &guard), Found::Nothing);
        let mut sources = graph.nodes.transfers.iter().filter_map(Transfer::source);
        reach.is_unbounded |= graph.nodes.is_unbounded || sources.any(is_unseen);
        drop(guard);
        graph
            .nodes
            .kernels
            .iter()
            .for_each(|kernel| self.add_variables(kernel, context, reach));
        reach.remove_repeats();
    }

    fn add_variables(&mut self, kernel: &Kernel, context: Context, reach: &mut Reach) {
        let module = kernel.module.as_ref();
        if module.is_some_and(|module| module.has_no_variables()) {
            return;
        }
        let Some(variables) = module.and_then(|module| module.variables(context)) else {
            reach.is_unbounded = true;
            return;
        };
        for range in variables.iter() {
            self.add_foreign(ForeignRange {
                range: range.clone(),
                kind: Foreign::Device,
                context: Some(context),
                charged_to: None,
            });
            reach.add(Found::Block(range.clone(), MemoryKind::Device), IMPLIED);
        }
    }

    fn follow_tables(&self, reach: &mut Reach) {
        // Built only when a table turns up, which for most launches is never.
        let mut seen: Option<FxHashSet<Range<u64>>> = None;
        let mut index = 0;
        while let Some(operand) = reach.operands.get(index).cloned() {
            let mut targets = self.targets_of(&operand, reach);
            let is_table = self.tables.any_in(&operand.range) || !targets.is_empty();
            reach.operands[index].is_table = is_table;
            // A library's kernel that has had no table here is not about to follow one.
            if is_table || reach.is_custom() {
                targets.extend(self.suspects_of(&operand, reach));
            }
            if !targets.is_empty() {
                let seen = seen.get_or_insert_with(|| {
                    (reach.operands.iter().map(|it| it.range.clone())).collect()
                });
                for (target, basis) in targets {
                    let has_neighbours = reach.is_custom() && basis == Basis::Seen;
                    self.for_each_block_in(&target, has_neighbours, |found| match found {
                        Found::Block(range, memory) if seen.insert(range.clone()) => {
                            reach.operands.push(Operand {
                                basis,
                                ..Operand::new(range, memory, INDIRECT)
                            });
                        }
                        Found::Unbounded => reach.is_unbounded = true,
                        _ => {}
                    });
                }
            }
            index += 1;
        }
    }

    /// What an operand points at. Notes in `reach` the parts for which that is not known.
    fn targets_of(&self, operand: &Operand, reach: &mut Reach) -> Vec<(Range<u64>, Basis)> {
        let mut targets = Vec::new();
        for (range, held) in self.tables.overlapping(&operand.range) {
            let basis = match held {
                Targets::Known(_) => Basis::Seen,
                // Guesses built on guesses would soon take in the whole model.
                Targets::Guessed(_) if operand.basis == Basis::Seen => Basis::Guessed,
                _ => {
                    reach.unread.push(Operand {
                        range: range.start.max(operand.range.start)
                            ..range.end.min(operand.range.end),
                        ..operand.clone()
                    });
                    continue;
                }
            };
            targets.extend(held.ranges().iter().map(|target| (target.clone(), basis)));
        }
        if operand.memory == MemoryKind::Host {
            if reach.is_custom() {
                // It may wait for the host, which then fills this memory or any other.
                super::hidden::expect_late_host_writes();
            }
            let is_readable = operand.range.end - operand.range.start <= MOST_HOST_BYTES_TO_READ;
            if is_readable && !super::hidden::has_late_host_writes() {
                // SAFETY: pinned memory on record, which cannot be freed while the state is locked.
                let found = unsafe { self.targets_in_host(&operand.range, operand.range.start) };
                targets.extend(found.into_iter().map(|target| (target, Basis::Seen)));
            } else {
                reach.is_unbounded = true;
            }
        }
        targets
    }

    /// The blocks that an operand is suspected of pointing at, if holding them costs next to nothing.
    /// Otherwise the operand is to be read.
    fn suspects_of(&self, operand: &Operand, reach: &mut Reach) -> Vec<(Range<u64>, Basis)> {
        let Some(suspicions) = self.tables.suspicions(&operand.range) else {
            return Vec::new();
        };
        let is_new = |range: &&Range<u64>| !reach.operands.iter().any(|it| it.range == **range);
        let new = Vec::from_iter(suspicions.ranges().iter().filter(is_new).cloned());
        let bytes: u64 = new.iter().map(|range| range.end - range.start).sum();
        let room = counters().budget_bytes.load(Relaxed) / BUDGETS_PER_SUSPECTED_BYTE;
        let is_resident = |range: &Range<u64>| {
            let device = ordinal_at(range.start).and_then(|ordinal| self.devices.get(&ordinal));
            device.is_none_or(|device| device.is_resident(range))
        };
        if suspicions == Targets::Unknown
            || reach.suspected_bytes + bytes > room
            || reach.operands.len() > MOST_OPERANDS_WITH_SUSPECTS && !new.is_empty()
            || !new.iter().all(is_resident)
        {
            reach.unread.push(operand.clone());
            return Vec::new();
        }
        reach.suspected_bytes += bytes;
        new.into_iter().map(|it| (it, Basis::Suspected)).collect()
    }

    /// Visits the blocks that the addresses in `target` may stand for.
    fn for_each_block_in(
        &self,
        target: &Range<u64>,
        has_neighbours: bool,
        mut visit: impl FnMut(Found),
    ) {
        let guard = &epoch::enter();
        for edge in [target.start, target.end - 1] {
            visit(self.block_near(edge, guard));
            if has_neighbours {
                for_each_neighbour(&TRACKER, edge, guard, |block| {
                    if block.is_in_use() {
                        visit(self.block_at(block.range.start, guard));
                    }
                });
            }
        }
        TRACKER.for_each_block(target.clone(), guard, |block| {
            visit(self.block_at(block.range.start, guard))
        });
    }
}
