//! A bounded queue for any number of producers and consumers, and a blocking layer above it.
//!
//! [`Ring`] never waits. [`ChannelWith`] waits for room or for an item: it lingers, then sleeps. The
//! core has no threads, so how to sleep is left to a [`Waiter`]; the `std` feature provides one.

mod channel;
#[cfg(all(feature = "std", not(loom)))]
mod futex;
mod queue;

pub use channel::{ChannelWith, RecvTimeoutError, TryRecvError, TrySendError, Waiter};
#[cfg(all(feature = "std", not(loom)))]
pub use futex::Futex;
pub use queue::{PopError, PushError, Ring};

/// The blocking queue for operating-system threads.
#[cfg(all(feature = "std", not(loom)))]
pub type Channel<T> = ChannelWith<T, Futex>;
