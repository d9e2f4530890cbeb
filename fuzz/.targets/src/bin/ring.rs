//! The fuzz target for [`ulms_fuzz::ring`].

#![cfg_attr(fuzzing, no_main)]

ulms_fuzz::target!(ulms_fuzz::ring::check);
