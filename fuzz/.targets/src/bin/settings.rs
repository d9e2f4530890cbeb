//! The fuzz target for [`ulms_fuzz::settings`].

#![cfg_attr(fuzzing, no_main)]

ulms_fuzz::target!(ulms_fuzz::settings::check);
