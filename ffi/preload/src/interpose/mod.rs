//! Catching driver calls, however the program finds them: by linking, `dlsym` or `cuGetProcAddress`.

mod linker;
mod lookup;
mod table;

use std::ffi::c_void;

use cuda_sys_shim::Entry;
use cuda_sys_shim::cuda::*;

pub use linker::{
    Segment, file_of, find_all_in_driver, find_in_library, find_next, is_driver_loaded,
    is_first_copy, segment_at,
};

use crate::driver::{Result, Stream};

/// A driver function that we export in the driver's place.
struct Hook {
    real: &'static Entry,
    ours: *mut c_void,
}

// SAFETY: `ours` is the address of a function, which is only compared and handed out.
unsafe impl Sync for Hook {}

/// The call that the program made, ready to be passed on.
pub struct Call<F> {
    real: F,
    default_stream: Stream,
}

impl<F: Fn() -> CUresult> Call<F> {
    /// Passes the call to the driver as it came.
    #[inline]
    pub fn forward(&self) -> Result {
        (self.real)().check()
    }

    /// The stream that this variant of the function means by `stream`.
    #[inline]
    pub fn stream(&self, stream: CUstream) -> Stream {
        if stream.is_null() {
            self.default_stream
        } else {
            Stream(stream)
        }
    }

    /// The call as a function, for code that must do something around it.
    #[inline]
    pub fn real(&self) -> &F {
        &self.real
    }
}

/// Names the kind of closure that a [`Call`] holds.
pub trait Real: Fn() -> CUresult {}
impl<F: Fn() -> CUresult> Real for F {}

/// The variants whose names end in `_ptsz` or `_ptds` use the calling thread's default stream.
const fn default_stream_of(name: &str) -> Stream {
    match name.as_bytes() {
        [.., b'_', b'p', b't', _, _] => Stream::PER_THREAD,
        _ => Stream::LEGACY,
    }
}

#[inline]
fn answer<F: Real>(real: &Entry, call: &Call<F>, hook: impl FnOnce() -> Result) -> CUresult {
    if real.address().is_null() && !linker::retry_with_resolver(real) {
        return if is_driver_loaded() {
            CUDA_ERROR_NOT_SUPPORTED
        } else {
            CUDA_ERROR_NOT_INITIALIZED
        };
    }
    if crate::runtime::is_forked() {
        return (call.real)();
    }
    if crate::runtime::is_broken() {
        return CUDA_ERROR_UNKNOWN;
    }
    let explained = || hook().inspect_err(|&error| crate::paged::explain(error));
    crate::runtime::guard(Err(CUDA_ERROR_UNKNOWN), explained)
        .err()
        .unwrap_or(CUDA_SUCCESS)
}

/// Each row is `names => |call, arguments...| body`. The arguments are patterns, and the body is a
/// `Result`. It yields the exports and the list that `dlsym` and `cuGetProcAddress` consult.
macro_rules! hooks {
    ($($($name:ident)+ => |$call:ident $(, $pattern:tt)*| $body:expr;)*) => {
        $(hooks!(@row [$($name)+] { $call ($($pattern,)*) $body });)*

        pub(super) static HOOKS: &[super::Hook] = &[
            $($(super::Hook { real: &entry::$name, ours: $name as *mut _ },)+)*
        ];
    };
    (@row [$($name:ident)+] $hook:tt) => {
        $(cuda_sys_shim::with_signature!($name, export, $hook);)+
    };
}

macro_rules! export {
    ($name:ident ($($argument:ident: $type:ty),*) { $call:ident $patterns:tt $body:expr }) => {
        #[unsafe(no_mangle)]
        #[allow(non_snake_case, unused_unsafe, clippy::macro_metavars_in_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
            let $call = &super::Call {
                // SAFETY: the program's own arguments, for the function that it called.
                real: || unsafe { cuda_sys_shim::cuda::$name($($argument),*) },
                default_stream: const { super::default_stream_of(stringify!($name)) },
            };
            let $patterns = ($($argument,)*);
            // SAFETY: a hook asks of its pointers only what `cuda.h` asks of the program.
            super::answer(&entry::$name, $call, || unsafe { $body })
        }
    };
}

use {export, hooks};
