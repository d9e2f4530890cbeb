//! Functions and errors by name.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use cuda_sys_shim::cuda::*;

use super::{copies, devices, give, graphs, kernels, memory, offer, private, streams, text};
use crate::driver::{Driver, Export};
use crate::{Outcome, valid};

exports! {
    cuGetProcAddress 11030 => |c, name, output, version, flags| {
        give(output, || Ok(find(c, text(name)?, version, flags)?.0))
    };
    cuGetProcAddress_v2 12000 => |c, name, output, version, flags, status| {
        let (address, found) = find(c, text(name)?, version, flags)?;
        give(output, || Ok(address)).and(offer(status, found))
    };
    cuGetErrorName 6000 => |_, error, output| give(output, || error_name(error));
    cuGetErrorString 6000 => |_, error, output| give(output, || error_name(error));
}

fn find(
    driver: &Driver,
    name: &CStr,
    version: i32,
    flags: u64,
) -> Outcome<(*mut c_void, CUdriverProcAddressQueryResult)> {
    let per_thread = u64::from(CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM.0);
    valid(version <= driver.settings.version && flags <= per_thread)?;
    let tables = [
        TABLE,
        copies::TABLE,
        devices::TABLE,
        graphs::TABLE,
        kernels::TABLE,
        memory::TABLE,
        private::TABLE,
        streams::TABLE,
    ];
    let candidates: Vec<&Export> = (tables.into_iter().flatten())
        .filter(|it| it.function().as_bytes() == name.to_bytes())
        .filter(|it| driver.settings.has(it.function()) && it.since <= driver.settings.version)
        .filter(|it| flags == per_thread || !it.is_per_thread())
        .collect();
    let old_enough = candidates.iter().filter(|it| it.since <= version);
    Ok(
        match old_enough.max_by_key(|it| (it.since, it.is_per_thread())) {
            Some(export) => ((export.address)(), CU_GET_PROC_ADDRESS_SUCCESS),
            None if candidates.is_empty() => {
                (ptr::null_mut(), CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND)
            }
            None => (ptr::null_mut(), CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT),
        },
    )
}

/// Knows the errors that this driver returns.
fn error_name(error: CUresult) -> Outcome<*const c_char> {
    macro_rules! names {
        ($($name:ident)*) => {
            match error {
                $($name => Ok(concat!(stringify!($name), "\0").as_ptr().cast()),)*
                _ => Err(CUDA_ERROR_INVALID_VALUE),
            }
        };
    }
    names! {
        CUDA_SUCCESS CUDA_ERROR_INVALID_VALUE CUDA_ERROR_OUT_OF_MEMORY CUDA_ERROR_NOT_INITIALIZED
        CUDA_ERROR_DEINITIALIZED CUDA_ERROR_NO_DEVICE CUDA_ERROR_INVALID_DEVICE
        CUDA_ERROR_INVALID_CONTEXT CUDA_ERROR_PEER_ACCESS_UNSUPPORTED CUDA_ERROR_INVALID_PTX
        CUDA_ERROR_OPERATING_SYSTEM CUDA_ERROR_INVALID_HANDLE CUDA_ERROR_ILLEGAL_STATE
        CUDA_ERROR_NOT_FOUND CUDA_ERROR_NOT_READY CUDA_ERROR_ILLEGAL_ADDRESS
        CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED CUDA_ERROR_PEER_ACCESS_NOT_ENABLED
        CUDA_ERROR_CONTEXT_IS_DESTROYED CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
        CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED CUDA_ERROR_NOT_SUPPORTED
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        CUDA_ERROR_STREAM_CAPTURE_MERGE CUDA_ERROR_STREAM_CAPTURE_UNMATCHED
        CUDA_ERROR_STREAM_CAPTURE_UNJOINED CUDA_ERROR_STREAM_CAPTURE_ISOLATION
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT CUDA_ERROR_CAPTURED_EVENT
        CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE
        CUDA_ERROR_UNKNOWN
    }
}
