//! Having PyTorch and CuPy empty their caches, as they would on a card that is full.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuda_sys_shim::cuda::CUDA_ERROR_OUT_OF_MEMORY;
use ulms_core::epoch::enter;
use ulms_core::tracker::Kind;

use crate::blocks::TRACKER;
use crate::driver::{Context, Result};
use crate::origins::{Caller, program_callers};
use crate::python::{self, Python};
use crate::runtime::lock;
use crate::{captures, linker, paged};

/// The counters from which PyTorch numbers its private pools, starting at 1, and the library that has
/// them. They have moved from one to the other.
const POOL_COUNTERS: [(&CStr, [&CStr; 2]); 2] = [
    (
        c"libtorch_cuda.so",
        [c"_ZN2at4cuda7MemPool4uid_E", c"_ZN2at4cuda7MemPool5uuid_E"],
    ),
    (
        c"libc10_cuda.so",
        [
            c"_ZN3c104cuda7MemPool4uid_E",
            c"_ZN3c104cuda7MemPool5uuid_E",
        ],
    ),
];

/// The module that has CuPy's allocators.
const CUPY_MEMORY: &str = "/cupy/cuda/memory.";

/// The places in PyTorch that allocate. Those that bypass the cache never try again.
struct Sites {
    /// Their memory has been seen to get tensors, which only the cache reports.
    caching: Vec<usize>,
    /// The last to allocate, and the address that it got.
    last: Option<(usize, u64)>,
}

static SITES: Mutex<Sites> = Mutex::new(Sites {
    caching: Vec::new(),
    last: None,
});

thread_local!(static WAS_REFUSED: Cell<bool> = const { Cell::new(false) });

/// Makes an allocation of the paged engine. If it is for a cache that has swollen, that is emptied first.
pub fn allocate(context: Context, bytes: u64) -> Result<u64> {
    let mut callers = program_callers().peekable();
    match callers.peek() {
        Some(caller) if caller.is_in("libc10_cuda") => for_pytorch(caller, context, bytes),
        Some(caller) if caller.is_under("/cupy") => {
            match callers.any(|it| it.is_under(CUPY_MEMORY)) {
                true => for_cupy(context, bytes),
                false => paged::allocate(context, bytes),
            }
        }
        _ => paged::allocate(context, bytes),
    }
}

/// It answers a failure by emptying its cache and asking again.
fn for_pytorch(caller: &Caller, context: Context, bytes: u64) -> Result<u64> {
    let is_caching = is_caching(caller.site);
    if WAS_REFUSED.take() {
        paged::note_cache_emptied(context, bytes)?;
    } else if is_caching && paged::is_cache_swollen(context, bytes)? && will_pytorch_retry() {
        log!(Info, "PyTorch is made to empty its cache");
        WAS_REFUSED.set(true);
        return Err(CUDA_ERROR_OUT_OF_MEMORY);
    }
    let start = paged::allocate(context, bytes)?;
    lock(&SITES).last = Some((caller.site, start));
    Ok(start)
}

fn is_caching(site: usize) -> bool {
    let mut sites = lock(&SITES);
    if let Some((last, start)) = sites.last.take()
        && !sites.caching.contains(&last)
        && (TRACKER.resolve(start, &enter())).is_some_and(|it| it.kind != Kind::Untracked)
    {
        sites.caching.push(last);
    }
    sites.caching.contains(&site)
}

/// It does not while a capture or a private pool is in use, and all that shows of a pool is that one
/// has been made.
fn will_pytorch_retry() -> bool {
    let is_untouched = |library, name| {
        let counter = linker::find_in_library(library, name).cast::<AtomicU64>();
        // SAFETY: null, or a `std::atomic<unsigned long long>` of a library that stays loaded.
        // Relaxed: a pool comes into use under the allocator's lock, which our caller holds.
        unsafe { counter.as_ref() }.is_some_and(|it| it.load(Relaxed) == 1)
    };
    let has_no_pool =
        |(library, names): &(_, [_; 2])| names.iter().all(|it| is_untouched(*library, *it));
    !captures::is_any_under_way() && POOL_COUNTERS.iter().any(has_no_pool)
}

/// Its pool would try again too, but nothing tells the pool's calls from those that would not.
fn for_cupy(context: Context, bytes: u64) -> Result<u64> {
    let empty_pool = |python: &Python| {
        let allocator = python.module(c"cupy.cuda.memory")?.call(c"get_allocator")?;
        (allocator.attribute(c"__self__")?.call(c"free_all_blocks")).map(drop)
    };
    if !captures::is_any_under_way() && paged::is_cache_swollen(context, bytes)? {
        log!(Info, "CuPy is made to empty its cache");
        // SAFETY: CuPy holds no lock while it allocates, and takes the interpreter's on its return.
        unsafe { python::with(empty_pool) };
        paged::note_cache_emptied(context, bytes)?;
    }
    paged::allocate(context, bytes)
}
