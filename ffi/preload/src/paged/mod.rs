//! The paged engine. The program's allocations are ranges of reserved addresses, and the engine maps
//! device memory under the pages that queued work needs.
//!
//! One lock guards all of its [`state`]. A launching thread finds the blocks that its work can
//! [`reach`], waits until they are in place ([`operation`]), and leaves a [`fences`] entry behind.
//! The [`worker`] thread retires fences and carries out the [`moves`] that the core's pager orders.
//! While the job fits, none of that runs ([`mode`]).
//!
//! Locks are taken in this order: [`mappings`], the worker, the state.

mod allocations;
mod anchors;
mod clues;
mod contexts;
mod device;
mod faults;
mod fences;
mod foreign;
mod hidden;
pub mod ipc;
pub mod mappings;
mod memory;
mod mode;
mod moves;
mod operation;
mod packing;
mod pools;
mod reach;
mod relocation;
mod scanner;
mod state;
mod tiers;
mod traffic;
mod worker;

pub use allocations::{Description, allocate, describe, free, free_bytes, is_vacant};
pub use anchors::{Anchor, anchor, anchor_for_graph, hold_for_graph, unanchor};
pub use contexts::{around_end_of, is_open_to, open_to_context, open_to_devices, serves};
pub use device::owns;
pub use faults::explain;
pub use fences::{before_capture, before_stream_ends};
pub use foreign::{Foreign, add_foreign, allocate_unpaged, remove_foreign, with_room};
pub use hidden::expect_late_host_writes;
pub use mode::{block_created, block_dropped, has_paged, trim};
pub use operation::{run, while_mapped};
pub use pools::{
    Pool, allocate_in_order, forget_pool, free_in_order, pool_usage, reset_pool_peak,
    set_pool_caching,
};
