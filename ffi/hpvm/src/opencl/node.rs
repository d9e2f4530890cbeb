//! One GPU node: a kernel, and what its arguments are bound to.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use opencl3::kernel::{Kernel, set_kernel_arg};
use opencl3::memory::cl_mem;

use super::device::Device;
use super::device_copy::{DeviceCopy, Wanted};
use super::outputs::Outputs;
use super::status::OrFail;
use crate::Result;
use crate::memory::{self, Held, Object};
use crate::timers::device_time::COMPUTATION;

struct Binding {
    index: u32,
    object: Arc<Object>,
    length: usize,
}

pub(super) struct Node {
    pub(super) device: &'static Device,
    kernel: Kernel,
    /// In order of address, which is the order that `execute` locks objects in.
    bindings: Vec<Binding>,
    pub(super) outputs: Outputs,
}

/// Returns the buffer of an object, after putting on the device whatever it lacks of `wanted`.
///
/// # Safety
/// As for [`DeviceCopy::new`].
unsafe fn place(device: &'static Device, held: &mut Held, wanted: Wanted) -> Result<cl_mem> {
    // SAFETY: the caller's promise.
    let new = |shorter: Option<&DeviceCopy>| unsafe { DeviceCopy::new(device, wanted, shorter) };
    let copy = held.bring_to_device(|| new(None))?;
    if copy.length() < wanted.length {
        *copy = new(Some(copy))?;
    }
    Ok(copy.handle())
}

impl Node {
    pub(super) fn new(device: &'static Device, kernel: Kernel) -> Self {
        Self {
            device,
            kernel,
            bindings: Vec::new(),
            outputs: Outputs::default(),
        }
    }

    /// # Safety
    /// `value` must be null, or readable for `size` bytes.
    pub(super) unsafe fn set(
        &mut self,
        index: u32,
        value: *const c_void,
        size: usize,
        failure: &str,
    ) -> Result {
        self.bindings.retain(|binding| binding.index != index);
        // SAFETY: the caller's promise.
        unsafe { set_kernel_arg(self.kernel.get(), index, size, value) }.or_fail(failure)
    }

    pub(super) fn set_buffer(&mut self, index: u32, buffer: cl_mem) -> Result {
        self.bindings.retain(|binding| binding.index != index);
        self.point_at(index, buffer)
    }

    fn point_at(&self, index: u32, buffer: cl_mem) -> Result {
        // SAFETY: `buffer` is a live buffer.
        unsafe { self.kernel.set_arg(index, &buffer) }.or_fail("Failure to set pointer argument")
    }

    /// # Safety
    /// The host's object must be readable for `wanted.length` bytes while it is tracked.
    pub(super) unsafe fn bind(&mut self, index: u32, wanted: Wanted) -> Result<cl_mem> {
        let object = memory::find(wanted.host)?;
        let mut held = memory::hold(&object)?;
        // SAFETY: the caller's promise.
        let buffer = unsafe { place(self.device, &mut held, wanted)? };
        self.set_buffer(index, buffer)?;
        drop(held);
        let at = self
            .bindings
            .partition_point(|other| other.object.address < wanted.host);
        let length = wanted.length;
        self.bindings.insert(
            at,
            Binding {
                index,
                object,
                length,
            },
        );
        Ok(buffer)
    }

    /// Runs the kernel to its end, with its objects held. The in and out marks are unchecked, so
    /// any kernel may write any argument, and two that share one must take turns.
    pub(super) fn execute(&mut self, global: &[usize], local: Option<&[usize]>) -> Result {
        let mut held = Vec::with_capacity(self.bindings.len());
        for same in (self.bindings).chunk_by(|a, b| a.object.address == b.object.address) {
            // `bind` puts the newest first, and an older one may be of an address since retracked.
            let mut object = memory::hold(&same[0].object)?;
            // Since the binding, another thread may have taken the object home or enlarged it.
            let wanted = Wanted {
                host: object.object.address,
                length: same
                    .iter()
                    .fold(0, |most, binding| binding.length.max(most)),
                upload: true,
            };
            // SAFETY: the promise made to `bind`.
            let buffer = unsafe { place(self.device, &mut object, wanted)? };
            for binding in same {
                self.point_at(binding.index, buffer)?;
            }
            held.push(object);
        }
        let (kernel, dimensions) = (self.kernel.get(), global.len() as u32);
        let (global, local) = (global.as_ptr(), local.map_or(ptr::null(), <[_]>::as_ptr));
        let finished = COMPUTATION.time(|| {
            // SAFETY: the sizes have `dimensions` entries, and every buffer is held or owned here.
            // `run` finishes the queue.
            self.device.run(|queue| unsafe {
                queue.watch(queue.commands.enqueue_nd_range_kernel(
                    kernel,
                    dimensions,
                    ptr::null(),
                    global,
                    local,
                    &[],
                )?);
                self.outputs.read_ahead(queue)
            })
        });
        finished.or_fail("Failure to enqueue kernel")
    }
}
