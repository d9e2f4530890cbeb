//! Device buffers, kept for reuse: creating one costs far more than a small kernel.

use std::sync::OnceLock;
// Relaxed throughout: `idle_bytes` is a budget, and the rings hand the buffers over.
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cuda_sys_shim::opencl::{
    CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, CL_OUT_OF_RESOURCES,
};
use opencl3::error_codes::ClError;
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem, cl_mem};
use ulms_core::ring::Ring;

use super::device::Device;
use super::status::Status;

/// Sizes are rounded up to one of 2^5 steps in each doubling, which wastes at most 3%.
const STEP_BITS: u32 = 5;
const SMALLEST: usize = 256;
const IDLE_IN_A_CLASS: usize = 32;

type Class = Ring<Buffer<u8>>;

pub(super) struct Pool {
    classes: Box<[OnceLock<Box<Class>>]>,
    idle_bytes: AtomicUsize,
    /// The most idle bytes, and the capacity of the largest class.
    limit: usize,
}

/// The capacity of the class that holds `size` bytes, and its index.
fn class_of(size: usize) -> (usize, usize) {
    let size = size.max(SMALLEST);
    let shift = (size - 1).ilog2() - STEP_BITS;
    let steps = size.div_ceil(1 << shift);
    (steps << shift, ((shift as usize) << STEP_BITS) + steps)
}

impl Pool {
    pub(super) fn new(limit: usize) -> Self {
        let limit = 1 << limit.max(SMALLEST).ilog2();
        Self {
            classes: (0..=class_of(limit).1).map(|_| OnceLock::new()).collect(),
            idle_bytes: AtomicUsize::new(0),
            limit,
        }
    }

    fn take(&self, capacity: usize) -> Option<Buffer<u8>> {
        let buffer = self.class(capacity)?.get()?.pop().ok()?;
        self.idle_bytes.fetch_sub(capacity, Relaxed);
        Some(buffer)
    }

    fn keep(&self, buffer: Buffer<u8>, capacity: usize) {
        let Some(class) = self.class(capacity) else {
            return;
        };
        // Sizes that the program no longer uses must not fill the pool for good.
        if self.idle_bytes.fetch_add(capacity, Relaxed) + capacity > self.limit {
            self.release_idle();
        }
        let class = class.get_or_init(|| Box::new(Ring::new(IDLE_IN_A_CLASS)));
        if class.push(buffer).is_err() {
            self.idle_bytes.fetch_sub(capacity, Relaxed);
        }
    }

    fn class(&self, capacity: usize) -> Option<&OnceLock<Box<Class>>> {
        (capacity <= self.limit).then(|| &self.classes[class_of(capacity).1])
    }

    fn release_idle(&self) {
        let mut capacity = SMALLEST;
        while capacity <= self.limit {
            while self.take(capacity).is_some() {}
            capacity = class_of(capacity + 1).0;
        }
    }
}

/// Device memory that any kernel may read and write. It returns to the pool when dropped.
pub(super) struct Memory {
    pub(super) device: &'static Device,
    /// `None` only during the drop.
    buffer: Option<Buffer<u8>>,
    capacity: usize,
}

impl Memory {
    /// At least `size` bytes, given their contents by `fill`. Drivers may put off the allocation
    /// until that first use, so if either finds the device full, both are tried again with the
    /// pool emptied.
    pub(super) fn filled(
        device: &'static Device,
        size: usize,
        fill: impl Fn(&Self) -> Status,
    ) -> Status<Self> {
        let attempt = || Self::new(device, size).and_then(|memory| fill(&memory).map(|()| memory));
        match attempt() {
            Err(ClError(
                CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_RESOURCES | CL_OUT_OF_HOST_MEMORY,
            )) => {
                device.pool.release_idle();
                attempt()
            }
            outcome => outcome,
        }
    }

    fn new(device: &'static Device, size: usize) -> Status<Self> {
        let pooled = size <= device.pool.limit;
        let capacity = if pooled { class_of(size).0 } else { size };
        let buffer = match device.pool.take(capacity) {
            Some(buffer) => buffer,
            // SAFETY: no host pointer is given.
            None => unsafe {
                let no_host = std::ptr::null_mut();
                Buffer::create(&device.context, CL_MEM_READ_WRITE, capacity, no_host)?
            },
        };
        Ok(Self {
            device,
            buffer: Some(buffer),
            capacity,
        })
    }

    pub(super) fn handle(&self) -> cl_mem {
        self.buffer.as_ref().map(ClMem::get).unwrap_or_default()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            self.device.pool.keep(buffer, self.capacity);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_tight_and_distinct() {
        let mut last = class_of(1);
        for size in SMALLEST..100_000 {
            let (capacity, index) = class_of(size);
            assert!(size <= capacity && capacity <= size + size / 32);
            assert_eq!(class_of(capacity), (capacity, index));
            assert_eq!(index - last.1, usize::from(capacity != last.0));
            last = (capacity, index);
        }
    }

    #[test]
    fn buffers_are_reused_within_the_limit() {
        let mut device = Device::open().unwrap();
        device.pool = Pool::new(4096);
        let device = &*Box::leak(Box::new(device));
        let idle = || device.pool.idle_bytes.load(Relaxed);
        let first = Memory::new(device, 3070).unwrap().handle();
        assert_eq!(idle(), 3072);
        assert_eq!(Memory::new(device, 3071).unwrap().handle(), first);
        drop(Memory::new(device, 5000));
        assert_eq!(idle(), 3072);
        drop(Memory::new(device, 2048));
        assert_eq!(idle(), 2048);

        let full_while_any_is_idle = |_: &Memory| match idle() {
            0 => Ok(()),
            _ => Err(ClError(CL_MEM_OBJECT_ALLOCATION_FAILURE)),
        };
        assert!(Memory::filled(device, 1024, full_while_any_is_idle).is_ok());
    }
}
