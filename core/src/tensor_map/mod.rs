//! A lock-free map of tensors, which never overlap: a new one is written over whatever was there.
//!
//! An allocator cuts the same memory at new places all the time. In a [block map](crate::block_map)
//! each cut would be several insertions and removals. Here it is usually one exchange.
//!
//! ```
//! use ulms_core::{epoch::Handle, tensor_map::{Phase, TensorMap}};
//!
//! let (map, guard) = (TensorMap::new(), &Handle::register().enter());
//! map.create(0x1000..0x9000, guard, |_| true);
//! assert_eq!(map.release(0x1000, guard), Some(0x1000..0x9000));
//! map.create(0x1000..0x2000, guard, |_| true);
//! let rest = map.get(0x5000, guard).unwrap();
//! assert_eq!((rest.range(), rest.phase), (0x2000..0x9000, Phase::Dropped));
//! ```
//!
//! # Structure
//!
//! A radix tree divides the addresses into *cells*. The *leaf* of a cell lists, in order, every
//! tensor that touches it, so a lookup never looks further. A change of bounds copies the leaf, and
//! a change of phase is made in place. A leaf that overflows is split. A divided cell is whole again
//! once it is empty, or lies inside a new tensor.
//!
//! # Consistency
//!
//! - **Calls are atomic cell by cell.** One whose range spans cells takes them in ascending order, so
//!   a call that overlaps it in time and in addresses may see it half done.
//! - Calls on different addresses never disturb each other. A tensor is live in full from the return
//!   of its `create` until a call releases it or writes over it.
//! - Of the calls that race to release a tensor, or to claim it, exactly one succeeds.
//!
//! # Progress
//!
//! Lookups are wait-free. Changes are lock-free, given an allocator that is.

mod leaf;
mod map;
mod tree;

pub use leaf::{Phase, Tensor};
pub use map::TensorMap;
