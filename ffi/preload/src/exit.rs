//! The summary and the statistics that a process leaves when it ends.

use std::sync::atomic::Ordering::Relaxed;

use cuda_sys_shim::cuda::*;

use crate::runtime::{guard, is_forked, settings};
use crate::{linker, losses, paged, recorder, signals, statistics};

/// On Linux, and on WSL.
const COMPUTE_DEVICES: [&str; 2] = ["/dev/nvidia-uvm", "/dev/dxg"];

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
    if !is_forked() {
        paged::sockets::remove_own_file();
    }
    let Some(counters) = statistics::if_started() else {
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
        log!(Warn, "{}; {}", counters.cost(), losses::advice(counters));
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
    let has_started = linker::is_driver_loaded()
        && match unsafe { cuDeviceGetCount(&mut count) } {
            CUDA_SUCCESS => true,
            // The driver has been torn down, but its compute device stays mapped.
            CUDA_ERROR_DEINITIALIZED => std::fs::read_to_string("/proc/self/maps")
                .is_ok_and(|maps| COMPUTE_DEVICES.iter().any(|it| maps.contains(it))),
            _ => false,
        };
    if has_started && linker::is_first_copy() && !linker::has_unseen_launches() {
        log!(
            Warn,
            "this program used the CUDA driver without passing through ulms, so nothing was paged"
        );
    }
}
