//! The reports of stock PyTorch's allocator, which are passed on so that its profiler still works.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use super::{tensor_created, tensor_dropped};
use crate::runtime::guard;
use crate::{linker, relay};

/// `c10::reportMemoryUsageToProfiler(void*, int64_t, size_t, size_t, c10::Device)`.
type Report = unsafe extern "C" fn(*mut c_void, i64, usize, usize, u64);
const REPORT: &CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
/// The low byte of a `c10::Device`.
const DEVICE_TYPE_CUDA: u8 = 1;

/// PyTorch's allocators call this for every block, whether or not a profiler is listening.
#[unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")]
unsafe extern "C" fn report_memory_usage(
    block: *mut c_void,
    change: i64,
    allocated: usize,
    reserved: usize,
    device: u64,
) {
    static ORIGINAL: OnceLock<Option<Report>> = OnceLock::new();
    if device as u8 == DEVICE_TYPE_CUDA {
        guard((), || match u64::try_from(change) {
            Ok(bytes) => relay::report(tensor_created::<false>, block as u64, bytes),
            Err(_) => relay::report(|address, _| tensor_dropped(address), block as u64, 0),
        });
    }
    // Looked up outside the lock, which a thread inside `dlopen` could be waiting for.
    let original = ORIGINAL.get().copied().unwrap_or_else(|| {
        // Python loads PyTorch in a local scope, which RTLD_NEXT does not search.
        let next = linker::find_next(REPORT);
        let address = if next.is_null() {
            linker::find_in_library(c"libc10.so", REPORT)
        } else {
            next
        };
        // SAFETY: null, or the function whose mangled name spells this signature.
        *ORIGINAL
            .get_or_init(|| unsafe { std::mem::transmute::<*mut c_void, Option<Report>>(address) })
    });
    if let Some(original) = original {
        // SAFETY: the caller's own arguments.
        unsafe { original(block, change, allocated, reserved, device) };
    }
}
