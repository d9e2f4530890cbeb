//! The process's OpenCL context, and what all threads share in it.

use std::sync::{Mutex, OnceLock};

use opencl3::context::Context;
use ulms_core::ring::Ring;

use super::pool::Pool;
use super::programs::Programs;
use super::queue::Queue;
use super::status::{OrFail, Status};
use super::transfer::Transfers;
use crate::timers::device_time;
use crate::{Result, lock};

const IDLE_QUEUES: usize = 64;

/// It is never released: tracked objects outlive the kernels that put them on the device.
pub(super) struct Device {
    pub(super) context: Context,
    pub(super) programs: Programs,
    pub(super) pool: Pool,
    pub(super) transfers: Transfers,
    idle_queues: Ring<Queue>,
}

impl Device {
    /// Opens the device on first use.
    pub(super) fn get() -> Result<&'static Self> {
        static DEVICE: OnceLock<Device> = OnceLock::new();
        static OPENING: Mutex<()> = Mutex::new(());
        if let Some(device) = DEVICE.get() {
            return Ok(device);
        }
        let _opening = lock(&OPENING);
        if let Some(device) = DEVICE.get() {
            return Ok(device);
        }
        let device = Self::open()?;
        device_time::restart();
        Ok(DEVICE.get_or_init(|| device))
    }

    pub(super) fn open() -> Result<Self> {
        let device = super::choice::choose()?;
        let failure = "Failure to get context info";
        let memory = device.global_mem_size().or_fail(failure)? as usize;
        let largest_buffer = device.max_mem_alloc_size().or_fail(failure)? as usize;
        Ok(Self {
            context: Context::from_device(&device).or_fail("Failure to create context")?,
            programs: Programs::default(),
            pool: Pool::new((memory / 8).min(largest_buffer)),
            transfers: Transfers::new(device.host_unified_memory().unwrap_or(false)),
            idle_queues: Ring::new(IDLE_QUEUES),
        })
    }

    /// Lends `enqueue` a queue that no other call is using, and waits for what it put there.
    ///
    /// All device work goes through here, so none outlives its call, and queues need no ordering
    /// among themselves.
    pub(super) fn run(&self, enqueue: impl FnOnce(&Queue) -> Status) -> Status {
        let mut queue = (self.idle_queues.pop()).or_else(|_| Queue::new(&self.context))?;
        // A queue may be unusable after a failure, so only one that did well is kept.
        enqueue(&queue).and(queue.finish())?;
        // One queue too many is dropped.
        let _ = self.idle_queues.push(queue);
        Ok(())
    }
}
