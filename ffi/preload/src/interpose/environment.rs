//! Adding a flag to the `XLA_FLAGS` that each copy of XLA reads.
//!
//! XLA puts all the temporaries of a step in one allocation, which every kernel then needs whole. A
//! flag splits it, but XLA ends the process over a flag that it does not know. So the variable stays
//! as it is, and only a library that has the flag's name in it is told otherwise.

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use crate::linker;

type Getenv = unsafe extern "C" fn(*const c_char) -> *mut c_char;

const VARIABLE: &CStr = c"XLA_FLAGS";
const FLAG: &CStr = c"xla_multiheap_size_constraint_per_heap";
/// Larger than most tensors, so that little is lost between them.
const HEAP_BYTES: u32 = 256 << 20;

/// The `getenv` that the program would have had. Relaxed: it is set before there are threads, and
/// either value gives the same answers.
static NEXT: AtomicPtr<c_void> = AtomicPtr::new(secure_getenv as _);

unsafe extern "C" {
    fn secure_getenv(name: *const c_char) -> *mut c_char;
}

/// Not done on the first call, which may come from inside an allocator that the lookup would need.
#[used]
#[unsafe(link_section = ".init_array")]
static FIND_NEXT: extern "C" fn() = {
    extern "C" fn find_next() {
        let next = linker::find_next(c"getenv");
        if !next.is_null() {
            NEXT.store(next, Relaxed);
        }
    }
    find_next
};

/// Passes on its return address, which tells who is asking.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn getenv(_name: *const c_char) -> *mut c_char {
    std::arch::naked_asm!("mov rsi, [rsp]", "jmp {answer}", answer = sym answer)
}

unsafe extern "C" fn answer(name: *const c_char, caller: *const c_void) -> *mut c_char {
    // SAFETY: `NEXT` has this signature. It requires a C string, and gives one or null.
    let (value, name, theirs) = unsafe {
        let value = std::mem::transmute::<*mut c_void, Getenv>(NEXT.load(Relaxed))(name);
        let theirs = move || (!value.is_null()).then(|| CStr::from_ptr(value));
        (value, CStr::from_ptr(name), theirs)
    };
    if name != VARIABLE {
        return value;
    }
    let extended = catch_unwind(|| {
        linker::file_contains(caller, FLAG.to_bytes_with_nul())
            .then(|| with_our_flag(theirs().unwrap_or_default().to_bytes()))?
    });
    // Each copy of XLA asks once, and the answer must outlast the call.
    extended.ok().flatten().map_or(value, CString::into_raw)
}

/// The user's flags come last, and so win. A value that is not flags names a file of them.
fn with_our_flag(value: &[u8]) -> Option<CString> {
    let theirs = match value.is_empty() || value.trim_ascii_start().starts_with(b"-") {
        true => value.to_vec(),
        false => std::fs::read(OsStr::from_bytes(value)).ok()?,
    };
    let ours = format!("--{}={HEAP_BYTES} ", FLAG.to_string_lossy());
    CString::new([ours.into_bytes(), theirs].concat()).ok()
}
