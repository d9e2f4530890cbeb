//! The C surface of the HPVM runtime.
