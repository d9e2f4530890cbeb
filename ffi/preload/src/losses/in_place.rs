//! Kernels that work across the link. They may read their pages many times over, so they are timed.

use std::collections::VecDeque;
use std::sync::{LazyLock, Mutex, Once};

use cuda_sys_shim::cuda::*;
use ulms_core::paging::{Touch, pages_of};

use crate::driver::{Context, EventPool, Stream};
use crate::runtime::{self, lock};
use crate::timer::Timer;

/// About how many times as fast as the link a card's own memory is.
const SPEED_RATIO: f64 = 60.0;
/// More than a stream's queue holds. A kernel that never ends must not make the list grow for ever.
const MOST_RUNNING: usize = 4096;

static TIMED: LazyLock<Mutex<Timed>> = LazyLock::new(Mutex::default);

/// The memory of one operation, in bytes.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub total: u64,
    pub on_host: u64,
    pub largest_block: u64,
}

impl Footprint {
    pub fn of(touches: &[Touch], page_bytes: u64, is_on_host: impl Fn(u64) -> bool) -> Self {
        let ranges = touches.iter().map(|it| &it.range);
        let mut pages = Vec::from_iter(ranges.clone().flat_map(|it| pages_of(it, page_bytes)));
        pages.sort_unstable();
        pages.dedup();
        Self {
            total: pages.len() as u64 * page_bytes,
            on_host: pages.into_iter().filter(|&it| is_on_host(it)).count() as u64 * page_bytes,
            largest_block: ranges.map(|it| it.end - it.start).max().unwrap_or(0),
        }
    }

    /// The share of its time that a kernel would have saved on the card, if it uses all pages alike.
    fn lost_share(&self) -> f64 {
        let added = (SPEED_RATIO - 1.0) * self.on_host as f64 / self.total.max(1) as f64;
        added / (1.0 + added)
    }
}

#[derive(Default)]
struct Timed {
    running: VecDeque<Running>,
    events: EventPool,
}

struct Running {
    timer: Timer,
    lost_share: f64,
    report: Box<dyn FnOnce(u64) + Send>,
}

/// Makes the call. `report` gets the nanoseconds lost, at some later launch or at the end.
pub fn time(
    footprint: Footprint,
    stream: Stream,
    call: &dyn Fn() -> CUresult,
    report: impl FnOnce(u64) + Send + 'static,
) -> CUresult {
    static AT_EXIT: Once = Once::new();
    AT_EXIT.call_once(|| runtime::before_driver_exits(collect_at_exit));
    let timer = stream.context().and_then(|context| {
        let timed = &mut lock(&TIMED);
        timed.collect();
        match timed.running.len() < MOST_RUNNING {
            true => Timer::new(context, &mut timed.events),
            false => Err(CUDA_ERROR_NOT_READY),
        }
    });
    let (status, timer) = Timer::around(timer, stream, call);
    lock(&TIMED).running.extend(timer.map(|timer| Running {
        timer,
        lost_share: footprint.lost_share(),
        report: Box::new(report),
    }));
    status
}

/// The context may be about to end, and its events with it.
pub fn before_end_of(context: Context) {
    let timed = &mut lock(&TIMED);
    timed.collect();
    timed.running.retain(|it| it.timer.context != context);
    timed.events.forget(context);
}

extern "C" fn collect_at_exit() {
    // A signal handler may be exiting from under the holder of the lock.
    let collect = || (runtime::try_lock(&TIMED).iter_mut()).for_each(|it| it.collect());
    if !runtime::is_forked() {
        runtime::guard((), collect);
    }
}

impl Timed {
    fn collect(&mut self) {
        while let Some(oldest) = self.running.pop_front() {
            match oldest.timer.nanoseconds() {
                Err(CUDA_ERROR_NOT_READY) => return self.running.push_front(oldest),
                nanos => (oldest.report)((nanos.unwrap_or(0) as f64 * oldest.lost_share) as u64),
            }
            oldest.timer.give_back(&mut self.events);
        }
    }
}
