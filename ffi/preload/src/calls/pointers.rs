//! Questions about pointers. The driver would answer for wherever the page is at the moment, so for
//! our own memory we answer as it does for an allocation that never moves.

use std::ffi::c_void;

use cuda_sys_shim::cuda::*;
use ulms_core::epoch::enter;

use super::call::{Call, Real};
use super::required;
use crate::blocks::TRACKER;
use crate::driver::Result;
use crate::paged::{self, Description};

/// Flags are four bytes wide, as the driver writes them.
enum Value {
    Wide(u64),
    Narrow(u32),
}

fn value_of(attribute: CUpointer_attribute, address: u64, memory: &Description) -> Option<Value> {
    use Value::*;
    let length = |range: &std::ops::Range<u64>| range.end - range.start;
    Some(match attribute {
        CU_POINTER_ATTRIBUTE_CONTEXT => Wide(memory.context.map_or(0, |context| context.0 as u64)),
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE => Narrow(CU_MEMORYTYPE_DEVICE.0),
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER => Wide(address),
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => Narrow(memory.device as u32),
        CU_POINTER_ATTRIBUTE_BUFFER_ID | CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID => Wide(memory.id),
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => Wide(memory.reserved.start),
        CU_POINTER_ATTRIBUTE_RANGE_SIZE => Wide(length(&memory.reserved)),
        CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR => Wide(memory.range.start),
        CU_POINTER_ATTRIBUTE_MAPPING_SIZE => Wide(length(&memory.range)),
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => Wide(memory.pool.unwrap_or(0) as u64),
        CU_POINTER_ATTRIBUTE_ACCESS_FLAGS => Narrow(CU_MEM_ACCESS_FLAGS_PROT_READWRITE.0),
        CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES => Wide(CU_MEM_HANDLE_TYPE_NONE.0.into()),
        CU_POINTER_ATTRIBUTE_IS_MANAGED | CU_POINTER_ATTRIBUTE_SYNC_MEMOPS => Narrow(0),
        CU_POINTER_ATTRIBUTE_MAPPED => Narrow(1),
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => Narrow(memory.context.is_some().into()),
        CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE => Narrow(memory.is_rdma_capable.into()),
        CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE => Narrow(0),
        _ => return None,
    })
}

unsafe fn store(value: Value, to: *mut c_void) -> Result {
    // SAFETY: the program passes null or a place of the attribute's type.
    unsafe {
        match value {
            Value::Wide(value) => *required(to.cast())? = value,
            Value::Narrow(value) => *required(to.cast())? = value,
        }
    }
    Ok(())
}

/// Freed memory of ours may still be mapped, which the driver would report.
fn forward_unless_freed(call: &Call<impl Real>, address: u64, error: CUresult) -> Result {
    if paged::is_vacant(address) {
        Err(error)
    } else {
        call.forward()
    }
}

pub unsafe fn attribute(
    call: &Call<impl Real>,
    to: *mut c_void,
    attribute: CUpointer_attribute,
    address: u64,
) -> Result {
    // Triton asks this of every argument of every launch, so it takes no lock.
    let is_usual = attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER && paged::owns(address);
    let value = if is_usual && TRACKER.allocation_at(address, &enter()).is_some() {
        Value::Wide(address)
    } else {
        let Some(memory) = paged::describe(address) else {
            return forward_unless_freed(call, address, CUDA_ERROR_INVALID_VALUE);
        };
        value_of(attribute, address, &memory).ok_or(CUDA_ERROR_INVALID_VALUE)?
    };
    // SAFETY: the program's output.
    unsafe { store(value, to) }
}

pub unsafe fn attributes(
    call: &Call<impl Real>,
    count: u32,
    attributes: *const CUpointer_attribute,
    outputs: *const *mut c_void,
    address: u64,
) -> Result {
    if paged::is_vacant(address) {
        // SAFETY: the program's own arrays. The null pointer gets the answers for no memory.
        return unsafe {
            cuPointerGetAttributes(count, attributes.cast_mut(), outputs.cast_mut(), 0)
        }
        .check();
    }
    // The driver checks the call, and gives each output its default at its true width.
    call.forward()?;
    let Some(memory) = paged::describe(address) else {
        return Ok(());
    };
    // SAFETY: the driver has just used both arrays and every output.
    unsafe {
        let pairs = super::listed(attributes, count as usize)
            .iter()
            .zip(super::listed(outputs, count as usize));
        for (&attribute, &to) in pairs {
            let unset = (attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER).then_some(Value::Wide(0));
            value_of(attribute, address, &memory)
                .or(unset)
                .map_or(Ok(()), |value| store(value, to))?;
        }
    }
    Ok(())
}

pub unsafe fn address_range(
    call: &Call<impl Real>,
    start: *mut u64,
    bytes: *mut usize,
    address: u64,
) -> Result {
    let Some(Description { range, .. }) = paged::describe(address) else {
        return forward_unless_freed(call, address, CUDA_ERROR_NOT_FOUND);
    };
    // SAFETY: each output is null or a place for the result.
    unsafe {
        start
            .as_mut()
            .into_iter()
            .for_each(|start| *start = range.start);
        bytes
            .as_mut()
            .into_iter()
            .for_each(|bytes| *bytes = (range.end - range.start) as usize);
    }
    Ok(())
}
