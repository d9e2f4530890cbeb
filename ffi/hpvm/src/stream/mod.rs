//! Streaming graphs: a thread for each stage, and a ring on each edge.

mod buffer;
mod first_waits;
mod graph;
mod progress;
mod queue;

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use crate::cpu::Routine;
use crate::handles::Handles;
use crate::{Error, Result, lock};
pub use buffer::Buffer;
use graph::Graph;

/// Creates a graph's buffers and threads, given the launch's arguments and the graph's handle.
pub type Setup = unsafe extern "C" fn(*mut c_void, *mut c_void);

/// What a buffer connects.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A field of each pushed item to a stage.
    Input {
        /// Orders the fields.
        port: u32,
    },
    /// A stage to a field of each result.
    Output,
    /// Two stages.
    Edge,
    /// Tells a stage whether the stream has ended.
    LastFlag,
}

static GRAPHS: Handles<Graph> = Handles::new("graph handle", 1);

/// Results may be popped after the wait, but no call says that they will not be. So this many
/// finished graphs keep theirs, and memory stays flat.
const GRAPHS_KEEPING_RESULTS: usize = 32;
static KEEPING_RESULTS: Mutex<VecDeque<usize>> = Mutex::new(VecDeque::new());

/// Keeps each thread's latest graph, so that a producer and a consumer do not both change its
/// reference count for every item. A released graph is small, and refuses pushes and pops itself.
fn with_graph<T>(handle: *mut c_void, access: impl FnOnce(&Graph) -> Result<T>) -> Result<T> {
    thread_local! {
        static LATEST: Cell<Option<(*mut c_void, Arc<Graph>)>> = const { Cell::new(None) };
    }
    let graph = match LATEST.try_with(Cell::take) {
        Ok(Some((latest, graph))) if latest == handle => graph,
        _ => GRAPHS.get(handle)?,
    };
    let outcome = access(&graph);
    let _ = LATEST.try_with(|latest| latest.set(Some((handle, graph))));
    outcome
}

/// Makes a graph, has `setup` fill it, and returns its handle.
///
/// # Safety
/// `setup` must be safe to call with `arguments`.
pub unsafe fn launch(setup: Option<Setup>, arguments: *mut c_void) -> Result<*mut c_void> {
    let setup = setup.ok_or_else(|| Error::null("setup function"))?;
    let graph = GRAPHS.add(Graph::default());
    // SAFETY: the caller's promise.
    unsafe { setup(arguments, graph) };
    Ok(graph)
}

/// Adds a buffer for values of `size` bytes. It lives until the graph's [`wait`] returns.
pub fn add_buffer(graph: *mut c_void, role: Role, size: u64) -> Result<*const Buffer> {
    GRAPHS.get(graph)?.add_buffer(role, size)
}

/// Checks a buffer's handle.
#[inline]
pub fn buffer(handle: Option<&Buffer>) -> Result<&Buffer> {
    handle.ok_or_else(|| Error::null("buffer handle"))
}

/// Starts a stage on a thread of its own.
///
/// # Safety
/// `stage` must be safe to call with `argument` on another thread.
pub unsafe fn add_stage(
    graph: *mut c_void,
    stage: Option<Routine>,
    argument: *mut c_void,
) -> Result {
    let graph = GRAPHS.get(graph)?;
    let stage = stage.ok_or_else(|| Error::null("stage function"))?;
    // SAFETY: the caller's promise.
    unsafe { graph.add_stage(stage, argument) }
}

/// Sends one item, whose streamed fields are packed in port order.
///
/// # Safety
/// `fields` must be null, or readable for the sum of the ports' sizes.
pub unsafe fn push(graph: *mut c_void, fields: *mut c_void) -> Result {
    // SAFETY: the caller's promise.
    with_graph(graph, |graph| unsafe { graph.push(fields.cast()) })
}

/// Waits for the next result, and returns it in a block from `malloc`.
pub fn pop(graph: *mut c_void) -> Result<*mut c_void> {
    with_graph(graph, Graph::pop)
}

/// Ends the stream, waits until every item has gone through, and frees the graph.
pub fn wait(handle: *mut c_void) -> Result {
    let Some(graph) = GRAPHS.get_unless_removed(handle)? else {
        return Ok(());
    };
    graph.finish();
    if !graph.has_results() {
        release(handle);
        return Ok(());
    }
    let mut keeping = lock(&KEEPING_RESULTS);
    if !keeping.contains(&handle.addr()) {
        keeping.push_front(handle.addr());
    }
    if let Some(&oldest) = keeping.get(GRAPHS_KEEPING_RESULTS) {
        keeping.pop_back();
        release(std::ptr::without_provenance_mut(oldest));
    }
    Ok(())
}

/// Waits for stages that the program has told to end.
pub fn join(graph: *mut c_void) -> Result {
    if let Some(graph) = GRAPHS.get_unless_removed(graph)? {
        graph.join();
    }
    Ok(())
}

/// Like [`wait`], and discards the results too.
pub fn free(handle: *mut c_void) -> Result {
    if let Some(graph) = GRAPHS.get_unless_removed(handle)? {
        graph.finish();
        release(handle);
    }
    Ok(())
}

fn release(handle: *mut c_void) {
    if let Ok(graph) = GRAPHS.get(handle) {
        GRAPHS.remove(handle);
        graph.discard_results();
    }
}
