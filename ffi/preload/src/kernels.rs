//! What is known of each kernel: its name, the layout of its arguments, and its module.

use std::ffi::{CStr, c_char, c_void};
use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock, Mutex};

use cuda_sys_shim::cuda::*;
use rustc_hash::{FxBuildHasher, FxHashMap};
use ulms_core::arguments::find_addresses;
use ulms_core::tables::{Habits, Position};

use crate::driver::{Result, output};
use crate::modules::{self, Module};
use crate::runtime::lock;
use crate::work::{Launch, Word};

static KERNELS: LazyLock<Mutex<FxHashMap<usize, Arc<Kernel>>>> = LazyLock::new(Mutex::default);

pub struct Kernel {
    pub name: String,
    /// A hash of the name, which stays the same when the kernel is loaded again.
    pub kind: u64,
    /// `None` if it was loaded in a way that we did not see.
    pub module: Option<Arc<Module>>,
    /// Its type names a reverse iterator, which holds the address just past its block.
    pub takes_end_pointers: bool,
    pub habits: Mutex<Habits>,
    /// The parameters that are wide enough to hold an address.
    parameters: Vec<Parameter>,
}

struct Parameter {
    index: usize,
    offset: usize,
    bytes: usize,
}

/// Handles are reused after an unload or the end of a context.
pub fn forget_all() {
    lock(&KERNELS).clear();
}

/// Reads a launch's arguments. `None` if the driver does not know the kernel.
///
/// # Safety
/// `parameters` and `extra` are as `cuLaunchKernel` requires.
pub unsafe fn read_launch(
    handle: CUfunction,
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Option<Launch> {
    let mut launch = Launch {
        kernel: find(handle)?,
        words: Default::default(),
    };
    let window = crate::blocks::window();
    let mut scan = |start: *const c_void, bytes: usize, offset: usize| {
        if start.is_null() {
            return;
        }
        // SAFETY: the driver is about to read the same bytes.
        let bytes = unsafe { std::slice::from_raw_parts(start.cast(), bytes) };
        find_addresses(bytes, offset as u64, &window, |within, address| {
            launch.words.push(Word {
                position: ((offset + within) / 8) as Position,
                address,
            });
        });
    };
    if !parameters.is_null() {
        for parameter in &launch.kernel.parameters {
            // SAFETY: the array has an entry for each of the kernel's parameters.
            scan(
                unsafe { *parameters.add(parameter.index) },
                parameter.bytes,
                parameter.offset,
            );
        }
    } else if !extra.is_null() {
        // SAFETY: the caller's.
        let (start, bytes) = unsafe { packed_arguments(extra) };
        scan(start, bytes, 0);
    }
    Some(launch)
}

/// # Safety
/// `extra` is a list of keys and values that ends in `CU_LAUNCH_PARAM_END`.
unsafe fn packed_arguments(mut extra: *mut *mut c_void) -> (*const c_void, usize) {
    let (mut start, mut bytes) = (std::ptr::null_mut(), 0);
    loop {
        // SAFETY: each of these two keys has a value after it, the size being given by address.
        unsafe {
            match u32::try_from(extra.read() as usize) {
                Ok(CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT) => start = *extra.add(1),
                Ok(CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT) => {
                    bytes = (*extra.add(1))
                        .cast::<usize>()
                        .as_ref()
                        .copied()
                        .unwrap_or(0);
                }
                _ => return (start, bytes),
            }
            extra = extra.add(2);
        }
    }
}

fn find(handle: CUfunction) -> Option<Arc<Kernel>> {
    if let Some(kernel) = lock(&KERNELS).get(&(handle as usize)) {
        return Some(kernel.clone());
    }
    // A launch takes either kind of handle, and only the driver can tell them apart.
    let kernel = inspect(Handle::Function(handle))
        .or_else(|_| inspect(Handle::Kernel(handle.cast())))
        .ok()?;
    log!(
        Debug,
        "kernel {}{}",
        kernel.name,
        if kernel.module.is_some() {
            ""
        } else {
            " (module unknown)"
        }
    );
    Some(
        lock(&KERNELS)
            .entry(handle as usize)
            .or_insert(Arc::new(kernel))
            .clone(),
    )
}

#[derive(Clone, Copy)]
enum Handle {
    Function(CUfunction),
    Kernel(CUkernel),
}

fn inspect(handle: Handle) -> Result<Kernel> {
    // SAFETY: the driver checks the handle, and every output is a local.
    let name: *const c_char = output(|name| unsafe {
        match handle {
            Handle::Function(function) => cuFuncGetName(name, function),
            Handle::Kernel(kernel) => cuKernelGetName(name, kernel),
        }
    })?;
    // SAFETY: the name lives as long as the kernel.
    let name = unsafe { CStr::from_ptr(name) }
        .to_string_lossy()
        .into_owned();
    Ok(Kernel {
        parameters: parameters(handle)?,
        kind: FxBuildHasher.hash_one(&name),
        module: module(handle),
        takes_end_pointers: name.contains("reverse_iterator"),
        habits: Mutex::default(),
        name,
    })
}

fn parameters(handle: Handle) -> Result<Vec<Parameter>> {
    let mut parameters = Vec::new();
    for index in 0.. {
        let (mut offset, mut bytes) = (0, 0);
        // SAFETY: the driver checks the handle, and both outputs are locals.
        let status = unsafe {
            match handle {
                Handle::Function(function) => {
                    cuFuncGetParamInfo(function, index, &mut offset, &mut bytes)
                }
                Handle::Kernel(kernel) => {
                    cuKernelGetParamInfo(kernel, index, &mut offset, &mut bytes)
                }
            }
        };
        // Before CUDA 13.2, an index that is refused is the only way to learn the count.
        if status == CUDA_ERROR_INVALID_VALUE {
            break;
        }
        status.check()?;
        if bytes >= size_of::<u64>() {
            parameters.push(Parameter {
                index,
                offset,
                bytes,
            });
        }
    }
    Ok(parameters)
}

fn module(handle: Handle) -> Option<Arc<Module>> {
    // SAFETY: the driver checks the handle, and `output` supplies the only pointer.
    let (own, owner) = unsafe {
        match handle {
            Handle::Function(function) => (
                function as usize,
                output(|module| cuFuncGetModule(module, function)).map(|module| module as usize),
            ),
            Handle::Kernel(kernel) => (
                kernel as usize,
                output(|library| cuKernelGetLibrary(library, kernel))
                    .map(|library| library as usize),
            ),
        }
    };
    owner
        .ok()
        .and_then(modules::find)
        .or_else(|| modules::find(own))
}
