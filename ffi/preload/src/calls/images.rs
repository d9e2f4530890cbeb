//! Loading and unloading of modules and libraries.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;

use super::call::{Call, Real};
use crate::driver::{Context, Result};
use crate::kernels;
use crate::modules::{self, Loaded};
use crate::paged::{self, Foreign};

pub unsafe fn load(
    call: &Call<impl Real>,
    loaded: *mut (impl Into<Loaded> + Copy),
    image: *const c_void,
) -> Result {
    call.forward()?;
    // SAFETY: the driver has just read the image and written the handle.
    unsafe { modules::add((*loaded).into(), ulms_images::image_at(image)) };
    Ok(())
}

pub unsafe fn load_file(
    call: &Call<impl Real>,
    loaded: *mut (impl Into<Loaded> + Copy),
    path: *const c_char,
) -> Result {
    call.forward()?;
    // SAFETY: the driver has just read the path and written the handle.
    let (loaded, path) = unsafe { (*loaded, CStr::from_ptr(path)) };
    modules::add(
        loaded.into(),
        std::fs::read(OsStr::from_bytes(path.to_bytes()))
            .ok()
            .as_deref(),
    );
    Ok(())
}

pub fn unload(call: &Call<impl Real>, handle: *mut c_void) -> Result {
    // First, because another thread may be given the same handles as soon as the driver is done.
    modules::remove(handle as usize)
        .into_iter()
        .for_each(paged::remove_foreign);
    kernels::forget_all();
    call.forward()
}

pub unsafe fn derive(call: &Call<impl Real>, part: *mut usize, whole: *mut c_void) -> Result {
    call.forward()?;
    // SAFETY: the driver has just written the handle.
    modules::derive(unsafe { *part }, whole as usize);
    Ok(())
}

pub unsafe fn get_variable(
    call: &Call<impl Real>,
    handle: *mut c_void,
    name: *const c_char,
) -> Result {
    call.forward()?;
    if let Some(module) = modules::find(handle as usize) {
        let context = Context::current()?.owner_of_memory();
        // SAFETY: the driver has just read the name.
        let variable = module.add_variable(unsafe { CStr::from_ptr(name) }, context)?;
        let kind = match variable.is_managed {
            true => Foreign::Unbounded,
            false => Foreign::Device,
        };
        paged::add_foreign(variable.range, kind, context);
    }
    Ok(())
}
