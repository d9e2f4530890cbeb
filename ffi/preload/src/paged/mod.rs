//! The paged engine's executor. The program's allocations are ranges of reserved addresses, and each
//! GPU's [`ulms_core::engine::Engine`] says what to map under them.
//!
//! A launching thread finds the blocks that its work can [`reach`], and starts a [`flight`]: it
//! latches their pages or else does some [`waiting`], makes its call, and leaves a fence in its lane.
//! The GPU's [`worker`] tells the engine what has happened, and its [`executor`] carries out the
//! commands. While the job fits, none of that runs ([`mode`]).
//!
//! Locks are taken in this order: the [`steward`]s', the [`promises`], a GPU's [`space`], the [`mode`]'s, a GPU's
//! executor, a lane, and a GPU's engine ([`device`]). Those of several GPUs go by their ordinals.

mod addresses;
mod allocations;
mod anchors;
mod budget;
mod caches;
mod carrier;
mod clues;
mod contexts;
mod device;
mod executor;
mod faults;
mod figures;
mod flight;
mod foreign;
mod gpu;
mod growth;
pub mod imports;
pub mod ipc;
pub mod journal;
mod lanes;
mod limits;
mod link;
pub mod mappings;
mod mode;
mod neighbours;
mod operands;
mod operation;
mod outputs;
mod packing;
pub mod parts;
mod patience;
mod pools;
mod probe;
mod promises;
mod reach;
mod reading;
mod registration;
mod relocation;
pub mod replays;
mod scanner;
mod search;
mod serving;
pub mod sockets;
mod space;
mod start;
mod steward;
mod supply;
mod tables;
mod tidying;
mod tiers;
mod unpaged;
mod unpinning;
mod usage;
mod waiting;
mod worker;
mod writes;

use ulms_platform::memory;

pub use addresses::owns;
pub use allocations::{Description, allocate, describe, free, is_vacant};
pub use anchors::{anchor, anchor_for_graph, hold_for_graph, unanchor};
pub use caches::{is_cache_swollen, note_cache_emptied};
pub use contexts::{Known, note as note_context};
pub use faults::explain;
pub use figures::figures;
pub use foreign::Foreign;
pub use gpu::may_refuse;
pub use lanes::unfinished_operations;
pub use mode::has_paged;
pub use operation::{run, while_mapped};
pub use patience::{PATIENCE, begin_exit, comes_free, is_exiting, poll_until};
pub use pools::{allocate_in_order, free_in_order};
pub use probe::PROBE;
pub use registration::{add_foreign, remove_foreign};
pub use search::{expect_late_host_writes, has_late_host_writes};
pub use serving::{
    around_end_of, before_capture, before_stream_ends, is_open_to, open_to_context,
    open_to_devices, serves,
};
pub use space::Anchor;
pub use start::finish as finish_start;
pub use steward::note_work;
pub use supply::{block_created, block_dropped};
pub use tidying::trim;
pub use unpaged::{after_refusal, allocate_unpaged, make_context, until_accepted, with_room};
pub use usage::{
    Pool, forget_pool, is_pool_warm_up, pool_usage, reset_pool_peak, set_pool_threshold,
};
