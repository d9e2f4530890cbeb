//! Fuzzes the engine against a model of the driver.

#![cfg_attr(fuzzing, no_main)]

ulms_fuzz::target!(ulms_fuzz::engine::check);
