//! What every caller of the driver needs.

use std::mem::MaybeUninit;

use cuda_sys_shim::cuda::*;

/// The outcome of a driver call.
pub type Result<T = (), E = CUresult> = std::result::Result<T, E>;

/// Calls a driver function with one output.
pub fn output<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::zeroed();
    call(value.as_mut_ptr()).check()?;
    // SAFETY: the driver's outputs are C types, for which zeros and whatever it wrote are valid.
    Ok(unsafe { value.assume_init() })
}

/// Makes a call a few times if need be. For one whose failure nobody else could make good.
pub fn insist<T>(call: impl Fn() -> Result<T>) -> Result<T> {
    const ATTEMPTS: usize = 4;
    (1..ATTEMPTS).fold(call(), |outcome, _| outcome.or_else(|_| call()))
}

/// What a device says of itself.
pub fn device_attribute(device: CUdevice, attribute: CUdevice_attribute) -> Result<i32> {
    // SAFETY: `output` supplies the only pointer.
    output(|value| unsafe { cuDeviceGetAttribute(value, attribute, device) })
}

/// Read and write access for a device.
pub fn access_for(device: CUdevice) -> CUmemAccessDesc {
    CUmemAccessDesc {
        location: CUmemLocation {
            type_: CU_MEM_LOCATION_TYPE_DEVICE,
            id: device,
        },
        flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    }
}
