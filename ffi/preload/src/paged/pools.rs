//! Stream-ordered allocation: freed memory waits for its stream, except for that stream's own use.

use std::thread::ThreadId;

use cuda_sys_shim::cuda::*;
use ulms_core::arena::Arena;
use ulms_core::tracker::Owner;

use super::space::{Pending, Space};
use super::usage::{self, Pool};
use super::{allocations, contexts, gpu, supply, tidying};
use crate::driver::{Context, RelaxedCapture, Result, Stream};
use crate::runtime::lock;

/// Blocks this large get the same addresses in each step, which spares XLA an update of every node
/// of its graphs. There are too many of the others to look at them all.
const LEAST_STEADY_BYTES: u64 = 16 << 20;

/// Every thread's default stream has the same handle.
fn with_thread(stream: Stream) -> Option<(Stream, Option<ThreadId>)> {
    let thread = (stream == Stream::PER_THREAD).then(|| std::thread::current().id());
    Some((stream, thread))
}

/// Work queued on a stream runs after the work that used what the same stream freed.
fn reuse(space: &mut Space, context: Context, stream: Stream, bytes: u64) -> Option<Pending> {
    let (length, stream) = (Arena::placed_length(bytes)?, with_thread(stream));
    let mut suitable = space.pending.iter().enumerate().rev().filter(|(_, it)| {
        it.placed.end - it.placed.start == length
            && (it.context.context, it.stream) == (context, stream)
            && space.anchors.within(&it.placed).next().is_none()
    });
    let (index, _) = match length >= LEAST_STEADY_BYTES {
        true => suitable.min_by_key(|(_, it)| it.placed.start)?,
        false => suitable.next()?,
    };
    space.pending.remove(index)
}

pub fn allocate_in_order(context: Context, stream: Stream, pool: Pool, bytes: u64) -> Result<u64> {
    let _relaxed = RelaxedCapture::begin();
    let gpu = gpu::get(context.device()?)?;
    let mut space = lock(&gpu.space);
    let Some(Pending {
        placed,
        context,
        event,
        ..
    }) = reuse(&mut space, context, stream, bytes)
    else {
        drop(space);
        return allocations::place(gpu, bytes, Owner::Pool(pool));
    };
    context.give_back(event);
    let range = placed.start..placed.start + bytes;
    // If this fails paging has begun instead, and the allocation is good.
    let _ = supply::revive(gpu, &mut space, &range);
    allocations::add(Owner::Pool(pool), range);
    Ok(placed.start)
}

pub fn free_in_order(start: u64, stream: Stream) -> Result {
    let context = contexts::note(stream.context()?)?;
    let gpu = gpu::at(start).map_err(|_| CUDA_ERROR_INVALID_VALUE)?;
    let allocation = allocations::freeable(start)?;
    let is_cached = matches!(allocation.owner, Owner::Pool(pool) if usage::is_caching(pool));
    let event = context.take_event()?;
    let placed = (event
        .record(stream)
        .and_then(|()| allocations::remove(gpu, allocation)))
    .inspect_err(|_| context.give_back(event))?;
    let stream = with_thread(stream);
    (lock(&gpu.space).pending).push_back(Pending {
        placed,
        context,
        stream,
        event,
        is_cached,
    });
    if !is_cached {
        tidying::tidy_soon(gpu);
    }
    Ok(())
}

/// The handle may soon belong to another stream.
pub fn forget_stream(stream: Stream) {
    for gpu in gpu::all() {
        for pending in &mut lock(&gpu.space).pending {
            pending.stream.take_if(|(own, _)| *own == stream);
        }
    }
}
