//! The strided batches of the cuBLAS call that a thread is in. Their stride may lead from one block
//! into another, and its kernels' arguments do not show that.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ulms_core::epoch::enter;

use crate::blocks::TRACKER;
use crate::captures;

/// Matrices at equal distances.
#[derive(Clone, Copy)]
pub struct Batch {
    pub first: u64,
    pub step_bytes: i64,
    pub count: u64,
}

pub const NONE: Batch = Batch {
    first: 0,
    step_bytes: 0,
    count: 0,
};

thread_local!(static CURRENT: Cell<[Batch; 4]> = const { Cell::new([NONE; 4]) });

/// Relaxed: the program orders a capture before the use of its graph.
static WAS_CAPTURED: AtomicBool = AtomicBool::new(false);

pub fn begin(batches: [Batch; 4]) {
    CURRENT.set(batches);
    if captures::is_any_under_way() {
        for_each_further_block(|_| WAS_CAPTURED.store(true, Relaxed));
    }
}

/// For a launch that another thread is to make.
pub fn current() -> [Batch; 4] {
    CURRENT.get()
}

/// Runs `body` as if inside the call that had `batches`.
pub fn within<T>(batches: [Batch; 4], body: impl FnOnce() -> T) -> T {
    let own = CURRENT.replace(batches);
    let outcome = body();
    CURRENT.set(own);
    outcome
}

pub fn end() {
    CURRENT.set([NONE; 4]);
}

/// Whether some graph may have a batch that spans blocks. Its nodes do not tell which graph.
pub fn was_one_captured() -> bool {
    WAS_CAPTURED.load(Relaxed)
}

/// Visits an address in each block that a current batch has a matrix in, after its first block.
#[inline]
pub fn for_each_further_block(mut visit: impl FnMut(u64)) {
    for batch in CURRENT.get() {
        let (mut index, step) = (0, batch.step_bytes.unsigned_abs());
        while index < batch.count && batch.count > 1 && step > 0 {
            let distance = batch.step_bytes.wrapping_mul(index as i64);
            let address = batch.first.wrapping_add_signed(distance);
            let Some(block) = TRACKER.resolve(address, &enter()) else {
                break;
            };
            if index > 0 {
                visit(address);
            }
            let room = match batch.step_bytes > 0 {
                true => block.range.end - 1 - address,
                false => address - block.range.start,
            };
            index += room / step + 1;
        }
    }
}
