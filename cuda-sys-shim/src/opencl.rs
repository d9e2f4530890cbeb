//! OpenCL's status codes, their names, and the raw handles that cross HPVM's C interface.

#![allow(missing_docs, non_camel_case_types)]

include!("generated/opencl.rs");
