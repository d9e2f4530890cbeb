//! Catching driver calls, however the program finds them: by linking, `dlsym` or `cuGetProcAddress`.

mod answer;
mod environment;
mod lookup;
mod old_runtime;
mod ordered;
mod private_tables;
mod table;

use std::ffi::{CStr, c_char, c_void};

use cuda_sys_shim::Entry;
use ulms_platform::exports;

use crate::calls::{Call, Real};
use crate::driver::{Result, Stream};
use crate::linker;

/// A driver function that we export in the driver's place.
struct Hook {
    real: &'static Entry,
    ours: *mut c_void,
}

// SAFETY: `ours` is the address of a function, which is only compared and handed out.
unsafe impl Sync for Hook {}

impl Hook {
    /// Comparing addresses picks the right version of a function with no table of versions.
    fn replaces(&self, address: *mut c_void) -> bool {
        !address.is_null()
            && (address == self.real.address()
                || address == linker::find_in_driver(self.real.name())
                || (linker::is_driver_loaded()
                    && exports::is_drivers_export(address.addr(), self.real.name())))
    }
}

/// Answers with the one of `hooks` that stands in for what the driver found.
///
/// # Safety
/// The arguments are those of a `cuGetProcAddress` call.
unsafe fn get_proc_address(
    hooks: &[&[Hook]],
    call: &Call<impl Real>,
    name: *const c_char,
    found: *mut *mut c_void,
) -> Result {
    call.forward()?;
    // SAFETY: the driver has just read the name and written the address.
    let (name, found) = unsafe { (CStr::from_ptr(name), &mut *found) };
    let mut variants = (hooks.iter().copied().flatten())
        .filter(|hook| hook.real.name().to_bytes().starts_with(name.to_bytes()));
    if let Some(hook) = variants.find(|hook| hook.replaces(*found)) {
        *found = hook.ours;
    } else if name == exports::LAUNCH
        && !found.is_null()
        && linker::is_first_copy()
        && linker::note_unseen_launches()
    {
        log!(
            Warn,
            "this program runs without paging: {}",
            exports::UNRECOGNISED
        );
    }
    Ok(())
}

/// The same for the form that CUDA 11 runtimes use.
///
/// # Safety
/// The arguments are those of a `cuGetProcAddress` call.
unsafe fn get_old_proc_address(
    hooks: &[&[Hook]],
    call: &Call<impl Real>,
    name: *const c_char,
    found: *mut *mut c_void,
) -> Result {
    old_runtime::note_lookup();
    // SAFETY: the caller's.
    unsafe { get_proc_address(hooks, call, name, found) }
}

/// The variants whose names end in `_ptsz` or `_ptds` use the calling thread's default stream.
const fn default_stream_of(name: &str) -> Stream {
    match name.as_bytes() {
        [.., b'_', b'p', b't', _, _] => Stream::PER_THREAD,
        _ => Stream::LEGACY,
    }
}

/// Each row is `names => |call, arguments...| body`. The arguments are patterns, and the body is a
/// `Result`. It yields the exports and the list that `dlsym` and `cuGetProcAddress` consult.
macro_rules! hooks {
    ($list:ident waits: $waits:literal, $($($name:ident)+ => |$call:ident $(, $pattern:tt)*| $body:expr;)*) => {
        $(hooks!(@row [$($name)+] { $waits $call ($($pattern,)*) $body });)*

        static $list: &[super::Hook] = &[
            $($(super::Hook { real: &entry::$name, ours: $name as *mut _ },)+)*
        ];
    };
    (@row [$($name:ident)+] $hook:tt) => {
        $(cuda_sys_shim::with_signature!($name, export, $hook);)+
    };
}

macro_rules! export {
    ($name:ident ($($argument:ident: $type:ty),*) { $waits:literal $call:ident $patterns:tt $body:expr }) => {
        #[unsafe(no_mangle)]
        #[allow(non_snake_case, unused_unsafe, clippy::macro_metavars_in_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
            let $call = &super::Call::new(
                // SAFETY: the program's own arguments, for the function that it called.
                || unsafe { cuda_sys_shim::cuda::$name($($argument),*) },
                const { super::default_stream_of(stringify!($name)) },
            );
            let $patterns = ($($argument,)*);
            super::answer::answer(&entry::$name, $call, || {
                if $waits {
                    crate::relay::catch_up()?;
                }
                // SAFETY: a hook asks of its pointers only what `cuda.h` asks of the program.
                unsafe { $body }
            })
        }
    };
}

use {export, hooks};
