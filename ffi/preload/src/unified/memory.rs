//! Allocating and freeing for the program.

use cuda_sys_shim::cuda::*;

use super::allocations::{Allocation, Leaving};
use super::is_chosen;
use super::state::lock;
use crate::blocks::span;
use crate::driver::{Context, RelaxedCapture, Result, Stream, insist, output};
use crate::{blocks, statistics};

/// Returns the address.
pub fn allocate(context: Context, bytes: usize) -> Result<u64> {
    free_departed();
    let ordinal = lock().open(context)?;
    // SAFETY: `output` supplies the only pointer.
    let managed = |start| unsafe { cuMemAllocManaged(start, bytes, CU_MEM_ATTACH_GLOBAL.0) };
    let range = span(context.within(|| output(managed))?, bytes);
    blocks::track(ulms_core::tracker::Owner::Unknown, range.clone());
    statistics::count_allocation(&range);
    let (start, mut state) = (range.start, lock());
    state.device(ordinal).prefetcher.allocate(range.clone());
    let allocation = Allocation {
        range,
        context,
        ordinal,
    };
    state.allocations.by_start.insert(start, allocation);
    Ok(start)
}

/// `None` if the allocation is not ours.
pub fn free(start: u64) -> Option<Result> {
    if !is_chosen() {
        return None;
    }
    // First, so that no move is ordered for memory that has gone.
    lock().forget(start)?;
    // SAFETY: the program has given the memory up, and the driver waits for queued work.
    Some(unsafe { cuMemFree_v2(start) }.check())
}

/// `None` if the allocation is not ours.
pub fn free_in_order(start: u64, stream: Stream) -> Option<Result> {
    if !is_chosen() {
        return None;
    }
    let mut state = lock();
    let owner = state.allocations.by_start.get(&start)?.context;
    Some(stream.context().and_then(|context| {
        let behind = (state.flights.mark(context, stream)?, context);
        state.forget(start);
        state.allocations.leaving.push(Leaving {
            start,
            owner,
            behind,
        });
        Ok(())
    }))
}

fn free_departed() {
    let _relaxed = RelaxedCapture::begin();
    let has_passed = |leaving: &mut Leaving| leaving.behind.0.has_passed() != Ok(false);
    let departed: Vec<_> = lock()
        .allocations
        .leaving
        .extract_if(.., has_passed)
        .collect();
    for Leaving {
        start,
        owner,
        behind: (event, context),
    } in departed
    {
        lock().flights.events.give_back(context, event);
        // SAFETY: the program has given the memory up, and its stream has passed that point.
        if let Err(error) = insist(|| owner.within(|| unsafe { cuMemFree_v2(start) }.check())) {
            log!(
                Warn,
                "cannot free the managed memory at {start:#x}: {error:?}"
            );
        }
    }
}

/// The driver has freed the context's memory, streams and events.
pub fn forget_context(context: Context) {
    let mut state = lock();
    let Some(ordinal) = state.ordinals.remove(&context) else {
        return;
    };
    state.device(ordinal).forget_context(context);
    for (ordinal, number, _) in state.flights.take_all_of(context) {
        state.finish(ordinal, number);
    }
    // What waits on one of its events but belongs to another context goes when that one ends.
    (state.allocations.leaving).retain(|it| it.owner != context && it.behind.1 != context);
    let all = state.allocations.by_start.values();
    let own = all
        .filter(|it| it.context == context)
        .map(|it| it.range.start);
    for start in own.collect::<Vec<_>>() {
        state.forget(start);
    }
}
