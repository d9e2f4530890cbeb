//! Memory allocated in a capture. The driver keeps it, and it comes out of the budget for as long as
//! something could still use it.

use std::sync::{LazyLock, Mutex};

use rustc_hash::FxHashMap;

use crate::paged;
use crate::runtime::lock;

static BY_ADDRESS: LazyLock<Mutex<FxHashMap<u64, Allocation>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    /// The captures under way. They are not told apart, which can only keep memory counted longer.
    Captures,
    Graph(usize),
    Executable(usize),
}

#[derive(Default)]
struct Allocation {
    holders: Vec<Holder>,
    /// Whether the graph frees it too.
    is_scratch: bool,
}

pub fn allocated(address: u64) {
    let allocation = Allocation {
        holders: vec![Holder::Captures],
        is_scratch: false,
    };
    lock(&BY_ADDRESS).insert(address, allocation);
}

/// Each replay uses the address again, so it lasts as long as the graph.
pub fn freed(address: u64) {
    let mut allocations = lock(&BY_ADDRESS);
    let allocation = allocations.entry(address).or_default();
    allocation.is_scratch = true;
    allocation.holders.push(Holder::Captures);
}

/// What `from` holds, `to` now holds as well.
pub fn share(from: Holder, to: Holder) {
    lock(&BY_ADDRESS).retain(|_, allocation| {
        if !allocation.holders.contains(&from) || allocation.holders.contains(&to) {
            return true;
        }
        allocation.holders.push(to);
        // What a replay leaves allocated outlives the graph, until the program frees it.
        allocation.is_scratch || !matches!(to, Holder::Executable(_))
    });
}

/// Gives the budget back what only `holder` held.
pub fn release(holder: Holder) {
    let mut allocations = lock(&BY_ADDRESS);
    // Asked under the lock, so that a capture which begins now keeps what it allocates.
    if holder == Holder::Captures && crate::captures::is_any_under_way() {
        return;
    }
    let unheld = allocations.extract_if(|_, allocation| {
        allocation.holders.retain(|&other| other != holder);
        allocation.holders.is_empty()
    });
    unheld.for_each(|(address, _)| paged::remove_foreign(address));
}
