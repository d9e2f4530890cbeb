//! The block map, the ring and every paging decision, with no I/O, threads or CUDA.

#![no_std]

extern crate alloc;

pub mod arena;
pub mod arguments;
pub mod gate;
pub mod small_list;
pub mod tables;

mod sync;
