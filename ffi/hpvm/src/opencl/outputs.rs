//! The fields of a node's result. Compiled programs free neither the device buffer nor the block
//! that it is read into, so the node owns both and uses them again.

use std::ffi::c_void;
// Relaxed throughout: the program orders a kernel before the reads of what it wrote.
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_sys_shim::opencl::CL_INVALID_BUFFER_SIZE;
use opencl3::memory::cl_mem;

use super::device::Device;
use super::pool::Memory;
use super::queue::Queue;
use super::status::{self, OrFail, Status};
use super::transfer::{self, Direction};
use crate::Result;

/// How many executions' results may wait to be read before the oldest is overwritten.
const MOST_UNREAD: usize = 64;
/// A field up to this size is read straight behind its kernel, which saves a wait for the device.
const MOST_BYTES_TO_READ_AHEAD: usize = 4 << 10;

/// Kernels run by any node. One of them may have been given another node's buffer.
static EXECUTIONS: AtomicU64 = AtomicU64::new(0);

struct Field {
    index: u32,
    size: usize,
    memory: Memory,
    read: bool,
    /// Of `u128`, to be aligned as `malloc` would.
    block: Vec<u128>,
    /// The execution whose result is in `block`, and has not been handed out.
    read_ahead_at: Option<u64>,
}

#[derive(Default)]
pub(super) struct Outputs {
    /// Oldest first.
    fields: Vec<Field>,
    /// For reading a buffer that is not one of this node's fields.
    spare_block: Vec<u128>,
}

impl Outputs {
    /// A buffer for the next execution's argument `index`.
    pub(super) fn buffer(
        &mut self,
        device: &'static Device,
        index: u32,
        size: usize,
    ) -> Result<cl_mem> {
        let failure = "Failure to create output buffer on device";
        if size == 0 {
            return Err(status::error(failure, CL_INVALID_BUFFER_SIZE));
        }
        let fields = &mut self.fields;
        let crowded = fields.iter().filter(|field| field.index == index).count() >= MOST_UNREAD;
        let finished = |field: &Field| field.index == index && (field.read || crowded);
        let old = fields.iter().position(finished).map(|at| fields.remove(at));
        let field = match old {
            Some(old) if old.size >= size => Field {
                read: false,
                read_ahead_at: None,
                ..old
            },
            _ => Field {
                index,
                size,
                memory: Memory::filled(device, size, |_| Ok(())).or_fail(failure)?,
                read: false,
                block: Vec::new(),
                read_ahead_at: None,
            },
        };
        let buffer = field.memory.handle();
        fields.push(field);
        Ok(buffer)
    }

    /// Queues reads of the fields that the kernel just queued is the first to write.
    ///
    /// # Safety
    /// The queue finishes before `self` is used again.
    pub(super) unsafe fn read_ahead(&mut self, queue: &Queue) -> Status {
        let execution = EXECUTIONS.fetch_add(1, Relaxed) + 1;
        let is_new = |field: &&mut Field| !field.read && field.read_ahead_at.is_none();
        for field in self.fields.iter_mut().filter(is_new) {
            if field.size <= MOST_BYTES_TO_READ_AHEAD {
                let (buffer, block) = (field.memory.handle(), room(&mut field.block, field.size));
                // SAFETY: the buffer and the block have that size, and the caller keeps both.
                queue.watch(unsafe {
                    transfer::enqueue(queue, Direction::ToHost, buffer, 0..field.size, block)?
                });
                field.read_ahead_at = Some(execution);
            }
        }
        Ok(())
    }

    /// Reads `size` bytes of `buffer` into `host`, or else into a block. Returns where they are.
    ///
    /// # Safety
    /// `buffer` is a live buffer of at least `size` bytes, and `host` is null or has room for them.
    pub(super) unsafe fn read(
        &mut self,
        device: &Device,
        buffer: cl_mem,
        host: *mut c_void,
        size: usize,
    ) -> Status<*mut c_void> {
        let mut fields = self.fields.iter_mut();
        let (block, is_there) = match fields.find(|field| field.memory.handle() == buffer) {
            Some(field) => {
                field.read = true;
                let is_current = field.read_ahead_at.take() == Some(EXECUTIONS.load(Relaxed));
                (&mut field.block, is_current && size <= field.size)
            }
            None => (&mut self.spare_block, false),
        };
        let to = if host.is_null() {
            room(block, size)
        } else {
            host
        };
        // SAFETY: the caller's promise, or a block of `size` bytes.
        unsafe {
            match is_there {
                true => to.copy_from(block.as_mut_ptr().cast(), size),
                false => transfer::copy(device, Direction::ToHost, to.cast(), buffer, 0..size)?,
            }
        }
        Ok(to)
    }
}

fn room(block: &mut Vec<u128>, bytes: usize) -> *mut c_void {
    block.resize(bytes.div_ceil(size_of::<u128>()), 0);
    block.as_mut_ptr().cast()
}
