//! The C surface of the HPVM runtime. The table in `exports` yields the symbols, and also the C
//! header and the LLVM module in `include/`, which a test keeps up to date.

mod exports;
#[cfg(test)]
mod interface;
mod types;
