//! What the program got from the driver's interface.

use core::ops::Range;

/// What an allocation came from, by the driver's handle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Owner {
    /// Its engine keeps that to itself.
    #[default]
    Unknown,
    /// It goes when this context does.
    Context(usize),
    /// A stream-ordered pool.
    Pool(usize),
    /// It is only addresses, under which the program maps handles.
    Reservation,
    /// One such handle.
    Handle(u64),
}

/// Addresses that have memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    /// What the program asked for.
    pub range: Range<u64>,
    /// Where it got them.
    pub owner: Owner,
    /// No other allocation has had it.
    pub id: u64,
}
