//! The operands of the GEMM that each thread is in.

use std::cell::Cell;
use std::ops::Range;

pub const NO_OPERANDS: [Range<u64>; 3] = [0..0, 0..0, 0..0];

thread_local!(static OPERANDS: Cell<[Range<u64>; 3]> = const { Cell::new(NO_OPERANDS) });

/// A, B and C of the GEMM that this thread is in; empty ranges outside one.
pub fn operands() -> [Range<u64>; 3] {
    let operands = OPERANDS.replace(NO_OPERANDS);
    OPERANDS.set(operands.clone());
    operands
}

#[inline]
pub fn set(operands: [Range<u64>; 3]) {
    OPERANDS.set(operands);
}
