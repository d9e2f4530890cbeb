//! Timers. A set may be switched and printed from several threads; a lone timer may not.

pub(crate) mod device_time;
mod layout;
mod set;
mod subtimers;
mod turns;

use std::ffi::{CStr, c_void};
use std::sync::Once;

use rustix::time::{ClockId, clock_gettime};

use crate::{Error, Result, stdout};
use layout::CATEGORIES;
pub use layout::{CATEGORY_NAMES, Timer, TimerId, TimerSet};
use turns::Turn;

#[inline]
fn now() -> u64 {
    // This calls the kernel's vDSO directly, which is quicker than through libc.
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Checks a timer's address.
#[inline]
pub fn present(timer: Option<&mut Timer>) -> Result<&mut Timer> {
    timer.ok_or_else(|| Error::null("timer"))
}

/// Stops `timer` and sets it to zero.
#[inline]
pub fn reset(timer: &mut Timer) {
    *timer = Timer::default();
}

/// Starts `timer`, unless it is running.
#[inline]
pub fn start(timer: &mut Timer) {
    timer.start(now);
}

/// Stops `timer`, unless it is stopped.
#[inline]
pub fn stop(timer: &mut Timer) {
    timer.stop(now);
}

/// The seconds that `timer` had run when it was last stopped.
pub fn elapsed_seconds(timer: &mut Timer) -> f64 {
    elapsed_seconds_quickly(timer).unwrap_or_else(|| {
        stdout::note("Elapsed time from a running timer is inaccurate");
        timer.seconds()
    })
}

/// [`elapsed_seconds`], unless that would print a warning.
#[inline]
pub fn elapsed_seconds_quickly(timer: &Timer) -> Option<f64> {
    (timer.running == 0).then(|| timer.seconds())
}

/// A set that C owns, and that other threads may be using.
pub struct SharedSet(*mut TimerSet);

impl SharedSet {
    /// # Safety
    /// `set` must be null or valid while the result lives. Every method but
    /// [`initialize`](Self::initialize) needs it initialised.
    pub unsafe fn new(set: *mut TimerSet) -> Self {
        Self(set)
    }

    /// The set that a compiled program keeps in the variable at `slot`.
    ///
    /// # Safety
    /// As for [`new`](Self::new), of the pointer in `slot`.
    pub unsafe fn in_slot(slot: Option<&*mut c_void>) -> Result<Self> {
        let set = slot.ok_or_else(|| Error::null("timer set's address"))?;
        Ok(Self(set.cast()))
    }

    /// Makes a set with `malloc`, so that the program may free it.
    pub fn allocate() -> Result<*mut c_void> {
        // SAFETY: `malloc` has no preconditions.
        let set = unsafe { libc::malloc(size_of::<TimerSet>()) };
        Self(set.cast()).initialize().map(|()| set)
    }

    /// Sets every timer to zero and starts the wall clock, whatever the memory held.
    pub fn initialize(self) -> Result {
        if self.0.is_null() {
            return Err(Error::null("timer set"));
        }
        // In place, because moving a set costs more than the rest of this call.
        // SAFETY: valid, by the promise made to `new`; and all zeros is the default set.
        unsafe {
            self.0.write_bytes(0, 1);
            (*self.0).wall_begin = now();
        }
        Ok(())
    }

    /// Frees the subtimers and the marker. The categories' times stay readable.
    pub fn destroy(self) -> Result {
        self.with(|set| {
            if set.current != TimerId::NONE {
                set.switch(TimerId::NONE, None, now());
            }
            set.marker = None;
            set.subtimers = Default::default();
        })
    }

    /// Adds a subtimer, with a copy of `label`, to the category `id`.
    pub fn add_subtimer(self, label: Option<&CStr>, id: TimerId) -> Result {
        let label = label.ok_or_else(|| Error::null("label"))?;
        check(id)?;
        self.with(|set| set.add_subtimer(id, label))
    }

    /// Charges the time from now on to `id`, and to its subtimer called `label` if it has one.
    pub fn switch(self, label: Option<&CStr>, id: TimerId) -> Result {
        check(id)?;
        self.with(|set| set.switch(id, label, now()))
    }

    /// Like [`switch`](Self::switch), but a program may get here before it has made its set.
    pub fn switch_if_made(self, id: TimerId) -> Result {
        static WARNED: Once = Once::new();
        if self.0.is_null() {
            let warning = "llvm_hpvm_switchToTimer: the timer set is null, so nothing is timed";
            WARNED.call_once(|| stdout::note(warning));
            return Ok(());
        }
        self.switch(None, id)
    }

    /// Prints every category and subtimer.
    pub fn print(self) -> Result {
        self.with(|set| set.report(now())).map(stdout::print)
    }

    /// Like [`print`](Self::print), under a heading.
    pub fn print_named(self, name: Option<&CStr>) -> Result {
        let report = self.with(|set| set.report(now()))?;
        print_named(name.unwrap_or(c"Anonymous"), &report);
        Ok(())
    }

    fn with<T>(self, access: impl FnOnce(&mut TimerSet) -> T) -> Result<T> {
        let _turn = Turn::with(self.0);
        // SAFETY: valid by the promise made to `new`, and every access has a turn.
        let set = unsafe { self.0.as_mut() };
        set.map(access).ok_or_else(|| Error::null("timer set"))
    }
}

fn check(TimerId(id): TimerId) -> Result {
    if id as usize >= CATEGORIES {
        let last = CATEGORIES - 1;
        return Err(Error::new(format!(
            "timer {id} is out of range: the last is {last}"
        )));
    }
    Ok(())
}

fn print_named(name: &CStr, report: &[u8]) {
    stdout::print([b"Printing HPVM Timer: ", name.to_bytes(), b"\n", report].concat());
}
