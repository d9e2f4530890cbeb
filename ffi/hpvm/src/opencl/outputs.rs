//! The fields of a node's result. Compiled programs free neither the device buffer nor the block
//! that it is read into, so the node owns both and uses them again.

use std::ffi::c_void;

use cuda_sys_shim::opencl::CL_INVALID_BUFFER_SIZE;
use opencl3::memory::cl_mem;

use super::device::Device;
use super::pool::Memory;
use super::status::{self, OrFail};
use crate::Result;

/// How many executions' results may wait to be read before the oldest is overwritten.
const MOST_UNREAD: usize = 64;

struct Field {
    index: u32,
    size: usize,
    memory: Memory,
    read: bool,
    /// Of `u128`, to be aligned as `malloc` would.
    block: Vec<u128>,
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
            Some(old) if old.size >= size => Field { read: false, ..old },
            _ => Field {
                index,
                size,
                memory: Memory::filled(device, size, |_| Ok(())).or_fail(failure)?,
                read: false,
                block: Vec::new(),
            },
        };
        let buffer = field.memory.handle();
        fields.push(field);
        Ok(buffer)
    }

    /// Notes that `buffer` is being read, and returns `host`, or else a block of `size` bytes.
    pub(super) fn destination(
        &mut self,
        buffer: cl_mem,
        host: *mut c_void,
        size: usize,
    ) -> *mut c_void {
        let mut fields = self.fields.iter_mut();
        let block = match fields.find(|field| field.memory.handle() == buffer) {
            Some(field) => {
                field.read = true;
                &mut field.block
            }
            None => &mut self.spare_block,
        };
        if !host.is_null() {
            return host;
        }
        block.resize(size.div_ceil(size_of::<u128>()), 0);
        block.as_mut_ptr().cast()
    }
}
