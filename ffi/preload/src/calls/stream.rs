//! Streams: their ends, their captures, and the waits in them.

use cuda_sys_shim::cuda::*;

use super::call::{Call, Real};
use super::graph_memory::{self, Holder};
use super::transfer;
use crate::captures::{self, Capture};
use crate::driver::Result;
use crate::paged::journal;
use crate::work::Transfer;
use crate::{paged, recorder};

pub fn destroy(call: &Call<impl Real>, stream: CUstream) -> Result {
    let stream = call.stream(stream);
    paged::before_stream_ends(stream);
    // First, since another thread may be given the handle once it is free.
    let capture = captures::end(stream);
    let status = call.forward();
    match capture {
        Some(capture) if status.is_err() => capture.has_begun_in(stream),
        Some(abandoned) => {
            drop(abandoned);
            graph_memory::release(Holder::Captures);
        }
        None => {}
    }
    status
}

pub fn synchronize(call: &Call<impl Real>, stream: CUstream) -> Result {
    recorder::in_driver(|| {
        recorder::write_sync(call.stream(stream));
        call.forward()
    })
}

pub fn begin_capture(call: &Call<impl Real>, stream: CUstream) -> Result {
    let stream = call.stream(stream);
    let capture = Capture::announce(stream);
    paged::before_capture();
    journal::begin();
    call.forward().map(|()| capture.has_begun_in(stream))
}

/// A spoiled capture ends although the call fails, and a call from the wrong thread ends none.
pub unsafe fn end_capture(call: &Call<impl Real>, stream: CUstream, graph: *mut CUgraph) -> Result {
    let stream = call.stream(stream);
    let was_capturing = stream.is_capturing() != Ok(false);
    let status = call.forward();
    if status.is_ok() && !graph.is_null() {
        // SAFETY: the driver has just written it.
        let graph = unsafe { *graph };
        graph_memory::share(Holder::Captures, Holder::Graph(graph as usize));
        journal::end(graph);
    }
    if status.is_ok() || was_capturing && stream.is_capturing() == Ok(false) {
        captures::end(stream);
    }
    graph_memory::release(Holder::Captures);
    status
}

/// A host function or a semaphore.
pub fn wait_for_host(call: &Call<impl Real>) -> Result {
    paged::expect_late_host_writes();
    call.forward()
}

pub fn wait_for_value(
    call: &Call<impl Real>,
    stream: CUstream,
    address: u64,
    bytes: usize,
) -> Result {
    paged::expect_late_host_writes();
    transfer::one(call, stream, || Transfer::read(address, bytes))
}

pub unsafe fn use_values(
    call: &Call<impl Real>,
    stream: CUstream,
    operations: *const CUstreamBatchMemOpParams,
    count: u32,
) -> Result {
    paged::expect_late_host_writes();
    // SAFETY: the program's array.
    unsafe { transfer::listed(call, stream, operations, count as usize) }
}
