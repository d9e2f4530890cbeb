//! The CUDA driver, as the command itself uses it.

use anyhow::{Context, Result, ensure};
use cuda_sys_shim::cuda::{cuGetProcAddress_v2, entry};
use cudarc::driver::{CudaContext, sys};
use ulms_platform::exports::{LAUNCH, is_drivers_export};

/// How many GPUs there are: at least one, or else an error that says why there is none.
pub fn count() -> Result<usize> {
    // SAFETY: loading the driver runs its initialisers, which have no preconditions. Every other
    // cudarc call panics if the library is missing, so this comes first.
    let is_present = unsafe { sys::is_culib_present() };
    ensure!(is_present, "libcuda.so.1 was not found");
    let count = CudaContext::device_count().context("the CUDA driver did not start")?;
    ensure!(count > 0, "the CUDA driver found no GPU");
    Ok(count as usize)
}

/// Lets the code that is shared with the library call the driver that [`count`] has loaded.
pub fn lend_driver() {
    cuda_sys_shim::set_resolver(|name| {
        // SAFETY: the driver is loaded and stays so, and only the symbol's address is taken.
        let symbol = unsafe { sys::culib().get(name.to_bytes_with_nul()) };
        symbol.map_or(std::ptr::null_mut(), |address| *address)
    });
}

/// Whether the library can tell the function that CUDA's runtime is given for launches. Call
/// [`lend_driver`] first.
pub fn is_launch_recognised() -> bool {
    let (mut found, status) = (std::ptr::null_mut(), std::ptr::null_mut());
    // SAFETY: the name is a C string, the output is a local, and the status is optional.
    unsafe { cuGetProcAddress_v2(LAUNCH.as_ptr(), &mut found, 12000, 0, status) };
    found == entry::cuLaunchKernel.address() || is_drivers_export(found.addr(), LAUNCH)
}
