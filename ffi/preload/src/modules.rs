//! Loaded modules and libraries, and where their kernels may keep addresses.

use std::ffi::{CStr, CString};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, Once, Weak};

use cuda_sys_shim::cuda::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::blocks::span;
use crate::doubts::Doubt;
use crate::driver::{Context, Result, device_attribute, output};
use crate::linker::{Segment, segment_at};
use crate::runtime::lock;
use crate::{blocks, origins};

/// By the handle of a module or library, and by each handle taken from a library.
static MODULES: LazyLock<Mutex<FxHashMap<usize, Arc<Module>>>> = LazyLock::new(Mutex::default);

/// Custom modules that have not been read, and that take only a moment to.
static SMALL_AND_UNREAD: Mutex<Vec<Weak<Module>>> = Mutex::new(Vec::new());
const MOST_SMALL_BYTES: usize = 1 << 20;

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
    /// It is not a known library's.
    pub is_custom: bool,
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
    has_address: bool,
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
    fn segment_of(start: usize) -> Option<Segment> {
        segment_at(start as _).filter(|segment| !segment.is_writable)
    }

    fn image(&self) -> Option<&[u8]> {
        let segment = Self::segment_of(self.start)?;
        // SAFETY: the file is still loaded where it was, and these bytes of it never change.
        ((segment.base, segment.path) == (self.file.0, &*self.file.1))
            .then(|| unsafe { std::slice::from_raw_parts(self.start as _, self.bytes) })
    }
}

/// Notes a loaded image; `None` if its bytes could not be had.
pub fn add(loaded: Loaded, image: Option<&[u8]>) {
    let mut variables = Variables {
        is_unreadable: image.is_none(),
        ..Variables::default()
    };
    let segment = image.and_then(|image| Unread::segment_of(image.as_ptr() as usize));
    let file = (segment.as_ref()).map(|segment| (segment.base, segment.path.into()));
    let is_custom = !origins::is_known_image(segment);
    if let Some(image) = image {
        let (start, bytes) = (image.as_ptr() as usize, image.len());
        match file {
            Some(file) => variables.unread = Some(Unread { start, bytes, file }),
            None => variables.read(image, is_custom, false),
        }
    }
    let is_small = (variables.unread.as_ref()).is_some_and(|it| it.bytes <= MOST_SMALL_BYTES);
    let module = Arc::new(Module {
        loaded,
        is_custom,
        variables: Mutex::new(variables),
        has_none: AtomicBool::new(false),
    });
    if is_custom && is_small {
        let mut unread = lock(&SMALL_AND_UNREAD);
        if unread.len() == unread.capacity() {
            unread.retain(|module| module.strong_count() > 0);
        }
        unread.push(Arc::downgrade(&module));
    }
    let (Loaded::Module(handle) | Loaded::Library(handle)) = loaded;
    lock(&MODULES).insert(handle, module);
}

/// One module's kernels may have filled the heap, while the job fitted, for those of another.
pub fn read_small_custom_ones() {
    let unread = std::mem::take(&mut *lock(&SMALL_AND_UNREAD));
    (unread.iter().filter_map(Weak::upgrade)).for_each(|module| drop(module.read()));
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

    fn read(&self) -> MutexGuard<'_, Variables> {
        let mut variables = lock(&self.variables);
        if let Some(unread) = variables.unread.take() {
            match unread.image() {
                Some(image) => variables.read(image, self.is_custom, true),
                None => variables.is_unreadable = true,
            }
        }
        variables
    }

    /// Whether an address of the program's memory is compiled into it.
    pub fn has_address(&self) -> bool {
        self.read().has_address
    }

    /// Where the variables are in `context`. `None` if that cannot be known.
    pub fn variables(&self, context: Context) -> Option<Arc<[Range<u64>]>> {
        let mut variables = self.read();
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
    fn read(&mut self, image: &[u8], is_custom: bool, is_from_file: bool) {
        // A library can be loaded with no context; the cubins of one image have the same variables.
        let device = Context::current().and_then(Context::device).unwrap_or(0);
        let version = |part| device_attribute(device, part).unwrap_or(0) as u32;
        let architecture = 10 * version(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + version(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
        let is_address = |upper_half: u32| {
            // The long jumps of a large kernel look the same, and files seldom hold addresses.
            let may_be_jump = is_from_file && upper_half.is_multiple_of(16);
            let start = u64::from(upper_half) << 32;
            !may_be_jump && blocks::is_any_allocated(start..start.saturating_add(1 << 32))
        };
        let mut read = || {
            let code = ulms_images::code_for(image, architecture)?;
            if is_custom {
                self.has_address = ulms_images::has_address(&code, is_address)?;
                if ulms_images::uses_heap(&code)? {
                    // Objects on the heap outlive their module.
                    static ONCE: Once = Once::new();
                    ONCE.call_once(|| {
                        std::mem::forget(Doubt::new("kernels use the device's heap"))
                    });
                }
            }
            ulms_images::variable_names(&code, architecture)
        };
        match read() {
            Ok(names) => self.names.extend(names),
            Err(error) => {
                log!(
                    Info,
                    "a module cannot be read ({error}), so its kernels page slowly"
                );
                self.is_unreadable = true;
            }
        }
    }
}
