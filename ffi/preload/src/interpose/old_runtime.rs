//! Seeing the modules that a CUDA 11 runtime loads.
//!
//! It loads them through a private table of the driver's, so their kernels would all be unbounded.
//! The runtime checks that table's address, so the entries are replaced where they are. A table that
//! does not look as expected is left alone, which only makes paging slow.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::*};

use cuda_sys_shim::cuda::*;
use ulms_platform::exports::is_driver_file;

use super::answer::answer;
use crate::calls::{Call, images, memory::insistent};
use crate::driver::Stream;
use crate::linker;

/// Each loader takes at most this many integers, and ignores the registers of the rest.
type Load = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> CUresult;

/// A table begins with its size in bytes. This one has had from 10 to 13 entries.
const LIKELY_BYTES: std::ops::RangeInclusive<usize> = 72..=512;
/// The entries that load a module, and what takes the place of each.
const LOADERS: [(usize, Load); 3] = [(1, load::<0>), (6, load::<1>), (8, load::<2>)];
/// Of those, the one that takes the image before the output.
const IMAGE_FIRST: usize = 2;

/// Relaxed: the program orders a lookup before its call.
static IS_PRESENT: AtomicBool = AtomicBool::new(false);
static DRIVERS_LOADERS: [AtomicPtr<c_void>; 3] = [const { AtomicPtr::new(null_mut()) }; 3];

/// The first form of `cuGetProcAddress` has been called, which no later runtime uses.
pub fn note_lookup() {
    IS_PRESENT.store(true, Relaxed);
}

fn is_in_driver(address: *const c_void) -> bool {
    linker::segment_at(address).is_some_and(|it| is_driver_file(it.path))
}

/// # Safety
/// `table` is what the driver gave for the runtime's identifier.
pub unsafe fn note_table(table: *mut usize) {
    static ONCE: Once = Once::new();
    if IS_PRESENT.load(Relaxed) {
        // SAFETY: the caller's.
        ONCE.call_once(|| unsafe { replace_loaders(table) }.unwrap_or_else(warn));
    }
}

fn warn() {
    log!(
        Warn,
        "a CUDA 11 runtime's kernels cannot be read, so they page slowly; use a build for CUDA 12"
    );
}

/// # Safety
/// `table` is null or the driver's, which lasts as long as the process.
unsafe fn replace_loaders(table: *mut usize) -> Option<()> {
    // SAFETY: the caller's.
    unsafe { table.as_ref() }.filter(|bytes| LIKELY_BYTES.contains(bytes))?;
    for ((index, ours), drivers) in LOADERS.into_iter().zip(&DRIVERS_LOADERS) {
        // SAFETY: the table's size says that it has this entry, which others only read.
        let entry = unsafe { AtomicPtr::from_ptr(table.add(index).cast::<*mut c_void>()) };
        // Relaxed: the driver wrote it before it gave out the table.
        let theirs = entry.load(Relaxed);
        is_in_driver(theirs).then_some(())?;
        // Relaxed: the store below publishes it.
        drivers.store(theirs, Relaxed);
        // Release: pairs with the runtime's read of the entry, which acquires on x86-64.
        while_writable(entry.as_ptr() as usize, || entry.store(ours as _, Release))?;
    }
    Some(())
}

/// The loader makes a library's tables read-only.
fn while_writable(address: usize, write: impl FnOnce()) -> Option<()> {
    const PAGE: usize = 4096;
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let access = maps.lines().find_map(|line| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
        (start?..end?).contains(&address).then_some(rest.get(..4)?)
    })?;
    // SAFETY: the page stays readable, and gets back the access that it had.
    let allow = |access| unsafe { libc::mprotect((address & !(PAGE - 1)) as _, PAGE, access) } == 0;
    match access {
        "rw-p" => write(),
        "r--p" if allow(libc::PROT_READ | libc::PROT_WRITE) => {
            write();
            allow(libc::PROT_READ);
        }
        _ => return None,
    }
    Some(())
}

unsafe extern "C" fn load<const WHICH: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> CUresult {
    // Relaxed: it was stored before this function was put in the table.
    let drivers = DRIVERS_LOADERS[WHICH].load(Relaxed);
    // SAFETY: the entry that this one replaced, with the program's own arguments.
    let real = || unsafe { std::mem::transmute::<*mut c_void, Load>(drivers)(a, b, c, d, e, f) };
    let call = &Call::new(real, Stream::LEGACY);
    let (module, image) = if WHICH == IMAGE_FIRST { (b, a) } else { (a, b) };
    // SAFETY: these two are what `cuModuleLoadData` takes.
    let hook = || unsafe { images::load(&insistent(call), module as *mut CUmodule, image as _) };
    answer(&entry::cuModuleLoadData, call, hook)
}
