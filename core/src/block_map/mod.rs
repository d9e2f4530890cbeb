//! A lock-free map from ranges of 64-bit addresses to values.
//!
//! Blocks may be of any length, empty too, and may touch, nest or overlap. A block's bounds are its
//! identity: no two have the same start and end. Tensors, which replace what they overlap, have a
//! [map of their own](crate::tensor_map).
//!
//! ```
//! use ulms_core::{block_map::BlockMap, epoch::Handle};
//!
//! let map = BlockMap::new();
//! let guard = &Handle::register().enter(); // or `epoch::enter()`, with the `std` feature
//! map.insert(0x1000..0x9000, "allocation", guard);
//! map.insert(0x2000..0x2400, "tensor", guard);
//! assert_eq!(map.find(0x2010, guard).map(|block| *block.value()), Some("tensor"));
//! map.remove(0x2000, guard);
//! assert_eq!(map.find(0x2010, guard).map(|block| *block.value()), Some("allocation"));
//! ```
//!
//! # Structure
//!
//! A radix tree over start addresses, six bits a level, with a node only where two paths part. A
//! block is linked once, however long it is. Each link bounds the length of the blocks below it,
//! which tells a search how far back to look. A node goes when its last occupant does, so there are
//! at most 11 nodes for each block that is present, and usually one for dozens. Blocks that share
//! a start share a list, which each change to them copies.
//!
//! # Consistency
//!
//! - **Calls that name a block by its bounds are linearizable**: [`insert`](BlockMap::insert),
//!   [`acquire`](BlockMap::acquire), [`release`](BlockMap::release),
//!   [`get_exact`](BlockMap::get_exact) and [`remove_block`](BlockMap::remove_block). So are
//!   [`get`](BlockMap::get) and [`remove`](BlockMap::remove) where blocks do not share a start.
//! - **Searches are atomic block by block, not as a whole.** [`find`](BlockMap::find),
//!   [`scan`](BlockMap::scan) and the calls built on it see every block that is present throughout
//!   the call, once, and no block that is absent throughout. A block that comes or goes meanwhile
//!   may be seen or not.
//! - A block is removed by exactly one call, which is the one that reports it.
//! - A block that a call returns stays readable until the guard is dropped, even if it is removed.
//!   Its value is dropped later, on any thread.
//!
//! # Progress
//!
//! Lookups and scans are wait-free. Changes are lock-free, given an allocator that is: a thread
//! stalled anywhere stops no other, though nothing is freed while it holds a guard.

mod block;
mod map;
mod node;
mod read;
mod write;

pub use block::Block;
pub use map::{BlockMap, Released};
pub use read::Order;
pub use write::Insertion;
