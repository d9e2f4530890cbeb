//! A kernel's attributes, which relayed launches must find as they were.

use cuda_sys_shim::cuda::*;

use super::call::{Call, Real};
use super::memory::insistent;
use crate::driver::{Result, output};
use crate::gate::GATE;
use crate::relay;

/// Libraries set the same value before every launch, which is no reason to wait for the relay.
pub fn set(call: &Call<impl Real>, value: i32, get: impl FnOnce(*mut i32) -> CUresult) -> Result {
    if !GATE.is_paging() || output(get) != Ok(value) {
        relay::catch_up()?;
    }
    insistent(call).forward()
}
