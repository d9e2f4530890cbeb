//! The maps, the ring and the paging engine, with no I/O, threads or CUDA.

#![no_std]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

pub mod arena;
pub mod arguments;
pub mod block_map;
pub mod costs;
pub mod disjoint;
pub mod engine;
pub mod epoch;
pub mod forecast;
pub mod gate;
pub mod graph;
pub mod hints;
pub mod packing;
pub mod paging;
pub mod prefetch;
pub mod reach;
pub mod roles;
pub mod sampling;
pub mod shapes;
pub mod sharing;
pub mod small_list;
pub mod swelling;
pub mod tables;
pub mod tensor_map;
pub mod tracker;

mod recycler;
pub mod ring;
mod sync;
pub mod trace;
pub mod tuning;
