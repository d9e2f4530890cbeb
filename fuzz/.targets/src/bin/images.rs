//! Fuzzes the reader of CUDA images.

#![cfg_attr(fuzzing, no_main)]

ulms_fuzz::target!(ulms_fuzz::images::check);
