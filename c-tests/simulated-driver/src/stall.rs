//! Holding up one call, so that a client can see what goes on beside it.

use std::ffi::{CStr, c_char};

use parking_lot::{Condvar, Mutex};

enum Stall {
    None,
    /// For the next call of this function.
    Set(String),
    Holding,
}

static STALL: Mutex<Stall> = Mutex::new(Stall::None);
static CHANGED: Condvar = Condvar::new();

/// Call without the driver's lock.
pub fn wait_if_chosen(function: &str) {
    let mut stall = STALL.lock();
    if matches!(&*stall, Stall::Set(chosen) if chosen == function) {
        *stall = Stall::Holding;
        CHANGED.notify_all();
        CHANGED.wait_while(&mut stall, |it| matches!(it, Stall::Holding));
    }
}

/// Chooses a function, calls `cause`, and returns once some thread is held up in that function.
#[unsafe(no_mangle)]
unsafe extern "C" fn simulated_cuda_stall(function: *const c_char, cause: extern "C" fn()) {
    // SAFETY: the caller passes a C string.
    *STALL.lock() = Stall::Set(unsafe { CStr::from_ptr(function) }.to_string_lossy().into());
    cause();
    CHANGED.wait_while(&mut STALL.lock(), |it| !matches!(it, Stall::Holding));
}

#[unsafe(no_mangle)]
extern "C" fn simulated_cuda_resume() {
    *STALL.lock() = Stall::None;
    CHANGED.notify_all();
}
