//! Modules, libraries and launches.

use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;

use cuda_sys_shim::cuda::*;

use super::{give, list, offer_both, take, text};
use crate::driver::Call;
use crate::module::{Entry, Shape};
use crate::work::Work;
use crate::{Outcome, kernels, valid};

exports! {
    cuModuleLoadData 2000 => |c, output, image| give(output, || c.load_module(text(image.cast())?));
    cuModuleLoadDataEx 2010 => |c, output, image, _, _, _| {
        give(output, || c.load_module(text(image.cast())?))
    };
    cuModuleUnload 2000 => |c, module| c.unload_module(module);
    cuModuleGetFunction 2000 => |c, output, module, name| {
        give(output, || c.module_function(module, text(name)?))
    };
    cuModuleGetGlobal_v2 3020 => |c, address, size, module, name| {
        offer_both(address, size, c.module_variable(module, text(name)?)?)
    };
    cuFuncGetModule 11000 => |c, output, it| give(output, || Ok(c.functions.find(it)?.module));
    cuFuncGetName 12030 => |c, output, function| {
        give(output, || Ok(c.functions.find(function)?.entry.c_name.as_ptr()))
    };
    cuFuncGetParamInfo 12040 => |c, function, index, offset, size| {
        offer_both(offset, size, parameter(&c.functions.find(function)?.entry, index)?)
    };

    cuLibraryLoadData 12000 => |c, output, image, _, _, _, _, _, _| {
        give(output, || c.load_library(text(image.cast())?))
    };
    cuLibraryUnload 12000 => |c, library| c.unload_library(library);
    cuLibraryGetKernel 12000 => |c, output, library, name| {
        give(output, || c.library_kernel(library, text(name)?))
    };
    cuLibraryGetModule 12000 => |c, output, library| {
        give(output, || c.current().and_then(|owner| c.library_module(library, owner)))
    };
    cuLibraryGetGlobal 12000 => |c, address, size, library, name| {
        let module = c.current().and_then(|owner| c.library_module(library, owner))?;
        offer_both(address, size, c.module_variable(module, text(name)?)?)
    };
    cuKernelGetFunction 12000 => |c, output, kernel| {
        give(output, || c.current().and_then(|owner| c.kernel_function(kernel, owner)))
    };
    cuKernelGetLibrary 12050 => |c, output, it| give(output, || Ok(c.kernels.find(it)?.library));
    cuKernelGetName 12030 => |c, output, kernel| {
        give(output, || Ok(c.kernels.find(kernel)?.entry.c_name.as_ptr()))
    };
    cuKernelGetParamInfo 12040 => |c, kernel, index, offset, size| {
        offer_both(offset, size, parameter(&c.kernels.find(kernel)?.entry, index)?)
    };

    cuLaunchKernel | cuLaunchKernel_ptsz 4000 =>
    |c, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra| {
        launch(c, function, ([gx, gy, gz], [bx, by, bz], shared), stream, [parameters, extra])
    };
    cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz 9000 =>
    |c, function, gx, gy, gz, bx, by, bz, shared, stream, parameters| {
        let shape = ([gx, gy, gz], [bx, by, bz], shared);
        launch(c, function, shape, stream, [parameters, ptr::null_mut()])
    };
    cuLaunchKernelEx | cuLaunchKernelEx_ptsz 11060 => |c, config, function, parameters, extra| {
        let config = take(config)?;
        launch(c, function, shape_of!(config), config.hStream, [parameters, extra])
    };
}

fn parameter(entry: &Entry, index: usize) -> Outcome<(usize, usize)> {
    let bytes = entry
        .parameters
        .get(index)
        .ok_or(CUDA_ERROR_INVALID_VALUE)?;
    Ok((bytes.start, bytes.len()))
}

/// A launch's `kernelParams` and `extra`.
pub type Arguments = [*mut *mut c_void; 2];

unsafe fn launch(
    call: &mut Call,
    function: CUfunction,
    shape: Shape,
    stream: CUstream,
    arguments: Arguments,
) -> Outcome {
    let owner = call.stream(stream)?.owner;
    // SAFETY: the caller passed these as the function's arguments.
    let launch = call.prepare_launch(function, owner, shape, |entry| unsafe {
        pack(entry, arguments)
    })?;
    if launch.entry.name() == kernels::PAUSE {
        call.grow_stacks(owner)?;
    }
    call.report.remark.extend([" kernel=", launch.entry.name()]);
    call.submit(stream, Work::Kernel(Rc::new(launch)))
}

/// Copies the arguments into one buffer.
pub unsafe fn pack(entry: &Entry, [parameters, mut extra]: Arguments) -> Outcome<Vec<u8>> {
    let mut packed = vec![0; entry.argument_bytes()];
    valid(parameters.is_null() || extra.is_null())?;
    // SAFETY: `parameters` has a pointer to each parameter, or `extra` is pairs up to an end mark.
    unsafe {
        if extra.is_null() {
            for (&value, bytes) in list(parameters, entry.parameters.len())?
                .iter()
                .zip(&entry.parameters)
            {
                packed[bytes.clone()].copy_from_slice(list(value.cast(), bytes.len())?);
            }
            return Ok(packed);
        }
        let (mut buffer, mut size) = (ptr::null_mut(), 0);
        loop {
            match *extra as u32 {
                CU_LAUNCH_PARAM_END_AS_INT => break,
                CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT => buffer = *extra.add(1),
                CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT => size = take((*extra.add(1)).cast())?,
                _ => return Err(CUDA_ERROR_INVALID_VALUE),
            }
            extra = extra.add(2);
        }
        let needed = packed.len();
        valid(size >= needed)?;
        packed.copy_from_slice(list(buffer.cast(), needed)?);
    }
    Ok(packed)
}
