//! The block map, the ring and every paging decision, with no I/O, threads or CUDA.

#![no_std]

extern crate alloc;

mod sync;
