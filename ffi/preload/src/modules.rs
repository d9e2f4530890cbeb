//! The global variables of loaded modules and libraries, where kernels may keep addresses.

use std::ffi::{CStr, CString};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashMap;

use crate::driver::{Context, Result, device_attribute};
use crate::interpose::segment_at;
use crate::runtime::lock;
use crate::work::span;

/// By the handle of a module or library, and by each handle taken from a library.
static MODULES: LazyLock<Mutex<FxHashMap<usize, Arc<Module>>>> = LazyLock::new(Mutex::default);

/// The two kinds of handle that loading gives.
#[derive(Clone, Copy)]
pub enum Loaded {
    Module(usize),
    Library(usize),
}

impl From<CUmodule> for Loaded {
    fn from(module: CUmodule) -> Self {
        Self::Module(module as usize)
    }
}

impl From<CUlibrary> for Loaded {
    fn from(library: CUlibrary) -> Self {
        Self::Library(library as usize)
    }
}

pub struct Module {
    loaded: Loaded,
    variables: Mutex<Variables>,
    /// Changed under the lock. Relaxed: the program orders asking for a variable before its use.
    has_none: AtomicBool,
}

#[derive(Default)]
struct Variables {
    /// An image that outlives the module, left unread until a paged launch needs it.
    unread: Option<&'static [u8]>,
    is_unreadable: bool,
    names: Vec<CString>,
    /// A library has a copy of its variables in each context.
    places: Vec<(Context, Arc<[Range<u64>]>)>,
}

/// Notes a loaded image; `None` if its bytes could not be had.
pub fn add(loaded: Loaded, image: Option<&[u8]>) {
    let mut variables = Variables {
        is_unreadable: image.is_none(),
        ..Variables::default()
    };
    if let Some(image) = image {
        if segment_at(image.as_ptr().cast()).is_some_and(|segment| !segment.is_writable) {
            // SAFETY: constant data of a loaded file, which unloads its modules before it goes.
            variables.unread = Some(unsafe { &*std::ptr::from_ref(image) });
        } else {
            variables.read(image);
        }
    }
    let (Loaded::Module(handle) | Loaded::Library(handle)) = loaded;
    lock(&MODULES).insert(
        handle,
        Arc::new(Module {
            loaded,
            variables: Mutex::new(variables),
            has_none: AtomicBool::new(false),
        }),
    );
}

/// Notes that the handle `part` was taken from `whole`.
pub fn derive(part: usize, whole: usize) {
    let mut modules = lock(&MODULES);
    if let Some(module) = modules.get(&whole).cloned() {
        modules.insert(part, module);
    }
}

pub fn find(handle: usize) -> Option<Arc<Module>> {
    lock(&MODULES).get(&handle).cloned()
}

/// Forgets a module, and returns where its variables were.
pub fn remove(handle: usize) -> Vec<Range<u64>> {
    let Some(module) = find(handle) else {
        return Vec::new();
    };
    lock(&MODULES).retain(|_, other| !Arc::ptr_eq(other, &module));
    let variables = lock(&module.variables);
    variables
        .places
        .iter()
        .flat_map(|(_, ranges)| ranges.iter().cloned())
        .collect()
}

pub fn forget_context(context: Context) {
    for module in lock(&MODULES).values() {
        lock(&module.variables)
            .places
            .retain(|(owner, _)| *owner != context);
    }
}

impl Module {
    /// True only once [`Module::variables`] has found none, as it does for most modules.
    pub fn has_no_variables(&self) -> bool {
        self.has_none.load(Relaxed)
    }

    /// Where the variables are in `context`. `None` if that cannot be known.
    pub fn variables(&self, context: Context) -> Option<Arc<[Range<u64>]>> {
        let mut variables = lock(&self.variables);
        if let Some(image) = variables.unread.take() {
            variables.read(image);
        }
        if variables.is_unreadable {
            return None;
        }
        self.has_none.store(variables.names.is_empty(), Relaxed);
        if let Some((_, ranges)) = variables.places.iter().find(|(owner, _)| *owner == context) {
            return Some(ranges.clone());
        }
        // A variable that the driver cannot name may still be there, so that counts as not knowing.
        let found = variables
            .names
            .iter()
            .map(|name| self.locate(name, context));

        let found = found.collect::<Result<Arc<[_]>>>();
        variables.is_unreadable = found == Err(CUDA_ERROR_NOT_FOUND);
        let ranges = found
            .inspect_err(|error| {
                log!(
                    Info,
                    "a module's variables cannot be found (CUDA error {})",
                    error.0
                )
            })
            .ok()?;
        variables.places.push((context, ranges.clone()));
        Some(ranges)
    }

    /// Adds a variable that the program asked for, such as a constant that the host fills.
    pub fn add_variable(&self, name: &CStr, context: Context) -> Result<Range<u64>> {
        let mut variables = lock(&self.variables);
        if !variables.names.iter().any(|known| **known == *name) {
            variables.names.push(name.into());
            self.has_none.store(false, Relaxed);
            variables.places.clear();
        }
        self.locate(name, context)
    }

    fn locate(&self, name: &CStr, context: Context) -> Result<Range<u64>> {
        let (mut address, mut bytes, name) = (0, 0, name.as_ptr());
        context.within(|| {
            // SAFETY: the driver checks the handle, the name ends in NUL, and the outputs are locals.
            unsafe {
                match self.loaded {
                    Loaded::Module(module) => {
                        cuModuleGetGlobal_v2(&mut address, &mut bytes, module as _, name)
                    }
                    Loaded::Library(library) => {
                        cuLibraryGetGlobal(&mut address, &mut bytes, library as _, name)
                    }
                }
            }
            .check()
        })?;
        Ok(span(address, bytes))
    }
}

impl Variables {
    fn read(&mut self, image: &[u8]) {
        // A library can be loaded with no context; the cubins of one image have the same variables.
        let device = Context::current().and_then(Context::device).unwrap_or(0);
        let version = |part| device_attribute(device, part).unwrap_or(0) as u32;
        let architecture = 10 * version(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + version(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
        match ulms_images::variable_names(image, architecture) {
            Ok(names) => self.names.extend(names),
            Err(error) => {
                log!(
                    Info,
                    "a module's variables cannot be listed ({error}), so its kernels page slowly"
                );
                self.is_unreadable = true;
            }
        }
    }
}
