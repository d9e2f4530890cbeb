//! Sequences of HPVM runtime calls, against plain models.
#![cfg_attr(fuzzing, no_main)]

ulms_fuzz::target!(ulms_fuzz::hpvm::check);
