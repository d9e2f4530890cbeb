//! Fuzzes the block map against a plain model.

#![cfg_attr(fuzzing, no_main)]

ulms_fuzz::target!(ulms_fuzz::block_map::check);
