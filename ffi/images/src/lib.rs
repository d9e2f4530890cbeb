//! Finds where the images that programs load into CUDA may keep pointers: in `__device__` variables,
//! on the device's heap, or in the code itself. The driver tells none of this.

mod cubin;
mod error;
mod fatbin;
mod ptx;

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char, c_void};
use std::slice;

pub use error::Error;

/// The first bytes of the structure through which `nvcc` registers a fatbin.
const WRAPPER_MAGIC: [u8; 4] = 0x4662_43b1_u32.to_le_bytes();
/// Where that structure keeps its pointer to the fatbin.
const WRAPPER_POINTER_OFFSET: usize = 8;

/// Cubins keep constants in writable memory too, so only a name gives one away. These begin the
/// names of string literals, function names and the maths library's tables.
const CONSTANT_PREFIXES: [&[u8]; 3] = [b"$str", b"__unnamed_", b"__cudart_"];
/// The 213 KiB of tables in each module that includes `curand_kernel.h`, which no kernel writes.
const CURAND_TABLES: [&[u8]; 8] = [
    b"precalc_xorwow_matrix",
    b"precalc_xorwow_offset_matrix",
    b"mrg32k3aM1",
    b"mrg32k3aM2",
    b"mrg32k3aM1Seq",
    b"mrg32k3aM2Seq",
    b"mrg32k3aM1SubSeq",
    b"mrg32k3aM2SubSeq",
];

/// The extent of the cubin, fatbin or PTX (without its NUL) at `pointer`. For a fatbin wrapper,
/// the fatbin that it points to.
///
/// Returns `None` for a null pointer, and for headers that give no usable length.
///
/// # Safety
/// `pointer` is null or points to an image that the driver has accepted, which stays unchanged
/// for `'a`.
pub unsafe fn image_at<'a>(pointer: *const c_void) -> Option<&'a [u8]> {
    let mut start = pointer.cast::<u8>();
    // SAFETY: the caller's contract.
    if unsafe { starts_with(start, WRAPPER_MAGIC) } {
        let field = start.wrapping_add(WRAPPER_POINTER_OFFSET);
        // SAFETY: the magic number says that this is a wrapper, which has this field.
        start = unsafe { field.cast::<*const u8>().read_unaligned() };
    }
    if start.is_null() {
        return None;
    }
    let prefix = |length: u64| {
        let length = isize::try_from(length).ok()?.cast_unsigned();
        // SAFETY: each length asked for is that of the format's header or comes from the image's
        // own tables, which the driver has followed too.
        Some(unsafe { slice::from_raw_parts(start, length) })
    };
    // SAFETY: `start` points to a whole image.
    let begins = |magic| unsafe { starts_with(start, magic) };
    if begins(cubin::MAGIC) {
        prefix(cubin::length(prefix)?)
    } else if begins(fatbin::MAGIC) {
        prefix(fatbin::length(prefix)?)
    } else {
        // SAFETY: the only other image that the driver accepts is NUL-terminated text.
        Some(unsafe { CStr::from_ptr(start.cast::<c_char>()) }.to_bytes())
    }
}

/// # Safety
/// `start` is null, or readable for four bytes or up to a NUL. `magic` holds no NUL.
unsafe fn starts_with(start: *const u8, magic: [u8; 4]) -> bool {
    !start.is_null()
        && magic.iter().enumerate().all(|(index, &byte)| {
            // SAFETY: the bytes before this one matched, so none of them was a NUL.
            unsafe { start.wrapping_add(index).read() == byte }
        })
}

/// The cubin or PTX that the driver takes from `image` for `architecture` (90 for an H100).
pub fn code_for(image: &[u8], architecture: u32) -> Result<Cow<'_, [u8]>, Error> {
    if image.starts_with(&fatbin::MAGIC) {
        fatbin::code_for(image, architecture)
    } else {
        Ok(Cow::Borrowed(image))
    }
}

/// Whether a cubin or PTX calls `malloc`, as `new` does.
pub fn uses_heap(code: &[u8]) -> Result<bool, Error> {
    if code.starts_with(&cubin::MAGIC) {
        cubin::uses_heap(code)
    } else {
        Ok(ptx::uses_heap(code))
    }
}

/// Whether a cubin or PTX has a constant whose upper 32 bits satisfy `is_address`. Machine code holds
/// the halves of a constant apart, so the lower one is not known.
pub fn has_address(code: &[u8], is_address: impl Fn(u32) -> bool) -> Result<bool, Error> {
    if code.starts_with(&cubin::MAGIC) {
        cubin::has_address(code, is_address)
    } else {
        Ok(ptx::has_address(code, is_address))
    }
}

/// The names of the variables in `image` that could hold a pointer, sorted and distinct.
///
/// These are the variables in global memory of at least 8 bytes, static and managed ones included,
/// but not the compiler's constants or cuRAND's tables.
///
/// `architecture` (90 for an H100) selects the entry of a
/// fatbin; no other entry is read.
pub fn variable_names(image: &[u8], architecture: u32) -> Result<Vec<CString>, Error> {
    let code = &*code_for(image, architecture)?;
    let mut variables = if code.starts_with(&cubin::MAGIC) {
        cubin::variables(code)?
    } else {
        ptx::variables(code)?
    };
    variables.retain(Variable::could_hold_pointer);
    // ELF lets names overlap, so their copies could take far more memory than the image.
    if variables
        .iter()
        .map(|variable| variable.name.len())
        .sum::<usize>()
        > code.len()
    {
        return Err(Error::Malformed("table of names"));
    }
    variables.sort_unstable_by_key(|variable| variable.name);
    if variables
        .windows(2)
        .any(|pair| pair[0].name == pair[1].name)
    {
        return Err(Error::UnreachableVariable);
    }
    variables
        .iter()
        .map(|variable| CString::new(variable.name).map_err(|_| Error::Malformed("name")))
        .collect()
}

/// The driver links these functions in as it loads a module.
fn is_allocator(name: &[u8]) -> bool {
    matches!(name, b"malloc" | b"__nv_aligned_device_malloc_impl")
}

/// A variable in global memory that an image defines.
struct Variable<'a> {
    name: &'a [u8],
    bytes: u64,
}

impl Variable<'_> {
    fn could_hold_pointer(&self) -> bool {
        self.bytes >= 8
            && !CONSTANT_PREFIXES
                .iter()
                .any(|prefix| self.name.starts_with(prefix))
            && !CURAND_TABLES.contains(&self.name)
    }
}
