//! Answering `dlsym` with our hooks.

use std::ffi::{CStr, c_char, c_void};
use std::panic::catch_unwind;

use cuda_sys_shim::cuda::entry;
use libc::{RTLD_DEFAULT, RTLD_NEXT};
use ulms_platform::exports::is_driver_file;

use super::{Hook, table::HOOKS};
use crate::libraries;
use crate::linker::{self, Dlsym};

/// glibc takes the scope of `RTLD_NEXT` and `RTLD_DEFAULT` from the return address, so this asks
/// [`route`] which function should answer and then jumps there with the caller's frame untouched.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(_library: *mut c_void, _name: *const c_char) -> *mut c_void {
    std::arch::naked_asm!(
        "mov rdx, [rsp]",
        "push rdi",
        "push rsi",
        "sub rsp, 8",
        "call {route}",
        "add rsp, 8",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        route = sym route,
    )
}

/// Takes no lock and allocates nothing, since the standard library and allocators call `dlsym` too.
unsafe extern "C" fn route(
    library: *mut c_void,
    name: *const c_char,
    caller: *const c_void,
) -> Dlsym {
    // SAFETY: `dlsym` requires a C string.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    catch_unwind(|| choose(library, name, caller)).unwrap_or(find_nothing)
}

fn choose(library: *mut c_void, name: Option<&CStr>, caller: *const c_void) -> Dlsym {
    // Lets the tests check the guard. The usual way reads the environment, which allocates.
    debug_assert!(name != Some(c"cuDebugPanic"));
    let is_scope = library == RTLD_DEFAULT || library == RTLD_NEXT;
    if is_scope && name.is_some_and(|name| libraries::is_only_ours(name, caller)) {
        return find_nothing;
    }
    let function = name.and_then(libraries::function_named);
    if !is_scope && function.is_some_and(|it| it.is_replaced_in_lookups()) {
        return find_function;
    }
    let Some(hook) = name.and_then(hook_named) else {
        return linker::next_dlsym();
    };
    if is_scope {
        // These find our export by themselves, but must not where the driver has none.
        let is_only_ours = linker::find_in_driver(hook.real.name()).is_null()
            && linker::find_next(hook.real.name()).is_null();
        if is_only_ours {
            find_nothing
        } else {
            linker::next_dlsym()
        }
    } else if is_downstream(hook, caller) {
        linker::next_dlsym()
    } else {
        find_hook
    }
}

fn hook_named(name: &CStr) -> Option<&'static Hook> {
    name.to_bytes()
        .starts_with(b"cu")
        .then(|| (HOOKS.iter().copied().flatten()).find(|hook| hook.real.name() == name))?
}

/// Whether `caller` is in a library that our hooks call: the driver, or a later preload. Giving it a
/// hook would make a loop.
fn is_downstream(hook: &Hook, caller: *const c_void) -> bool {
    // A later preload that exports `cuGetProcAddress` hands out hooks of its own for any name.
    let next = [
        hook.real,
        &entry::cuGetProcAddress,
        &entry::cuGetProcAddress_v2,
    ];
    linker::is_driver_loaded()
        && linker::segment_at(caller).is_some_and(|caller| {
            is_driver_file(caller.path)
                || (next.iter()).any(|next| linker::file_of(next.address()) == Some(caller.base))
        })
}

unsafe extern "C" fn find_hook(library: *mut c_void, name: *const c_char) -> *mut c_void {
    let replace = |name: &CStr, found| {
        let hook = hook_named(name).filter(|hook| hook.replaces(found));
        Some(hook.map_or(found, |hook| hook.ours))
    };
    // SAFETY: the program's own arguments.
    unsafe { find_and_replace(library, name, replace) }
}

unsafe extern "C" fn find_function(library: *mut c_void, name: *const c_char) -> *mut c_void {
    let replace = |name: &CStr, found| libraries::function_named(name)?.replace(found);
    // SAFETY: the program's own arguments.
    unsafe { find_and_replace(library, name, replace) }
}

/// The lookup fails if `replace` gives `None`.
///
/// # Safety
/// The first two arguments are those of a `dlsym` call, whose name is not null.
unsafe fn find_and_replace(
    library: *mut c_void,
    name: *const c_char,
    replace: fn(&CStr, *mut c_void) -> Option<*mut c_void>,
) -> *mut c_void {
    let dlsym = match linker::next_dlsym() {
        next if linker::is_in_later_copy(next as _) => linker::system_dlsym(),
        next => next,
    };
    // SAFETY: the caller's.
    let (text, found) = unsafe { (CStr::from_ptr(name), dlsym(library, name)) };
    if found.is_null() {
        return found;
    }
    let replaced = catch_unwind(|| replace(text, found)).ok().flatten();
    // SAFETY: the caller's.
    replaced.unwrap_or_else(|| unsafe { find_nothing(library, name) })
}

/// Fails as `dlsym` does, with a message for `dlerror`.
unsafe extern "C" fn find_nothing(_library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the C library is loaded, and `route` has read the name as a C string.
    unsafe { linker::system_dlsym()(linker::loaded(c"libc.so.6"), name) }
}
