//! The runtime that programs compiled by HPVM call. The `ulms-ffi` crate exports it to C.
//!
//! The ABI has no status codes. Every operation here returns a [`Result`], and [`guard`] turns a
//! failure into what HPVM's own runtime does: a message on standard output and exit status 1.

pub mod cpu;
pub mod depth_stack;
mod error;
mod handles;
pub mod memory;
pub mod opencl;
mod stdout;
pub mod stream;
pub mod timers;

pub use error::{Error, Result, guard};

/// The one place that names the primitives which the loom models replace.
mod sync {
    pub(crate) use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, atomic};

    pub(crate) use ulms_core::ring::Channel;
}

/// Keeps a value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

/// A poisoned lock means that a panic is already ending the process, so other threads carry on.
fn lock<T>(mutex: &sync::Mutex<T>) -> sync::MutexGuard<'_, T> {
    let locked = mutex.lock();
    locked.unwrap_or_else(std::sync::PoisonError::into_inner)
}
