//! A `libcuda.so.1` that needs no GPU, written from the documentation in `cuda.h`.
//!
//! It holds real bytes and runs streams on a thread of its own. It is stricter than hardware:
//! what would be a race there is error 700 here, with a line on stderr. `docs/simulated-driver.md`
//! lists its settings and what it does not model.
//!
//! All state is in one [`driver::Driver`] behind one lock. `exports` is the C boundary.

// CUDA's own names appear as patterns.
#![allow(non_upper_case_globals)]

mod capture;
mod clock;
mod context;
mod copy;
mod device;
mod driver;
mod exports;
mod graph;
mod handles;
mod kernels;
mod memory;
mod module;
mod packing;
mod ptx;
mod report;
mod scheduler;
mod settings;
mod stall;
mod stream;
mod work;

use cuda_sys_shim::cuda::{CUDA_ERROR_INVALID_VALUE, CUresult};

type Outcome<T = ()> = Result<T, CUresult>;

fn require(condition: bool, error: CUresult) -> Outcome {
    if condition { Ok(()) } else { Err(error) }
}

/// Refuses an argument that breaks a documented rule.
fn valid(condition: bool) -> Outcome {
    require(condition, CUDA_ERROR_INVALID_VALUE)
}

fn complain(message: impl std::fmt::Display) {
    use std::io::Write;
    // A closed stderr is no reason to fail the call.
    let _ = writeln!(std::io::stderr(), "simulated CUDA driver: {message}");
}

// Lets a library's constructor use the driver: glibc's function would have our threads wait for the
// loader's lock, and without it the standard library keeps thread-local destructors itself.
std::arch::global_asm!(
    ".weak __cxa_thread_atexit_impl",
    ".hidden __cxa_thread_atexit_impl"
);
