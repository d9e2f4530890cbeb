//! The CUDA driver, as the command itself uses it.

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, sys};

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
