//! One streaming graph: its buffers, and the thread of each stage.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::{io, mem, ptr};

use super::buffer::{Kind, LastFlags};
use super::first_waits::linger;
use super::progress::Progress;
use super::queue::Queue;
use super::{Buffer, Role};
use crate::cpu::Routine;
use crate::{Apart, Error, Result, lock};

const VALUE_BYTES: usize = size_of::<u64>();

/// Several stages may read one port, each through a buffer of its own.
struct Input {
    port: u32,
    size: usize,
    buffer: Arc<Buffer>,
}

#[derive(Default)]
struct Inputs {
    list: Vec<Input>,
    /// By port. A push sorts the list, so that binding in any order stays cheap.
    is_sorted: bool,
    ended: bool,
}

/// Each with its size, in the order of the result's fields.
type Outputs = Vec<(Arc<Buffer>, usize)>;

/// A push or pop holds its side's lock while it waits, so an item's fields stay together. The
/// lists that end the stream are therefore kept apart from both.
#[derive(Default)]
pub(super) struct Graph {
    inputs: Apart<Mutex<Inputs>>,
    outputs: Apart<Mutex<Outputs>>,
    progress: Arc<Apart<Progress>>,
    buffers: Mutex<Vec<(Arc<Buffer>, Role)>>,
    /// Locked from the closing of the outputs until every stage has returned.
    threads: Mutex<Vec<libc::pthread_t>>,
}

impl Graph {
    pub(super) fn add_buffer(&self, role: Role, size: u64) -> Result<*const Buffer> {
        let size = size as usize;
        if size > VALUE_BYTES {
            return Err(Error::new(format!(
                "a port of {size} bytes is too large: a buffer carries up to {VALUE_BYTES}"
            )));
        }
        let buffer = Arc::new(Buffer(match role {
            Role::LastFlag => Kind::LastFlags(Box::new(Apart(LastFlags {
                progress: Arc::clone(&self.progress),
                reader: self.progress.0.add_reader(),
                waiter: Default::default(),
            }))),
            _ => Kind::Values(Queue::default()),
        }));
        match role {
            Role::Input { port } => {
                let (buffer, mut inputs) = (Arc::clone(&buffer), lock(&self.inputs.0));
                inputs.list.push(Input { port, size, buffer });
                inputs.is_sorted = false;
            }
            Role::Output => lock(&self.outputs.0).push((Arc::clone(&buffer), size)),
            Role::Edge | Role::LastFlag => {}
        }
        let handle = Arc::as_ptr(&buffer);
        lock(&self.buffers).push((buffer, role));
        Ok(handle)
    }

    /// A plain pthread, so that a stage has the stack size that C programs expect.
    ///
    /// # Safety
    /// `stage` must be safe to call with `argument` on another thread.
    pub(super) unsafe fn add_stage(&self, stage: Routine, argument: *mut c_void) -> Result {
        type Start = extern "C" fn(*mut c_void) -> *mut c_void;
        let mut thread = 0;
        // SAFETY: the function types differ only in `unsafe`, which the caller has answered for.
        let code = unsafe {
            let start = mem::transmute::<Routine, Start>(stage);
            libc::pthread_create(&mut thread, ptr::null(), start, argument)
        };
        if code != 0 {
            let cause = io::Error::from_raw_os_error(code);
            return Err(Error::new(format!("Failed to create thread: {cause}")));
        }
        lock(&self.threads).push(thread);
        Ok(())
    }

    /// # Safety
    /// `fields` must be null, or readable for the sum of the ports' sizes.
    pub(super) unsafe fn push(&self, mut fields: *const u8) -> Result {
        let mut inputs = lock(&self.inputs.0);
        if inputs.ended {
            return Err(Error::new("the stream has ended"));
        }
        if !mem::replace(&mut inputs.is_sorted, true) {
            inputs.list.sort_by_key(|input| input.port);
        }
        for readers in inputs.list.chunk_by(|a, b| a.port == b.port) {
            // The size that the port was last bound with holds.
            let size = readers[readers.len() - 1].size;
            if fields.is_null() {
                return Err(Error::null("argument block"));
            }
            let mut value = [0; VALUE_BYTES];
            // SAFETY: the caller's promise, and a port is no larger than `value`.
            unsafe {
                fields.copy_to_nonoverlapping(value.as_mut_ptr(), size);
                fields = fields.add(size);
            }
            for reader in readers {
                reader.buffer.push(u64::from_le_bytes(value));
            }
        }
        self.progress.0.add_item();
        Ok(())
    }

    /// Returns the next result, packed in a block from `malloc`.
    pub(super) fn pop(&self) -> Result<*mut c_void> {
        let outputs = lock(&self.outputs.0);
        if outputs.is_empty() && lock(&self.inputs.0).ended {
            return Err(no_result());
        }
        // SAFETY: `malloc` has no preconditions.
        let block = unsafe { libc::malloc(outputs.iter().map(|(_, size)| size).sum()) };
        if block.is_null() {
            return Err(Error::new("out of memory"));
        }
        let mut field = block.cast::<u8>();
        for (queue, size) in queues(&outputs) {
            let value = queue.pop().or_else(|| {
                let _stages_have_returned = lock(&self.threads);
                queue.pop_late()
            });
            let Some(value) = value else {
                // SAFETY: the block is from `malloc`, and has not been handed out.
                unsafe { libc::free(block) };
                return Err(no_result());
            };
            // SAFETY: the block has room for every field, and none is larger than `value`.
            unsafe {
                field.copy_from_nonoverlapping(value.to_le_bytes().as_ptr(), size);
                field = field.add(size);
            }
        }
        Ok(block)
    }

    /// Lets the stages finish what was pushed, and frees all but the results.
    pub(super) fn finish(&self) {
        let mut threads = lock(&self.threads);
        // Outputs first: a producer may be waiting for room, with the inputs locked.
        self.close(|role| role == Role::Output);
        *lock(&self.inputs.0) = Inputs {
            ended: true,
            ..Inputs::default()
        };
        self.close(|role| matches!(role, Role::Input { .. }));
        self.progress.0.end();
        join(&mut threads);
        *lock(&self.buffers) = Vec::new();
    }

    pub(super) fn join(&self) {
        join(&mut lock(&self.threads));
    }

    pub(super) fn has_results(&self) -> bool {
        let outputs = lock(&self.outputs.0);
        queues(&outputs).any(|(queue, _)| queue.has_leftovers())
    }

    pub(super) fn discard_results(&self) {
        *lock(&self.outputs.0) = Vec::new();
    }

    fn close(&self, wanted: impl Fn(Role) -> bool) {
        for (buffer, role) in lock(&self.buffers).iter() {
            match buffer.queue() {
                Some(queue) if wanted(*role) => queue.close(),
                _ => {}
            }
        }
    }
}

fn queues(outputs: &Outputs) -> impl Iterator<Item = (&Queue, usize)> {
    (outputs.iter()).filter_map(|(buffer, size)| Some((buffer.queue()?, *size)))
}

fn no_result() -> Error {
    Error::new("the stream has no result left")
}

fn join(threads: &mut Vec<libc::pthread_t>) {
    for thread in threads.drain(..) {
        // A stage that was told to end is usually gone sooner than this thread could be woken.
        let is_joined = Cell::new(false);
        linger(&|| {
            // SAFETY: the thread was created joinable, and has not been joined.
            let joins = || unsafe { libc::pthread_tryjoin_np(thread, ptr::null_mut()) } == 0;
            is_joined.set(is_joined.get() || joins());
            is_joined.get()
        });
        if !is_joined.get() {
            // SAFETY: as above.
            unsafe { libc::pthread_join(thread, ptr::null_mut()) };
        }
    }
}
