//! The fuzz target for [`ulms_fuzz::arguments`].

#![cfg_attr(fuzzing, no_main)]

ulms_fuzz::target!(ulms_fuzz::arguments::check);
