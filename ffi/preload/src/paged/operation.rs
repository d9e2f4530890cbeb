//! One call that queues work, while paging: put its memory in place, make the call, fence it.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use cuda_sys_shim::cuda::*;
use ulms_core::gate::Pass;
use ulms_core::paging::{Access, Operation, Ticket, Touch};
use ulms_core::small_list::SmallList;
use ulms_core::tables::{Habits, Targets};

use super::device::{Device, ordinal_at};
use super::fences::{Claim, Lane};
use super::reach::{FIRST_ARGUMENT, MemoryKind, Operand, Reach};
use super::state::{Locked, State, lock};
use super::worker;
use crate::driver::{Context, RelaxedCapture, Result, Stream};
use crate::gate::GATE;
use crate::runtime;
use crate::statistics::counters;
use crate::work::{OTHER, Transfer, Work};

/// Tables that lead to unread tables are followed this deep, and then the work may touch anything.
const MOST_READING_ROUNDS: usize = 8;

type Claims = SmallList<Claim, 2>;

/// How to learn which addresses a launch writes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Care {
    /// Its kernel writes none.
    None,
    /// From its kernel's habits.
    Guess,
    /// By waiting for it, and reading its blocks.
    Watch,
}

/// Makes `call` once everything that `work` can reach is in place.
pub fn run(
    pass: Option<&Pass<'_>>,
    stream: Stream,
    work: &Work,
    call: &dyn Fn() -> CUresult,
) -> CUresult {
    let outcome = stream.context().and_then(|context| {
        let mut state = lock();
        state.run(Lane::new(context, stream), work, call)?;
        pass.into_iter()
            .for_each(|pass| state.end_paging_if_quiet(pass));
        Ok(())
    });
    if !worker::has_thread() {
        worker::work_in_this_thread();
    }
    outcome.err().unwrap_or(CUDA_SUCCESS)
}

/// Makes a call that queues nothing, but for which the driver wants the memory of `transfers` mapped.
pub fn while_mapped(transfers: &[Transfer], call: &dyn Fn() -> CUresult) -> CUresult {
    let mut state = lock();
    state.finish_starting();
    let mut reach = Reach::default();
    reach.add_transfers(transfers);
    let claims = match state.claim(OTHER, &reach.operands, Access::Listed, None) {
        Ok(claims) => claims,
        Err(error) => return error,
    };
    let status = state.unlocked(call);
    state.release(&claims);
    status
}

fn habits_of(work: &Work) -> Option<&Mutex<Habits>> {
    match work {
        Work::Launch(launch) => Some(&launch.kernel.habits),
        Work::Graph(graph) => Some(&graph.habits),
        Work::Transfers(_) | Work::Unbounded => None,
    }
}

impl Locked {
    fn run(&mut self, lane: Lane, work: &Work, call: &dyn Fn() -> CUresult) -> Result {
        if !GATE.is_paging() {
            return self.unlocked(call).check();
        }
        let device = self.note_context(lane.context)?;
        let (kind, habits) = (work.kind(), habits_of(work));
        let habits = habits.filter(|_| !cfg!(feature = "unprotected"));
        let mut reach = Reach::default();
        self.settle_reach(work, lane.context, &mut reach);
        let care = match habits.filter(|_| !reach.is_unbounded) {
            Some(habits) => self.apply_habits(habits, work, lane.context, &mut reach),
            None => Care::None,
        };
        let access = if reach.is_unbounded {
            Access::Unbounded
        } else {
            Access::Listed
        };
        let hinted = reach.with_activated_blocks(work);
        let operands = hinted.as_deref().unwrap_or(&reach.operands);
        let runs_on = (!work.kernels().is_empty()).then_some(device);
        let claims = self.claim(kind, operands, access, runs_on)?;
        self.launch(work.kernels(), call)
            .inspect_err(|_| self.release(&claims))?;
        if let Work::Transfers(transfers) = work {
            transfers
                .iter()
                .for_each(|transfer| self.note_transfer(transfer));
        } else if reach.is_unbounded || reach.has_table {
            counters().hidden_pointer_launches.fetch_add(1, Relaxed);
            log!(Debug, "{} {}", work.name(), reach);
        }
        match habits {
            // It is not waited for: such a kernel, like NCCL's, often waits for the next launch itself.
            _ if reach.is_unbounded => reach
                .operands
                .iter()
                .for_each(|operand| self.tables.add(operand.range.clone(), Targets::Unknown)),
            Some(habits) if care == Care::Watch => {
                log!(Debug, "watching {}", work.name());
                self.watch(lane, work, &reach, habits, &claims);
                return Ok(());
            }
            Some(habits) if care == Care::Guess => {
                self.guess_writes(&reach, &runtime::lock(habits))
            }
            _ => {}
        }
        let bytes = reach
            .operands
            .iter()
            .map(|operand| operand.range.end - operand.range.start)
            .sum();
        self.fence(
            lane,
            &claims,
            work.kernels(),
            (!reach.is_unbounded).then_some(bytes),
        );
        Ok(())
    }

    /// Searches the blocks that may be tables although none is on record, since a kernel that writes
    /// addresses only now and then can go unnoticed.
    fn apply_habits(
        &mut self,
        habits: &Mutex<Habits>,
        work: &Work,
        context: Context,
        reach: &mut Reach,
    ) -> Care {
        let mut known = runtime::lock(habits);
        let is_watched = known.must_watch(
            reach
                .live()
                .map(|operand| (operand.position, operand.is_table)),
        );
        if !is_watched && known.is_plain() && !reach.has_table && !reach.is_custom() {
            return Care::None;
        }
        let care = if is_watched { Care::Watch } else { Care::Guess };
        let with_clues = known.take_expected_clues();
        let is_suspect = |operand: &&Operand| {
            let is_missed = operand.position >= FIRST_ARGUMENT
                && known.misses_table(operand.position, operand.is_table);
            (is_watched || is_missed || with_clues.contains(&operand.position))
                && operand.memory != MemoryKind::Host
        };
        let suspects: Vec<_> = reach.live().filter(is_suspect).cloned().collect();
        drop(known);
        if !suspects.is_empty() {
            reach.with_clues.extend(with_clues);
            self.read_again(&suspects, work, context, reach);
        }
        let mut known = runtime::lock(habits);
        let is_news = |operand: &&Operand| {
            reach.with_clues.contains(&operand.position) && known.expect_clues(operand.position)
        };
        // Only the heads of these have been read.
        let tables = Vec::from_iter(reach.operands.iter().filter(is_news).cloned());
        drop(known);
        if !tables.is_empty() && !reach.is_unbounded {
            self.read_again(&tables, work, context, reach);
        }
        let mut known = runtime::lock(habits);
        if is_watched && reach.is_unbounded {
            known.assume_the_worst();
        }
        reach
            .live()
            .filter(|operand| operand.is_table)
            .for_each(|table| _ = known.misses_table(table.position, true));
        care
    }

    fn read_again(&mut self, blocks: &[Operand], work: &Work, context: Context, reach: &mut Reach) {
        let is_read = self.read_when_finished(blocks, reach).is_ok();
        self.settle_reach(work, context, reach);
        reach.is_unbounded |= !is_read;
    }

    /// Finds the reach of `work`, reading every table on the way.
    fn settle_reach(&mut self, work: &Work, context: Context, reach: &mut Reach) {
        let are_tables_known = self.finish_starting();
        self.find_reach(work, context, reach);
        reach.is_unbounded |= !are_tables_known && !matches!(work, Work::Transfers(_));
        for _ in 0..MOST_READING_ROUNDS {
            if reach.unread.is_empty()
                || reach.is_unbounded
                || self.read_when_finished(&reach.unread, reach).is_err()
            {
                break;
            }
            log!(
                Debug,
                "read {} tables for {}",
                reach.unread.len(),
                work.name()
            );
            self.find_reach(work, context, reach);
        }
        reach.is_unbounded |= !reach.unread.is_empty();
    }

    fn read_when_finished(&mut self, tables: &[Operand], reach: &Reach) -> Result {
        let _relaxed = RelaxedCapture::begin();
        let stamp = self.tables.stamp();
        let claims = self.claim(OTHER, tables, Access::Listed, None)?;
        let mut outcome = self.drain().and_then(|()| self.read_tables(tables, stamp));
        if reach.is_custom() {
            outcome = outcome.and_then(|()| self.read_clues(tables, reach));
        }
        self.release(&claims);
        outcome
    }

    /// Waits for the launch just made, and learns whether its kernel writes addresses.
    fn watch(
        &mut self,
        lane: Lane,
        work: &Work,
        reach: &Reach,
        habits: &Mutex<Habits>,
        claims: &[Claim],
    ) {
        let _relaxed = RelaxedCapture::begin();
        self.guess_writes(reach, &runtime::lock(habits));
        let stamp = self.tables.stamp();
        self.fence(lane, &[], work.kernels(), None);
        let found = self.drain().and_then(|()| self.find_writes(reach, stamp));
        let mut habits = runtime::lock(habits);
        if let Ok(written) = found {
            self.load_packers();
            written
                .iter()
                .for_each(|holder| habits.learn(holder.position, reach.has_table));
            return self.release(claims);
        }
        habits.assume_the_worst();
        self.guess_writes(reach, &habits);
        drop(habits);
        self.fence(lane, claims, work.kernels(), None);
    }

    /// Completes tickets whose memory no queued work needs.
    fn release(&mut self, claims: &[Claim]) {
        self.complete(claims);
        worker::wake();
    }

    /// Gets a ready ticket on each device that is touched. They are taken in the order of the devices,
    /// so that two threads cannot each hold what the other waits for. A kernel counts as touching all
    /// that the device it `runs_on` has access to, so that no data dies under it.
    fn claim(
        &mut self,
        kind: u64,
        operands: &[Operand],
        access: Access,
        runs_on: Option<CUdevice>,
    ) -> Result<Claims> {
        let mut claims = Claims::default();
        let last = self.devices.last_key_value().map_or(-1, |(&last, _)| last);
        for ordinal in 0..=last {
            let mut touches = SmallList::default();
            self.add_touches(ordinal, operands, &mut touches);
            let is_touched = |device: &&mut Device| {
                !touches.is_empty()
                    || access == Access::Unbounded
                    || (device.access.iter()).any(|it| Some(it.location.id) == runs_on)
            };
            let Some(Device {
                pager: Some(pager),
                has_mapped_slots,
                ..
            }) = self.devices.get_mut(&ordinal).filter(is_touched)
            else {
                continue;
            };
            let ticket = pager.submit(Operation {
                kind,
                touches: &touches,
                access,
            });
            claims.push((ordinal, ticket));
            if pager.is_ready(ticket) && !*has_mapped_slots {
                continue;
            }
            self.wait_for(ordinal, ticket)
                .inspect_err(|_| self.release(&claims))?;
            if kind != OTHER && self.device(ordinal)?.is_in_place(&touches) {
                counters().in_place_launches.fetch_add(1, Relaxed);
            }
        }
        Ok(claims)
    }

    fn add_touches(
        &self,
        ordinal: CUdevice,
        operands: &[Operand],
        touches: &mut SmallList<Touch, 16>,
    ) {
        for Operand { range, memory, .. } in operands
            .iter()
            .filter(|operand| ordinal_at(operand.range.start) == Some(ordinal))
        {
            let MemoryKind::Paged {
                is_dropped: dropped,
            } = *memory
            else {
                continue;
            };
            if self.allocations.has_reservations {
                self.allocations
                    .within(range)
                    .into_iter()
                    .for_each(|range| touches.push(Touch { range, dropped }));
            } else {
                touches.push(Touch {
                    range: range.clone(),
                    dropped,
                });
            }
        }
    }

    fn wait_for(&mut self, ordinal: CUdevice, ticket: Ticket) -> Result {
        let mut is_expedited = false;
        let is_ready =
            |state: &mut State| (state.pager(ordinal)).is_none_or(|it| it.is_ready(ticket));
        let awaited =
            |state: &mut State| (state.pager(ordinal)).map_or(0, |it| it.pages_awaited(ticket));
        while !self.wait_until(is_ready, awaited)? {
            let pager = self.pager(ordinal).ok_or(CUDA_ERROR_UNKNOWN)?;
            if is_expedited && pager.is_idle() {
                log!(Error, "no memory could be freed for a launch");
                return Err(CUDA_ERROR_OUT_OF_MEMORY);
            }
            log!(
                Info,
                "running kernels hold the GPU's memory, so a launch uses host memory in place"
            );
            pager.expedite(ticket);
            is_expedited = true;
        }
        Ok(())
    }
}
