//! The maps, the ring and the paging policy, with no I/O, threads or CUDA.

#![no_std]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

pub mod arena;
pub mod arguments;
pub mod block_map;
pub mod disjoint;
pub mod epoch;
pub mod forecast;
pub mod gate;
pub mod hints;
pub mod mover;
pub mod packing;
pub mod prefetch;
pub mod reach;
pub mod small_list;
pub mod tables;
pub mod tensor_map;
pub mod tracker;

pub mod paging;
mod recycler;
pub mod ring;
mod sync;
pub mod trace;
pub mod tuning;
