//! Settings and statistics that the `ulms` command and the preload library share.
//!
//! The command checks a value with the parser that the library later reads it with, so the two
//! cannot disagree. This crate is linked into users' processes: it depends on `libc` alone.

mod amount;
mod claims;
mod counters;
mod host_memory;
mod kernel_names;
mod memfd;
mod output_path;
mod published;
mod settings;

pub use amount::{Amount, Size};
pub use claims::{Activity, Claim, FoundClaim, Moment};
pub use counters::Counters;
pub use host_memory::usable_host_memory;
pub use kernel_names::KernelNames;
pub use memfd::users_processes;
pub use output_path::{anchor_path, expand_path};
pub use settings::{Analysis, Engine, LogLevel, Packing, Problem, Rdma, Relay, Settings, variable};
