//! Whose code a kernel or a call is.

use std::ffi::c_void;
use std::path::Path;

use crate::linker::{Segment, segment_at};

/// These hand their buffers to network cards and other processes by ways that we cannot see.
const COMMUNICATION_LIBRARIES: [&str; 6] = [
    "libnccl",
    "libnvshmem",
    "libuct",
    "libucp",
    "libfabric",
    "libcufile",
];
/// The kernels of these get plain pointers into their blocks, directly or in tables.
const KNOWN_LIBRARIES: [&str; 9] = [
    "libtorch_cuda",
    "libcublas",
    "libcudnn",
    "libcufft",
    "libcurand",
    "libcusolver",
    "libcusparse",
    "libnccl",
    "xla_cuda_plugin",
];
/// So do those that `torch.compile` and CuPy generate, whose names begin like this.
const KNOWN_GENERATORS: [&str; 6] = [
    "triton_poi_",
    "triton_red_",
    "triton_per_",
    "triton_tem_",
    "triton_for_",
    "cupy_",
];
/// Enough to get past our own frames and those of the CUDA runtime.
const CALLERS_TO_CHECK: usize = 12;

fn is_one_of(files: &[&str], segment: &Segment) -> bool {
    let path = segment.path.to_string_lossy();
    let name = Path::new(&*path).file_name().and_then(|name| name.to_str());
    name.is_some_and(|name| files.iter().any(|file| name.starts_with(file)))
}

/// The files of the functions on this thread's stack, innermost first.
fn callers() -> impl Iterator<Item = Segment> {
    let mut callers = [std::ptr::null_mut::<c_void>(); CALLERS_TO_CHECK];
    // SAFETY: the array has room for that many.
    let count = unsafe { libc::backtrace(callers.as_mut_ptr(), CALLERS_TO_CHECK as i32) };
    let callers = callers.into_iter().take(count as usize);
    callers.filter_map(|caller| segment_at(caller))
}

/// Whether the allocation being made must stay with the driver.
pub fn is_for_communication() -> bool {
    callers().any(|caller| is_one_of(&COMMUNICATION_LIBRARIES, &caller))
}

/// Whether the image being loaded is a known library's: one of the constants in `file`, or else made
/// by the library that loads it.
pub fn is_known_image(file: Option<Segment>) -> bool {
    let loader = || {
        let own = segment_at(is_known_image as *const c_void)?.base;
        callers().find(|caller| caller.base != own && !is_one_of(&["libcudart"], caller))
    };
    (file.or_else(loader)).is_some_and(|file| is_one_of(&KNOWN_LIBRARIES, &file))
}

pub fn is_generated(kernel: &str) -> bool {
    KNOWN_GENERATORS.iter().any(|it| kernel.starts_with(it))
}
