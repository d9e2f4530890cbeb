//! The global variables of loaded modules and libraries, where kernels may keep addresses.

use std::ffi::{CStr, CString};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use cuda_sys_shim::cuda::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::driver::{Context, Result, device_attribute, output};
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

pub struct Variable {
    pub range: Range<u64>,
    pub is_managed: bool,
}

#[derive(Default)]
struct Variables {
    /// An image that outlives the module, left unread until a paged launch needs it.
    unread: Option<Unread>,
    is_unreadable: bool,
    names: Vec<CString>,
    /// A library has a copy of its variables in each context.
    places: Vec<(Context, Arc<[Range<u64>]>)>,
    /// The start of each variable that has been located, in any context.
    located: FxHashSet<(Context, u64)>,
    /// The handles that were taken from the library.
    parts: Vec<usize>,
}

/// An image among the constants of a loaded file, which the program may close before the module.
struct Unread {
    start: usize,
    bytes: usize,
    file: (u64, CString),
}

impl Unread {
    fn file_of(start: usize) -> Option<(u64, CString)> {
        let segment = segment_at(start as _).filter(|segment| !segment.is_writable)?;
        Some((segment.base, segment.path.into()))
    }

    fn image(&self) -> Option<&[u8]> {
        // SAFETY: the file is still loaded where it was, and these bytes of it never change.
        (Self::file_of(self.start)? == self.file)
            .then(|| unsafe { std::slice::from_raw_parts(self.start as _, self.bytes) })
    }
}

/// Notes a loaded image; `None` if its bytes could not be had.
pub fn add(loaded: Loaded, image: Option<&[u8]>) {
    let mut variables = Variables {
        is_unreadable: image.is_none(),
        ..Variables::default()
    };
    if let Some(image) = image {
        let (start, bytes) = (image.as_ptr() as usize, image.len());
        match Unread::file_of(start) {
            Some(file) => variables.unread = Some(Unread { start, bytes, file }),
            None => variables.read(image),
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
    if let Some(module) = modules.get(&whole).cloned()
        && (modules.insert(part, module.clone())).is_none_or(|old| !Arc::ptr_eq(&old, &module))
    {
        lock(&module.variables).parts.push(part);
    }
}

pub fn find(handle: usize) -> Option<Arc<Module>> {
    lock(&MODULES).get(&handle).cloned()
}

/// Forgets a module, and returns where its variables began.
pub fn remove(handle: usize) -> Vec<u64> {
    let mut modules = lock(&MODULES);
    let Some(module) = modules.remove(&handle) else {
        return Vec::new();
    };
    let variables = lock(&module.variables);
    for part in &variables.parts {
        if modules.get(part).is_some_and(|it| Arc::ptr_eq(it, &module)) {
            modules.remove(part);
        }
    }
    variables.located.iter().map(|&(_, start)| start).collect()
}

pub fn forget_context(context: Context) {
    for module in lock(&MODULES).values() {
        let mut variables = lock(&module.variables);
        variables.places.retain(|(owner, _)| *owner != context);
        variables.located.retain(|(owner, _)| *owner != context);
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
        if let Some(unread) = variables.unread.take() {
            match unread.image() {
                Some(image) => variables.read(image),
                None => variables.is_unreadable = true,
            }
        }
        if variables.is_unreadable {
            return None;
        }
        self.has_none.store(variables.names.is_empty(), Relaxed);
        if let Some((_, ranges)) = variables.places.iter().find(|(owner, _)| *owner == context) {
            return Some(ranges.clone());
        }
        // A variable that the driver cannot name may still be there, and the host writes a managed
        // one unseen. Both count as not knowing.
        let locate = |name: &CString| match self.locate(name, context)? {
            variable if variable.is_managed => Err(CUDA_ERROR_NOT_FOUND),
            variable => Ok(variable.range),
        };
        let found: Result<Arc<[_]>> = variables.names.iter().map(locate).collect();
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
        (variables.located).extend(ranges.iter().map(|range| (context, range.start)));
        variables.places.push((context, ranges.clone()));
        Some(ranges)
    }

    /// Adds a variable that the program asked for, such as a constant that the host fills.
    pub fn add_variable(&self, name: &CStr, context: Context) -> Result<Variable> {
        let mut variables = lock(&self.variables);
        if !variables.names.iter().any(|known| **known == *name) {
            variables.names.push(name.into());
            self.has_none.store(false, Relaxed);
            variables.places.clear();
        }
        self.locate(name, context)
            .inspect(|it| _ = variables.located.insert((context, it.range.start)))
    }

    fn locate(&self, name: &CStr, context: Context) -> Result<Variable> {
        let (mut start, mut bytes, name) = (0, 0, name.as_ptr());
        // SAFETY: the driver checks the handle, the name ends in NUL, and the outputs are locals of
        // the right width.
        context.within(|| unsafe {
            match self.loaded {
                Loaded::Module(module) => {
                    cuModuleGetGlobal_v2(&mut start, &mut bytes, module as _, name).check()
                }
                Loaded::Library(library) => {
                    (cuLibraryGetGlobal(&mut start, &mut bytes, library as _, name).check())
                        .or_else(|error| {
                            let managed =
                                cuLibraryGetManaged(&mut start, &mut bytes, library as _, name);
                            managed.check().or(Err(error))
                        })
                }
            }?;
            let is_managed = output::<u32>(|answer| {
                cuPointerGetAttribute(answer.cast(), CU_POINTER_ATTRIBUTE_IS_MANAGED, start)
            });
            Ok(Variable {
                range: span(start, bytes),
                is_managed: is_managed == Ok(1),
            })
        })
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
