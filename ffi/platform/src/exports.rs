//! Recognising the driver's functions by their addresses.
//!
//! On WSL, `libcuda.so.1` only loads the real driver, whose own addresses `cuGetProcAddress` gives.

use std::ffi::CStr;
use std::mem::MaybeUninit;

/// No launch can be paged unless this function is recognised.
pub const LAUNCH: &CStr = c"cuLaunchKernel";
/// What to say if it is not.
pub const UNRECOGNISED: &str = "cuGetProcAddress gives functions that the driver does not export";

/// Whether a file is the driver, or a loader in front of it.
pub fn is_driver_file(path: &CStr) -> bool {
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next();
    name.is_some_and(|it| it.starts_with(b"libcuda.so") || it.starts_with(b"libcuda_loader.so"))
}

/// Whether some file of the driver's exports `address` as `name`.
pub fn is_drivers_export(address: usize, name: &CStr) -> bool {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the address is only looked up, and zeros are a valid answer. The names that come with
    // a symbol last while its file is loaded.
    unsafe {
        libc::dladdr(address as _, found.as_mut_ptr());
        let found = found.assume_init();
        !(found.dli_sname.is_null() || found.dli_fname.is_null())
            && found.dli_saddr.addr() == address
            && CStr::from_ptr(found.dli_sname) == name
            && is_driver_file(CStr::from_ptr(found.dli_fname))
    }
}
