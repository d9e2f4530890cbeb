//! What is known of each kernel: its name, the layout of its arguments, and its module.

use std::ffi::{CStr, c_char};
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cuda_sys_shim::cuda::*;
use rustc_hash::FxBuildHasher;
use ulms_core::reach::Offsets;
use ulms_core::shapes::AcceptedShapes;
use ulms_core::tables::Habits;

use crate::driver::{Result, output};
use crate::handles::HandleMap;
use crate::modules::{self, Module};
use crate::runtime::settings;
use crate::{doubts, origins};

static KERNELS: HandleMap<Arc<Kernel>> = HandleMap::new();
/// Relaxed: a kernel's first launches read their blocks whatever an upload made of this.
static IS_ANY_CUSTOM: AtomicBool = AtomicBool::new(false);

pub struct Kernel {
    /// The handle, if it is one that serves every context.
    library_handle: Option<usize>,
    pub name: String,
    /// A hash of the name, which stays the same when the kernel is loaded again.
    pub kind: u64,
    /// `None` if it was loaded in a way that we did not see.
    pub module: Option<Arc<Module>>,
    /// Its type names a reverse iterator, which holds the address just past its block.
    pub takes_end_pointers: bool,
    /// It is not from a library that is known to keep its pointers plain.
    pub is_custom: bool,
    is_collective: bool,
    pub habits: Mutex<Habits>,
    pub offsets: Mutex<Offsets>,
    /// Where each parameter lies among the bytes of its arguments.
    pub parameters: Vec<Range<usize>>,
    pub accepted: Mutex<AcceptedShapes>,
    /// Relaxed: the thread that finds the reason acts on it itself.
    is_doubted: AtomicBool,
}

impl Kernel {
    /// From now on it runs with all memory mapped.
    pub fn doubt(&self, reason: &str) {
        if !self.is_doubted.swap(true, Relaxed) {
            log!(Info, "{} runs with all memory mapped: {reason}", self.name);
        }
    }

    /// It talks to other GPUs, through memory that holds addresses of anything.
    #[inline]
    pub fn is_collective(&self) -> bool {
        self.is_collective
    }

    #[inline]
    pub fn is_doubted(&self) -> bool {
        self.is_doubted.load(Relaxed) || (self.is_custom && doubts::has_any())
    }
}

/// Whether a custom kernel has been seen. Until then, uploads need no close reading.
pub fn is_any_custom() -> bool {
    IS_ANY_CUSTOM.load(Relaxed)
}

/// Handles are reused after an unload or the end of a context.
pub fn forget_all() {
    KERNELS.clear();
}

/// `None` until it has been found.
#[inline]
pub fn known(handle: CUfunction) -> Option<Arc<Kernel>> {
    KERNELS.get(handle as usize)
}

/// `None` if the driver does not know the kernel.
pub fn find(handle: CUfunction) -> Option<Arc<Kernel>> {
    if let Some(kernel) = known(handle) {
        return Some(kernel);
    }
    // A launch takes either kind of handle, and only the driver can tell them apart.
    let kernel = inspect(Handle::Function(handle))
        .or_else(|_| inspect(Handle::Kernel(handle.cast())))
        .ok()?;
    if let Some(same) = kernel
        .module
        .is_none()
        .then(|| same_in_library(handle, &kernel))
        .flatten()
    {
        return Some(KERNELS.add(handle as usize, same));
    }
    welcome(&kernel);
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
    Some(KERNELS.add(handle as usize, Arc::new(kernel)))
}

/// The CUDA runtime launches a library's kernel, but a graph's node has one context's function for
/// it. The driver does not say which library that is from, so this asks those that have been launched.
fn same_in_library(function: CUfunction, unknown: &Kernel) -> Option<Arc<Kernel>> {
    // SAFETY: the driver checks the handle, and `output` supplies the only pointer.
    let module_of = |function| output(|module| unsafe { cuFuncGetModule(module, function) });
    let module = module_of(function).ok()?;
    let is_same = |handle: usize| {
        // SAFETY: the same.
        output(|own| unsafe { cuKernelGetFunction(own, handle as _) }).and_then(module_of)
            == Ok(module)
    };
    let mut known = KERNELS.values().into_iter();
    known.find(|it| it.name == unknown.name && it.library_handle.is_some_and(is_same))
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
    let module = module(handle);
    let is_custom = module.as_ref().is_none_or(|module| module.is_custom)
        && !origins::is_generated(&name)
        && !crate::runtime::is_unprotected();
    Ok(Kernel {
        library_handle: match handle {
            Handle::Kernel(kernel) => Some(kernel as usize),
            Handle::Function(_) => None,
        },
        parameters: parameters(handle)?,
        accepted: Mutex::default(),
        kind: FxBuildHasher.hash_one(&name),
        takes_end_pointers: name.contains("reverse_iterator"),
        is_custom,
        is_collective: name.contains("nccl"),
        habits: Mutex::default(),
        offsets: Mutex::default(),
        is_doubted: AtomicBool::new(false),
        module,
        name,
    })
}

/// What follows from meeting a new kernel.
fn welcome(kernel: &Kernel) {
    if kernel.is_custom {
        IS_ANY_CUSTOM.store(true, Relaxed);
        modules::read_small_custom_ones();
        if (kernel.module.as_ref()).is_some_and(|module| module.has_address()) {
            kernel.doubt("an address is compiled into it");
        }
    }
    if settings().map_all_for.include(&kernel.name) {
        kernel.doubt("that was asked for");
    }
}

fn parameters(handle: Handle) -> Result<Vec<Range<usize>>> {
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
        parameters.push(offset..offset + bytes);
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
