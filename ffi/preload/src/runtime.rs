//! What lasts as long as the process: settings, counters, and the handling of fork and exit.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use cuda_sys_shim::cuda::*;
use ulms_settings::{Counters, Settings};

use crate::{interpose, paged, recorder, signals};

static COUNTERS: OnceLock<&'static Counters> = OnceLock::new();
/// Set in a forked child before it has a second thread, so Relaxed is enough.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// A panic may have left some state half changed. Relaxed: that state's own lock orders it.
static IS_BROKEN: AtomicBool = AtomicBool::new(false);

/// Read when first needed, so that a program which never uses CUDA is left alone.
#[inline]
pub fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| {
        let (settings, problems) = Settings::from_env();
        if settings.log_level >= ulms_settings::LogLevel::Warn {
            problems
                .iter()
                .for_each(|problem| crate::log::write_line(format_args!("{problem}")));
        }
        if let Some(factor) = settings.gpu_memory_factor
            && settings.log_level >= ulms_settings::LogLevel::Info
        {
            crate::log::write_line(format_args!(
                "{}",
                crate::framework::factor::announcement(factor)
            ));
        }
        settings
    })
}

/// The statistics. Nothing is ordered by them, so every access is Relaxed.
#[inline]
pub fn counters() -> &'static Counters {
    COUNTERS.get_or_init(|| {
        // SAFETY: the handler only stores to an atomic, which is allowed after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(after_fork)) };
        recorder::start();
        Counters::publish()
    })
}

/// The driver refuses a child forked after it started, and our locks and thread did not come along.
/// Every call of such a child is forwarded untouched.
#[inline]
pub fn is_forked() -> bool {
    IS_FORKED.load(Relaxed)
}

extern "C" fn after_fork() {
    IS_FORKED.store(true, Relaxed);
}

/// Runs `handler` at exit, before the driver's own teardown if the driver has started by now.
pub fn before_driver_exits(handler: extern "C" fn()) {
    // SAFETY: a preloaded library stays mapped until the process ends.
    unsafe { libc::atexit(handler) };
}

/// Keeps a panic from reaching C, which gets `on_panic` instead.
#[inline]
pub fn guard<T>(on_panic: T, body: impl FnOnce() -> T) -> T {
    let body = || {
        panic_if_asked("exports");
        body()
    };
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| {
        break_down();
        on_panic
    })
}

/// Lets the tests make a debug build panic at `place`.
#[inline]
pub fn panic_if_asked(place: &str) {
    debug_assert!(std::env::var_os("ULMS_DEBUG_PANIC").is_none_or(|asked| asked != place));
}

#[cold]
pub fn break_down() {
    if !IS_BROKEN.swap(true, Relaxed) {
        crate::log::write_line(format_args!(
            "an internal error has stopped ulms; CUDA calls now fail rather than risk wrong data"
        ));
    }
}

/// After a panic, nothing that we know of the program's memory can be trusted.
#[inline]
pub fn is_broken() -> bool {
    IS_BROKEN.load(Relaxed)
}

/// After a panic the hooks refuse every call, so only the work at exit finds a lock poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs after the program's own exit handlers, which may still use the GPU.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = {
    extern "C" fn at_unload() {
        guard((), report);
    }
    at_unload
};

fn report() {
    let Some(counters) = COUNTERS.get() else {
        return warn_if_bypassed();
    };
    // A launcher that only counts the GPUs must not overwrite the statistics of its job.
    if is_forked()
        || counters.launches.load(Relaxed) + counters.peak_allocated_bytes.load(Relaxed) == 0
    {
        return;
    }
    recorder::finish();
    if paged::has_paged() {
        log!(Warn, "{}", counters.summary());
    }
    if let Some(pattern) = &settings().stats {
        let path = ulms_settings::expand_path(pattern);
        let write = || std::fs::write(&path, counters.to_json());
        if let Err(error) = signals::without_write_signals(write) {
            log!(
                Error,
                "cannot write the statistics to {}: {error}",
                path.display()
            );
        }
    }
}

fn warn_if_bypassed() {
    let mut count = 0;
    // SAFETY: the output is a local. Without a loaded driver the call goes nowhere.
    let has_started = interpose::is_driver_loaded()
        && match unsafe { cuDeviceGetCount(&mut count) } {
            CUDA_SUCCESS => true,
            // The driver has been torn down, but its compute device stays mapped.
            CUDA_ERROR_DEINITIALIZED => std::fs::read_to_string("/proc/self/maps")
                .is_ok_and(|maps| maps.contains("/dev/nvidia-uvm")),
            _ => false,
        };
    if has_started && interpose::is_first_copy() {
        log!(
            Warn,
            "this program used the CUDA driver without passing through ulms, so nothing was paged"
        );
    }
}
