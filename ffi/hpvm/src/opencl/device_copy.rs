//! A tracked object's data while it is on the device.

use std::cell::Cell;
use std::ops::Range;
use std::ptr;

use opencl3::command_queue::{enqueue_copy_buffer, enqueue_fill_buffer};
use opencl3::event::Event;
use opencl3::memory::cl_mem;

use super::device::Device;
use super::pool::Memory;
use super::status::{OrFail, Status};
use super::transfer::{self, Direction};
use crate::Result;
use crate::timers::device_time::COPY;

/// The first `length` bytes of an object: the most that any binding has asked for since the
/// object left the host. The host keeps the rest.
pub(crate) struct DeviceCopy {
    memory: Memory,
    length: usize,
}

/// What a kernel's argument wants of an object.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub(super) host: usize,
    pub(super) length: usize,
    /// False for an argument that is only written, whose bytes start as zeros.
    pub(super) upload: bool,
}

impl DeviceCopy {
    /// Makes a copy that starts with the bytes of `shorter`, if there is one.
    ///
    /// # Safety
    /// If `wanted.upload`, the host's object must be readable for `wanted.length` bytes.
    pub(super) unsafe fn new(
        device: &'static Device,
        wanted: Wanted,
        shorter: Option<&Self>,
    ) -> Result<Self> {
        let length = wanted.length;
        let missing = shorter.map_or(0, |shorter| shorter.length)..length;
        let failure = Cell::new("Failure to allocate memory on device");
        let fill = |memory: &Memory| {
            failure.set("Failure to copy memory to device");
            if let Some(shorter) = shorter {
                shorter.copy_to(memory)?;
            }
            if !wanted.upload {
                // A pooled buffer holds another object's data.
                return zero(memory, missing.clone());
            }
            let (host, buffer) = (
                ptr::with_exposed_provenance_mut(wanted.host),
                memory.handle(),
            );
            // SAFETY: the caller's promise.
            unsafe { transfer::copy(device, Direction::ToDevice, host, buffer, missing.clone()) }
        };
        let memory = COPY.time(|| Memory::filled(device, length, fill));
        let memory = memory.or_fail(failure.get())?;
        Ok(Self { memory, length })
    }

    pub(super) fn length(&self) -> usize {
        self.length
    }

    pub(super) fn handle(&self) -> cl_mem {
        self.memory.handle()
    }

    /// # Safety
    /// `host` must be writable for `limit` bytes, or for the copy's length if that is less.
    pub(crate) unsafe fn download(&self, host: *mut u8, limit: usize) -> Result {
        let (device, buffer) = (self.memory.device, self.handle());
        let range = 0..limit.min(self.length);
        // SAFETY: the caller's promise.
        COPY.time(|| unsafe { transfer::copy(device, Direction::ToHost, host, buffer, range) })
            .or_fail("[request mem] Failure to read output")
    }

    fn copy_to(&self, larger: &Memory) -> Status {
        larger.device.run(|queue| {
            let (raw, from, to) = (queue.commands.get(), self.handle(), larger.handle());
            // SAFETY: the handles are live, and OpenCL checks the length.
            let event =
                unsafe { enqueue_copy_buffer(raw, from, to, 0, 0, self.length, 0, ptr::null())? };
            queue.watch(Event::new(event));
            Ok(())
        })
    }
}

fn zero(memory: &Memory, range: Range<usize>) -> Status {
    // Drivers fill a pattern at a time, so a wide one is faster.
    static ZEROS: [u64; 2] = [0; 2];
    let (offset, length) = (range.start, range.len());
    let width = 1 << (offset | length | size_of_val(&ZEROS)).trailing_zeros();
    memory.device.run(|queue| {
        let (raw, buffer, zeros) = (queue.commands.get(), memory.handle(), ZEROS.as_ptr().cast());
        // SAFETY: the handles are live, `ZEROS` holds `width` bytes, and OpenCL checks the range.
        let event = unsafe {
            enqueue_fill_buffer(raw, buffer, zeros, width, offset, length, 0, ptr::null())?
        };
        queue.watch(Event::new(event));
        Ok(())
    })
}
