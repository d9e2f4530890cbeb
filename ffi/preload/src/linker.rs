//! Asking the dynamic linker, without going through our own `dlsym`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use cuda_sys_shim::Entry;
use libc::{RTLD_LAZY, RTLD_NEXT, RTLD_NOLOAD};

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

const DRIVER: &CStr = c"libcuda.so.1";
const OWN_EXPORT: &CStr = c"fromFrameworkMalloc";

/// Relaxed: the program orders a lookup before the calls that depend on it.
static HAS_UNSEEN_LAUNCHES: AtomicBool = AtomicBool::new(false);

/// The program has been given a way to launch kernels that we cannot stand in for. True the first time.
#[cold]
pub fn note_unseen_launches() -> bool {
    !HAS_UNSEEN_LAUNCHES.swap(true, Relaxed)
}

pub fn has_unseen_launches() -> bool {
    HAS_UNSEEN_LAUNCHES.load(Relaxed)
}

/// Looks an address up once, with no lock: `dlsym` is called from inside allocators and constructors.
/// Every thread finds the same value, so Relaxed is enough.
fn remembered(slot: &AtomicPtr<c_void>, find: impl FnOnce() -> *mut c_void) -> *mut c_void {
    let mut address = slot.load(Relaxed);
    if address.is_null() {
        address = find();
        slot.store(address, Relaxed);
    }
    address
}

/// glibc's own `dlsym`.
pub fn system_dlsym() -> Dlsym {
    static ADDRESS: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: both strings end in NUL.
    let find = || unsafe { libc::dlvsym(RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) };
    // SAFETY: every glibc for x86-64 has this version of `dlsym`, with this signature.
    unsafe { std::mem::transmute::<*mut c_void, Dlsym>(remembered(&ADDRESS, find)) }
}

/// The `dlsym` that the program would have had without us: a later preload's, or glibc's.
pub fn next_dlsym() -> Dlsym {
    static ADDRESS: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: glibc is loaded after us, so there is one; and whatever has that name has that signature.
    unsafe {
        std::mem::transmute::<*mut c_void, Dlsym>(remembered(&ADDRESS, || find_next(c"dlsym")))
    }
}

/// Failures of ours must not show in the program's next `dlerror`.
fn quietly(found: *mut c_void) -> *mut c_void {
    if found.is_null() {
        // SAFETY: no arguments, and the message is not read.
        unsafe { libc::dlerror() };
    }
    found
}

fn find(library: *mut c_void, name: &CStr) -> *mut c_void {
    // SAFETY: `library` is a pseudo-handle or came from `dlopen`, and is never closed.
    quietly(unsafe { system_dlsym()(library, name.as_ptr()) })
}

/// The next definition after ours in the global scope, or null.
pub fn find_next(name: &CStr) -> *mut c_void {
    find(RTLD_NEXT, name)
}

/// Where the file that holds `address` is loaded.
pub fn file_of(address: *const c_void) -> Option<u64> {
    segment_at(address).map(|segment| segment.base)
}

/// Whether `address` is in a second copy of this library. A program that was linked with one version
/// and is run under another has two, and the later one must not get calls as if it were the driver.
pub fn is_in_later_copy(address: *const c_void) -> bool {
    let own_export = find_next(OWN_EXPORT);
    !own_export.is_null() && file_of(own_export) == file_of(address)
}

/// The first definition in the global scope, or null.
pub fn find_first(name: &CStr) -> *mut c_void {
    // SAFETY: null names the program, whose handle searches the global scope in order.
    find(unsafe { libc::dlopen(std::ptr::null(), RTLD_LAZY) }, name)
}

pub fn is_first_copy() -> bool {
    let first = find_first(OWN_EXPORT);
    first.is_null() || file_of(first) == file_of(is_first_copy as _)
}

/// A handle of a library that the program has loaded, in any scope, or null. It is never closed.
pub fn loaded(library: &CStr) -> *mut c_void {
    // SAFETY: the name ends in NUL, and nothing new is loaded.
    quietly(unsafe { libc::dlopen(library.as_ptr(), RTLD_LAZY | RTLD_NOLOAD) })
}

/// A symbol of a library that the program has loaded, or null.
pub fn find_in_library(library: &CStr, name: &CStr) -> *mut c_void {
    let library = loaded(library);
    if library.is_null() {
        library
    } else {
        find(library, name)
    }
}

fn driver() -> *mut c_void {
    static HANDLE: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    remembered(&HANDLE, || {
        cuda_sys_shim::set_resolver(resolve);
        loaded(DRIVER)
    })
}

pub fn is_driver_loaded() -> bool {
    !driver().is_null()
}

/// The driver's own export, or null.
pub fn find_in_driver(name: &CStr) -> *mut c_void {
    if is_driver_loaded() {
        find(driver(), name)
    } else {
        null_mut()
    }
}

/// Where a call goes after us.
fn resolve(name: &CStr) -> *mut c_void {
    // A later preload finds the driver with RTLD_NEXT, which works only if the driver is in the
    // global scope. Otherwise the program's calls would never have reached that library either.
    static GLOBAL_DRIVER: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    let is_global = !remembered(&GLOBAL_DRIVER, || find_next(c"cuDriverGetVersion")).is_null();
    let next = if is_global {
        find_next(name)
    } else {
        null_mut()
    };
    if next.is_null() || is_in_later_copy(next) {
        find_in_driver(name)
    } else {
        next
    }
}

/// Whether a later preload gets our calls, and so may make calls of its own that come back to us.
/// The driver must have started.
pub fn is_another_between() -> bool {
    let addresses = (cuda_sys_shim::cuda::entry::ALL.iter()).map(|it| it.address());
    let mut files = (addresses.filter(|it| !it.is_null())).map(|it| file_of(it));
    let first = files.next();
    files.any(|file| Some(file) != first)
}

/// The loader holds its lock while a library's constructor runs, and that constructor may be waiting
/// for a thread or a lock of ours. So once the driver has started, nothing is left to look up.
pub fn find_all_in_driver() {
    cuda_sys_shim::cuda::entry::ALL
        .iter()
        .for_each(|entry| entry.settle());
}

// glibc takes that lock to register a thread-local destructor too. A hidden symbol cannot bind to
// glibc's, so the standard library falls back on its own list.
std::arch::global_asm!(
    ".weak __cxa_thread_atexit_impl",
    ".hidden __cxa_thread_atexit_impl"
);

/// The first hook to run may come before any lookup has set the resolver.
#[cold]
pub fn retry_with_resolver(real: &Entry) -> bool {
    is_driver_loaded() && !real.address().is_null()
}

/// A loaded segment of a program or library.
pub struct Segment {
    /// Where its file is loaded; equal for the segments of one file.
    pub base: u64,
    /// Valid while the file stays loaded.
    pub path: &'static CStr,
    pub is_writable: bool,
}

/// A file as the loader describes it.
struct File {
    base: u64,
    path: &'static CStr,
    headers: &'static [libc::Elf64_Phdr],
}

impl File {
    /// Each loaded segment, and whether it is writable.
    fn segments(&self) -> impl Iterator<Item = (Range<u64>, bool)> {
        let is_loaded =
            |it: &&libc::Elf64_Phdr| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_R != 0;
        self.headers.iter().filter(is_loaded).map(|header| {
            let start = self.base.wrapping_add(header.p_vaddr);
            (
                start..start + header.p_memsz,
                header.p_flags & libc::PF_W != 0,
            )
        })
    }

    /// Unlike `dladdr`, this does not search a library's symbols.
    fn at(address: u64) -> Option<Self> {
        type Search = (u64, Option<File>);
        unsafe extern "C" fn visit(
            file: *mut libc::dl_phdr_info,
            _: usize,
            search: *mut c_void,
        ) -> c_int {
            // SAFETY: glibc describes one file with its headers and path, and passes on our `Search`.
            let (file, (address, found)) = unsafe {
                let file = File {
                    base: (*file).dlpi_addr,
                    path: CStr::from_ptr((*file).dlpi_name),
                    headers: std::slice::from_raw_parts(
                        (*file).dlpi_phdr,
                        (*file).dlpi_phnum.into(),
                    ),
                };
                (file, &mut *search.cast::<Search>())
            };
            *found = Some(file).filter(|file| file.segments().any(|(it, _)| it.contains(address)));
            found.is_some().into()
        }
        let mut search: Search = (address, None);
        // SAFETY: `visit` expects exactly this argument.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }
}

/// The segment that holds `address`.
pub fn segment_at(address: *const c_void) -> Option<Segment> {
    let (file, address) = (File::at(address as u64)?, address as u64);
    let (_, is_writable) = file.segments().find(|(it, _)| it.contains(&address))?;
    Some(Segment {
        base: file.base,
        path: file.path,
        is_writable,
    })
}

/// Whether `text` is among the constants of the file that holds `caller`, a running function.
pub fn file_contains(caller: *const c_void, text: &[u8]) -> bool {
    let has_text = |(range, is_writable): (Range<u64>, bool)| {
        let (start, bytes) = (
            range.start as *const c_void,
            (range.end - range.start) as usize,
        );
        // SAFETY: the segment is readable, and stays loaded while its file's function runs.
        !is_writable
            && !unsafe { libc::memmem(start, bytes, text.as_ptr().cast(), text.len()) }.is_null()
    };
    File::at(caller as u64).is_some_and(|file| file.segments().any(has_text))
}
