//! Each GPU's second thread, which changes the budget when the card changes and the program makes
//! no call. It pins and waits, which the worker must not.

use std::sync::{Mutex, MutexGuard, Once};
use std::time::{Duration, Instant};

use ulms_core::paging::Tier;

use super::gpu::Gpu;
use super::patience::{self, begin_exit, is_exiting, poll_until};
use super::{budget, contexts, supply};
use crate::driver::{RelaxedCapture, Result};
use crate::runtime;

/// Between rounds. A job that fits makes no driver call in them.
const PAUSE: Duration = Duration::from_millis(100);

static ROUND: Mutex<()> = Mutex::new(());

/// While the guard lives, no steward is in the driver. It comes before every other lock.
pub fn keep_out() -> MutexGuard<'static, ()> {
    runtime::lock(&ROUND)
}

/// Without the thread, the budget changes only when the program allocates.
pub fn start(gpu: &'static Gpu) {
    static AT_EXIT: Once = Once::new();
    AT_EXIT.call_once(|| runtime::before_driver_exits(stop));
    let thread = std::thread::Builder::new().name("ulms-steward".into());
    let _ = crate::signals::without_signals(|| thread.spawn(move || run(gpu)));
}

/// The driver is about to be torn down, and must not find a steward inside it.
extern "C" fn stop() {
    begin_exit();
    if !runtime::is_forked() {
        patience::comes_free(&ROUND);
    }
}

fn run(gpu: &'static Gpu) {
    while !is_exiting() && !runtime::is_broken() {
        std::thread::sleep(PAUSE);
        runtime::guard((), || {
            if supply::is_short(&gpu.device.lock().engine) {
                // The next round tries again.
                let _ = rebudget(gpu);
            }
        });
    }
}

fn rebudget(gpu: &'static Gpu) -> Result {
    let (_round, device) = (keep_out(), &gpu.device);
    if is_exiting() {
        return Ok(());
    }
    let _relaxed = RelaxedCapture::begin();
    // A thread that has the space for long is getting memory, and follows the card itself.
    let mut space = None;
    poll_until(Instant::now() + PAUSE, || {
        space = runtime::try_lock(&gpu.space);
        space.is_some()
    });
    let Some(mut space) = space else {
        return Ok(());
    };
    let frames = || device.lock().engine.stock_bytes(Tier::Card);
    let before = frames();
    contexts::on(device.ordinal)?.within(|| {
        budget::follow(device, &mut space)?;
        supply::provide(gpu, &mut space, &(0..0))
    })?;
    if frames() > before {
        // A job that makes no launch must stop paging too.
        device.tidy_soon();
    }
    Ok(())
}
