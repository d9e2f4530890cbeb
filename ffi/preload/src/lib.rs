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
mod collectives;
mod current_gemm;
mod dispatch;
mod doubts;
mod driver;
mod exit;
mod factor;
mod framework;
mod gate;
mod handles;
mod hints;
mod interpose;
mod kernels;
mod libraries;
mod linker;
mod losses;
mod modules;
mod origins;
mod paged;
mod python;
mod recorder;
mod relay;
mod runtime;
mod signals;
mod statistics;
mod stderr;
mod timer;
mod unified;
mod work;
