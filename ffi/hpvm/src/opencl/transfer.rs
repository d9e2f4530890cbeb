//! Moving bytes between the program's memory and a device buffer.
//!
//! One thread's `memcpy` is what limits a driver's copy of ordinary memory, so large transfers are
//! cut into chunks that several threads take in turn. A device with its own memory gets each chunk
//! through pinned staging. One that shares the host's has its buffer mapped and needs no staging.

use std::ffi::c_void;
use std::ops::Range;
// Relaxed throughout: the counters only hand out distinct numbers.
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{iter, ptr, thread};

use opencl3::command_queue::{enqueue_map_buffer, enqueue_read_buffer, enqueue_write_buffer};
use opencl3::event::Event;
use opencl3::memory::{
    Buffer, CL_MAP_READ, CL_MAP_WRITE, CL_MAP_WRITE_INVALIDATE_REGION, CL_MEM_ALLOC_HOST_PTR,
    CL_MEM_READ_WRITE, ClMem, cl_mem,
};
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING, cl_map_flags};
use ulms_core::ring::Ring;

use super::device::Device;
use super::queue::{Queue, wait_for};
use super::status::Status;

const CHUNK: usize = 1 << 20;
/// A thread is worth starting for this many bytes.
const BYTES_FOR_A_THREAD: usize = 2 << 20;
const MOST_THREADS: usize = 12;
/// Bounds pinned memory, however many transfers run at once.
const MOST_STAGES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    ToDevice,
    ToHost,
}

pub(super) struct Transfers {
    shares_host_memory: bool,
    threads: usize,
    idle_stages: Ring<Stage>,
    stages_wanted: AtomicUsize,
}

/// Two chunks of pinned memory: one is on the link while a thread copies the other. It stays
/// mapped for good.
struct Stage {
    _buffer: Buffer<u8>,
    address: usize,
}

/// One transfer, shared by its threads. Addresses are integers so that it can be.
struct Job<'a> {
    device: &'a Device,
    queue: &'a Queue,
    direction: Direction,
    buffer: usize,
    host: usize,
    /// The start of the bytes that no thread has taken, as an offset in both memories.
    next: AtomicUsize,
    end: usize,
}

impl Transfers {
    pub(super) fn new(shares_host_memory: bool) -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        Self {
            shares_host_memory,
            threads: cores.min(MOST_THREADS),
            idle_stages: Ring::new(MOST_STAGES),
            stages_wanted: AtomicUsize::new(0),
        }
    }
}

/// Copies the bytes at the offsets `range` between `host` and `buffer`.
///
/// # Safety
/// `buffer` must be a live buffer of `device`, and `host` valid at those offsets.
pub(super) unsafe fn copy(
    device: &Device,
    direction: Direction,
    host: *mut u8,
    buffer: cl_mem,
    range: Range<usize>,
) -> Status {
    let threads = (range.len() / BYTES_FOR_A_THREAD).min(device.transfers.threads);
    device.run(|queue| {
        let job = Job {
            device,
            queue,
            direction,
            buffer: buffer.expose_provenance(),
            host: host.expose_provenance(),
            next: AtomicUsize::new(range.start),
            end: range.end,
        };
        match threads {
            // One thread does no better than the driver.
            0 | 1 => job.direct(range),
            _ if device.transfers.shares_host_memory => job.mapped(range, threads),
            _ => on_threads(threads, || job.staged()),
        }
    })
}

/// Has the device start on `range` of `buffer`, with the other side at `host`.
///
/// # Safety
/// `buffer` must be live, and `host` valid for the range's length until the copy has finished.
pub(super) unsafe fn enqueue(
    queue: &Queue,
    direction: Direction,
    buffer: cl_mem,
    range: Range<usize>,
    host: *mut c_void,
) -> Status<Event> {
    let (queue, at, size, none) = (queue.commands.get(), range.start, range.len(), ptr::null());
    // SAFETY: the caller's promise.
    let event = unsafe {
        if direction == Direction::ToHost {
            enqueue_read_buffer(queue, buffer, CL_NON_BLOCKING, at, size, host, 0, none)
        } else {
            enqueue_write_buffer(queue, buffer, CL_NON_BLOCKING, at, size, host, 0, none)
        }
    };
    Ok(Event::new(event?))
}

/// Runs `work` on this thread and on up to `threads - 1` others.
fn on_threads(threads: usize, work: impl Fn() -> Status + Sync) -> Status {
    thread::scope(|scope| {
        // The others take the share of a thread that cannot be started.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, &work).ok();
        let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
        helpers.into_iter().fold(work(), |outcome, helper| {
            let joined = helper.join();
            outcome.and(joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })
}

fn pointer<T>(address: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(address)
}

/// Maps `range` of a live buffer, and returns the address of its first byte.
fn map(queue: &Queue, buffer: usize, flags: cl_map_flags, range: Range<usize>) -> Status<usize> {
    let (queue, buffer, mut mapped) = (queue.commands.get(), pointer(buffer), ptr::null_mut());
    let (offset, length) = (range.start, range.len());
    // SAFETY: both handles are live, and OpenCL checks the range.
    let event = unsafe {
        enqueue_map_buffer(
            queue,
            buffer,
            CL_BLOCKING,
            flags,
            offset,
            length,
            &mut mapped,
            0,
            ptr::null(),
        )?
    };
    // Even a blocking call need not report that its own command failed.
    wait_for(Event::new(event))?;
    Ok(mapped.expose_provenance())
}

impl Job<'_> {
    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        iter::from_fn(|| {
            let start = self.next.fetch_add(CHUNK, Relaxed);
            (start < self.end).then(|| start..self.end.min(start + CHUNK))
        })
    }

    /// Has the device start on `range` of its buffer, with the other side at `address`.
    fn enqueue(&self, range: Range<usize>, address: usize) -> Status<Event> {
        let (buffer, host) = (pointer(self.buffer), pointer(address));
        // SAFETY: `address` is the host's or a stage's. Both outlive the wait in `Device::run`.
        unsafe { enqueue(self.queue, self.direction, buffer, range, host) }
    }

    /// Copies between `range` of the host's object and the mapped memory at `address`.
    fn memcpy(&self, range: Range<usize>, address: usize) {
        let (from, to) = match self.direction {
            Direction::ToDevice => (self.host + range.start, address),
            Direction::ToHost => (address, self.host + range.start),
        };
        // SAFETY: the promise made to `copy`; and this thread alone has this chunk and its slot.
        unsafe { ptr::copy_nonoverlapping(pointer::<u8>(from), pointer(to), range.len()) };
    }

    fn direct(&self, range: Range<usize>) -> Status {
        let address = self.host + range.start;
        self.queue.watch(self.enqueue(range, address)?);
        Ok(())
    }

    fn mapped(&self, range: Range<usize>, threads: usize) -> Status {
        let flags = match self.direction {
            Direction::ToDevice => CL_MAP_WRITE_INVALIDATE_REGION,
            Direction::ToHost => CL_MAP_READ,
        };
        let mapped = map(self.queue, self.buffer, flags, range.clone())?;
        on_threads(threads, || {
            for chunk in self.chunks() {
                let address = mapped + chunk.start - range.start;
                self.memcpy(chunk, address);
            }
            Ok(())
        })?;
        let (buffer, mapped) = (pointer(self.buffer), pointer(mapped));
        // SAFETY: this is the mapping made above, and every thread has finished with it.
        let event = unsafe { (self.queue.commands).enqueue_unmap_mem_object(buffer, mapped, &[])? };
        self.queue.watch(event);
        Ok(())
    }

    /// One thread's share of a transfer through pinned memory.
    fn staged(&self) -> Status {
        let stages = &self.device.transfers.idle_stages;
        let Some(stage) = stages.pop().ok().or_else(|| self.new_stage()) else {
            return self.chunks().try_for_each(|chunk| self.direct(chunk));
        };
        let outcome = self.pump(&stage);
        if outcome.is_err() {
            // A chunk may still be on the link.
            let _ = self.queue.commands.finish();
        }
        let _ = stages.push(stage);
        outcome
    }

    fn pump(&self, stage: &Stage) -> Status {
        let complete = |(event, chunk, slot): (Event, Range<usize>, usize)| -> Status {
            wait_for(event)?;
            if self.direction == Direction::ToHost {
                self.memcpy(chunk, slot);
            }
            Ok(())
        };
        let slots = [stage.address, stage.address + CHUNK].into_iter().cycle();
        let mut in_flight = None;
        for (chunk, slot) in self.chunks().zip(slots) {
            if self.direction == Direction::ToDevice {
                self.memcpy(chunk.clone(), slot);
            }
            let event = self.enqueue(chunk.clone(), slot)?;
            self.queue.commands.flush()?;
            in_flight
                .replace((event, chunk, slot))
                .map_or(Ok(()), complete)?;
        }
        in_flight.map_or(Ok(()), complete)
    }

    fn new_stage(&self) -> Option<Stage> {
        if self.device.transfers.stages_wanted.fetch_add(1, Relaxed) >= MOST_STAGES {
            return None;
        }
        let (context, size) = (&self.device.context, 2 * CHUNK);
        let flags = CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR;
        // SAFETY: no host pointer is given.
        let buffer = unsafe { Buffer::create(context, flags, size, ptr::null_mut()) }.ok()?;
        let handle = buffer.get().expose_provenance();
        let address = map(self.queue, handle, CL_MAP_READ | CL_MAP_WRITE, 0..size).ok()?;
        Some(Stage {
            _buffer: buffer,
            address,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::pool::Memory;
    use super::*;

    /// Whatever the device is, every route must work on it.
    #[test]
    fn every_route_moves_exactly_its_range() {
        const SIZE: usize = 3 * BYTES_FOR_A_THREAD + 12_345;
        let mut sent: Vec<u8> = (0..SIZE).map(|index| (index % 251) as u8).collect();
        for (shares_host_memory, stages_wanted) in [(true, 0), (false, 0), (false, MOST_STAGES)] {
            let mut device = Device::open().unwrap();
            device.transfers = Transfers::new(shares_host_memory);
            device.transfers.threads = 3;
            device.transfers.stages_wanted = stages_wanted.into();
            let device = &*Box::leak(Box::new(device));
            let buffer = Memory::filled(device, SIZE, |_| Ok(())).unwrap();
            for range in [7..SIZE - 1, 100..200] {
                let mut received = vec![0; SIZE];
                let legs = [
                    (Direction::ToDevice, &mut sent),
                    (Direction::ToHost, &mut received),
                ];
                for (direction, host) in legs {
                    let (host, buffer) = (host.as_mut_ptr(), buffer.handle());
                    // SAFETY: both memories hold `SIZE` bytes.
                    unsafe { copy(device, direction, host, buffer, range.clone()) }.unwrap();
                }
                assert!(received[range.clone()] == sent[range.clone()]);
                assert_eq!((received[range.start - 1], received[range.end]), (0, 0));
            }
        }
    }
}
