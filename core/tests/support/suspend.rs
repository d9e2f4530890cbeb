//! Stops a thread at whatever instruction it has reached, by holding it in a signal handler.

use std::os::unix::thread::JoinHandleExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
static HOLD: AtomicBool = AtomicBool::new(false);
static HELD: AtomicBool = AtomicBool::new(false);

fn await_value(flag: &AtomicBool, value: bool) {
    while flag.load(SeqCst) != value {
        thread::sleep(Duration::from_micros(20));
    }
}

extern "C" fn hold(_signal: i32) {
    HELD.store(true, SeqCst);
    await_value(&HOLD, false);
    HELD.store(false, SeqCst);
}

/// Runs `work` while `victim`, which must not have finished, stands still.
pub fn while_suspended<T, R>(victim: &JoinHandle<T>, work: impl FnOnce() -> R) -> R {
    let _turn = ONE_AT_A_TIME.lock().unwrap();
    HOLD.store(true, SeqCst);
    // SAFETY: the handler only uses atomics and sleeps, and the handle keeps the thread's id valid.
    unsafe {
        libc::signal(libc::SIGUSR1, hold as *const () as libc::sighandler_t);
        assert_eq!(libc::pthread_kill(victim.as_pthread_t(), libc::SIGUSR1), 0);
    }
    await_value(&HELD, true);
    let outcome = work();
    HOLD.store(false, SeqCst);
    await_value(&HELD, false);
    // Time to run on, or the next signal would find it at the same instruction.
    thread::sleep(Duration::from_micros(50));
    outcome
}
