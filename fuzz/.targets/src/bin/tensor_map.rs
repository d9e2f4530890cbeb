//! Fuzzes the tensor map against a plain model.

#![cfg_attr(fuzzing, no_main)]

ulms_fuzz::target!(ulms_fuzz::tensor_map::check);
