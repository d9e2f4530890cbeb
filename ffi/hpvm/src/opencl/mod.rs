//! GPU nodes. OpenCL is loaded by the first call that needs it, so CPU programs run without it.
//!
//! Every call finishes its device work before it returns. Compiled programs wait straight after
//! each kernel anyway, and threads overlap through their own queues.

mod choice;
mod device;
mod device_copy;
mod dialect;
mod node;
mod outputs;
mod pool;
mod programs;
mod queue;
mod status;
mod tokens;
mod transfer;

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::{ptr, slice};

use cuda_sys_shim::opencl::{CL_INVALID_VALUE, cl_context, cl_mem};
use opencl3::kernel::{Kernel, create_kernel};
use opencl3::memory::{CL_MEM_SIZE, get_mem_object_info};

use crate::handles::Handles;
use crate::timers::device_time;
use crate::{Error, Result, lock};
use device::Device;
pub(crate) use device_copy::DeviceCopy;
use device_copy::Wanted;
use node::Node;
use status::OrFail;

/// `None` from the moment that a handle is cleared.
static NODES: Handles<Mutex<Option<Node>>> = Handles::new("kernel handle", 2);

fn with_node<T>(handle: *mut c_void, access: impl FnOnce(&mut Node) -> Result<T>) -> Result<T> {
    let node = NODES.get(handle)?;
    access(lock(&node).as_mut().ok_or_else(|| NODES.released())?)
}

/// Opens the device, and starts the `KernelTimer` report afresh.
pub fn init_context() -> Result<cl_context> {
    let device = Device::get()?;
    device_time::restart();
    Ok(device.context.get().cast())
}

/// Returns a handle on the kernel called `name` in the OpenCL C source at `path`.
pub fn launch(path: Option<&CStr>, name: Option<&CStr>) -> Result<*mut c_void> {
    let path = path.ok_or_else(|| Error::null("file name"))?;
    let name = name.ok_or_else(|| Error::null("kernel name"))?;
    let device = Device::get()?;
    let path = OsStr::from_bytes(path.to_bytes()).as_ref();
    let program = device.programs.load(&device.context, path)?;
    let kernel = create_kernel(program.get(), name).or_fail("Failure to create kernel")?;
    Ok(NODES.add(Mutex::new(Some(Node::new(device, Kernel::new(kernel))))))
}

/// Frees a handle, and prints the `KernelTimer` report. Objects stay on the device.
pub fn clear(handle: *mut c_void) -> Result {
    let node = NODES.get(handle)?;
    NODES.remove(handle);
    *lock(&node) = None;
    device_time::print();
    Ok(())
}

/// Copies `value` into an argument.
///
/// # Safety
/// `value` must be null, or readable for `size` bytes.
pub unsafe fn set_scalar(
    handle: *mut c_void,
    value: *mut c_void,
    index: c_int,
    size: usize,
) -> Result {
    let failure = "Failure to set constant input argument";
    // SAFETY: the caller's promise.
    with_node(handle, |node| unsafe {
        node.set(index as u32, value, size, failure)
    })
}

/// Makes an argument an array of `size` bytes in each work group's local memory.
pub fn set_shared(handle: *mut c_void, index: c_int, size: usize) -> Result {
    let failure = "Failure to set shared memory argument";
    // SAFETY: the value is null.
    with_node(handle, |node| unsafe {
        node.set(index as u32, ptr::null(), size, failure)
    })
}

/// Puts a tracked object on the device, and makes it an argument.
///
/// # Safety
/// `host` must be readable for `size` bytes while it is tracked.
pub unsafe fn set_pointer(
    handle: *mut c_void,
    host: *mut c_void,
    index: c_int,
    size: usize,
    is_input: bool,
) -> Result<cl_mem> {
    with_node(handle, |node| {
        if size == 0 {
            return Err(Error::new(format!("argument {index} has a size of zero")));
        }
        let wanted = Wanted {
            host: host.expose_provenance(),
            length: size,
            upload: is_input,
        };
        // SAFETY: the caller's promise.
        unsafe { node.bind(index as u32, wanted) }.map(<*mut _>::cast)
    })
}

/// Makes an argument a buffer for one field of the node's result.
pub fn set_output(handle: *mut c_void, index: c_int, size: usize) -> Result<cl_mem> {
    with_node(handle, |node| {
        let buffer = node.outputs.buffer(node.device, index as u32, size)?;
        node.set_buffer(index as u32, buffer)?;
        Ok(buffer.cast())
    })
}

/// Runs the kernel over `global` work items, in groups of `local` if that is not null.
///
/// # Safety
/// `global` and `local` must each be null, or hold `dimensions` sizes.
pub unsafe fn execute(
    handle: *mut c_void,
    dimensions: u32,
    local: *const usize,
    global: *const usize,
) -> Result {
    with_node(handle, |node| {
        if !(1..=3).contains(&dimensions) {
            return Err(Error::new(format!(
                "a kernel has 1 to 3 dimensions, not {dimensions}"
            )));
        }
        let [local, global] = [local, global].map(|sizes| {
            // SAFETY: the caller's promise.
            (!sizes.is_null()).then(|| unsafe { slice::from_raw_parts(sizes, dimensions as usize) })
        });
        node.execute(global.ok_or_else(|| Error::null("global size"))?, local)
    })
}

/// Returns once no thread is running the kernel.
pub fn wait(handle: *mut c_void) -> Result {
    with_node(handle, |_| Ok(()))
}

/// Reads `size` bytes of `buffer` into `host`. If that is null, they go to a block that the node
/// keeps until it is next executed.
///
/// # Safety
/// `host` must be null or writable for `size` bytes, and `buffer` null or a live buffer.
pub unsafe fn read_output(
    handle: *mut c_void,
    host: *mut c_void,
    buffer: cl_mem,
    size: usize,
) -> Result<*mut c_void> {
    with_node(handle, |node| {
        if buffer.is_null() {
            return Err(Error::null("device pointer"));
        }
        let (buffer, failure) = (buffer.cast(), "[getOutput] Failure to read output");
        // Before a block of that size is allocated.
        if size
            > get_mem_object_info(buffer, CL_MEM_SIZE)
                .or_fail(failure)?
                .into()
        {
            return Err(status::error(failure, CL_INVALID_VALUE));
        }
        // SAFETY: the caller's promise, and the size was checked above.
        unsafe { node.outputs.read(node.device, buffer, host, size) }.or_fail(failure)
    })
}
