//! The `ulms` command.

fn main() {}
