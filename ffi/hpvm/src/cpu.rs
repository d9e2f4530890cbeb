//! Plain graphs. They run inside the launch: nothing else orders two launches or keeps their
//! arguments alive, so programs rely on it.

use std::ffi::c_void;

use crate::{Error, Result};

/// A graph's root, or a stage of a streaming graph.
pub type Routine = unsafe extern "C" fn(*mut c_void) -> *mut c_void;

/// Runs `root` and returns a handle for [`wait`].
///
/// # Safety
/// `root` must be safe to call with `arguments`.
pub unsafe fn launch(root: Option<Routine>, arguments: *mut c_void) -> Result<*mut c_void> {
    let root = root.ok_or_else(|| Error::null("root function"))?;
    // SAFETY: the caller's promise.
    unsafe { root(arguments) };
    Ok(std::ptr::dangling_mut())
}

/// Accepts the handle of a graph, which has finished already.
pub fn wait(graph: *mut c_void) -> Result {
    if graph.is_null() {
        return Err(Error::null("graph handle"));
    }
    Ok(())
}
