//! The GPUs that we serve. They share no lock.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Mutex, MutexGuard, OnceLock};

use cuda_sys_shim::cuda::*;

use super::addresses::{MOST_DEVICES, ordinal_at};
use super::device::Device;
use super::executor::Executor;
use super::patience::{self, POLL};
use super::space::Space;
use crate::driver::{RelaxedCapture, Result};
use crate::runtime::lock;

/// Failures after which a pause gives up on the moves that are left. They hold nothing of the driver's.
const MOST_FAILURES: usize = 64;

static GPUS: [OnceLock<Box<Gpu>>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];
/// A bit for each of them. Relaxed: the program orders an allocation before its use, and so does the
/// lock under which paging begins and ends.
static SERVED: AtomicU64 = AtomicU64::new(0);

pub struct Gpu {
    pub device: Device,
    pub space: Mutex<Space>,
    executor: Mutex<Executor>,
    /// Threads that want the executor, to which the worker gives way. Relaxed: it is only a hint.
    wanted: AtomicUsize,
}

pub fn add(device: Device, space: Space) -> &'static Gpu {
    let ordinal = device.ordinal;
    let gpu = GPUS[ordinal as usize].get_or_init(|| {
        Box::new(Gpu {
            device,
            space: Mutex::new(space),
            executor: Mutex::default(),
            wanted: AtomicUsize::new(0),
        })
    });
    SERVED.fetch_or(1 << ordinal, Relaxed);
    gpu
}

#[inline]
pub fn get(ordinal: CUdevice) -> Result<&'static Gpu> {
    let gpu = GPUS.get(ordinal as usize).and_then(OnceLock::get);
    gpu.map(|it| &**it).ok_or(CUDA_ERROR_INVALID_DEVICE)
}

#[inline]
pub fn at(address: u64) -> Result<&'static Gpu> {
    get(ordinal_at(address).ok_or(CUDA_ERROR_INVALID_VALUE)?)
}

/// Whether a launch could fail for lack of memory.
#[inline]
pub fn may_refuse() -> bool {
    all().any(|gpu| gpu.device.may_refuse.load(Relaxed))
}

/// By their ordinals.
#[inline]
pub fn all() -> impl Iterator<Item = &'static Gpu> {
    let count = u64::BITS - SERVED.load(Relaxed).leading_zeros();
    (0..count as CUdevice).filter_map(|ordinal| get(ordinal).ok())
}

impl Gpu {
    pub fn executor_for_worker(&self) -> MutexGuard<'_, Executor> {
        while self.wanted.load(Relaxed) > 0 {
            std::thread::sleep(POLL);
        }
        lock(&self.executor)
    }

    /// Whether the locks that a pause needs are let go in time.
    pub fn comes_free(&self) -> bool {
        self.wanted.fetch_add(1, Relaxed);
        let comes_free = self.device.comes_free() && patience::comes_free(&self.executor);
        self.wanted.fetch_sub(1, Relaxed);
        comes_free
    }

    fn executor(&self) -> MutexGuard<'_, Executor> {
        self.wanted.fetch_add(1, Relaxed);
        let executor = lock(&self.executor);
        self.wanted.fetch_sub(1, Relaxed);
        executor
    }

    /// Carries out in this thread every command that is due, which is quicker than waking the worker.
    pub fn work(&'static self) -> Result {
        let _relaxed = RelaxedCapture::begin();
        let mut executor = self.executor();
        let mut steps = std::iter::repeat_with(|| executor.step(&self.device, true));
        let last = steps.find(|look| !look.as_ref().is_ok_and(|it| it.has_acted));
        if executor.is_watching() {
            self.device.wake();
        }
        last.transpose().map(drop)
    }

    /// While the guard lives, nothing of ours is queued for the device and no mapping changes.
    /// Wake the worker afterwards.
    pub fn pause(&'static self) -> MutexGuard<'static, Executor> {
        let _relaxed = RelaxedCapture::begin();
        let (mut executor, mut failures) = (self.executor(), 0);
        loop {
            let look = executor.step(&self.device, false);
            failures += usize::from(look.is_err());
            if look.map_or(failures < MOST_FAILURES, |it| it.has_acted) {
                continue;
            } else if !executor.is_copying() && !self.device.lock().engine.is_stock_changing() {
                return executor;
            }
            std::thread::sleep(POLL);
        }
    }
}
