//! The preload library: the CUDA interposer and its engines.
//!
//! `interpose` catches driver calls, `calls` turns each into plain data, `dispatch` hands that to the
//! engine, and the engine carries out what the state machines in `ulms-core` decide.

// The driver's constants keep their C names, and are matched as patterns.
#![allow(non_upper_case_globals)]

#[macro_use]
mod log;

mod arguments;
mod batches;
mod blocks;
mod calls;
mod captures;
mod dispatch;
mod doubts;
mod driver;
mod framework;
mod interpose;
mod kernels;
mod libraries;
mod modules;
mod origins;
mod paged;
mod recorder;
mod runtime;
mod signals;
mod unified;
mod work;
