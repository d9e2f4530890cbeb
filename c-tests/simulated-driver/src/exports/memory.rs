//! Allocations of every kind, and questions about them.

use std::ffi::c_void;
use std::os::fd::BorrowedFd;

use cuda_sys_shim::cuda::*;

use super::{give, list, offer_both, padded, take};
use crate::driver::Call;
use crate::memory::{Attribute, GRANULARITY};
use crate::{Outcome, require, valid};

/// What rows of pitched memory, and the memory of textures, are aligned to.
const TEXTURE_ALIGNMENT: usize = 512;

exports! {
    cuMemGetInfo_v2 3020 => |c, free, total| {
        let device = c.current()?.device;
        let info = c.memory.info(device);
        offer_both(free, total, (info.0 as usize, info.1 as usize))
    };
    cuMemAlloc_v2 3020 => |c, output, size| give(output, || c.allocate(size));
    cuMemAllocPitch_v2 3020 => |c, output, pitch, width, height, element| {
        valid([4, 8, 16].contains(&element))?;
        let row = width.next_multiple_of(TEXTURE_ALIGNMENT);
        give(pitch, || give(output, || c.allocate(row.saturating_mul(height))).map(|()| row))
    };
    cuMemFree_v2 3020 => |c, address| c.free(address);
    cuMemGetAddressRange_v2 3020 => |c, start, size, address| {
        c.current()?;
        offer_both(start, size, c.memory.address_range(address)?)
    };
    cuPointerGetAttribute 4000 => |c, output, which, address| {
        let value = c.memory.attribute(which, address)?;
        let absent = which == CU_POINTER_ATTRIBUTE_HOST_POINTER && matches!(value, Attribute::Wide(0));
        valid(c.memory.is_mapped(address) && !absent)?;
        give_attribute(output, value)
    };
    cuPointerGetAttributes 7000 => |c, count, which, outputs, address| {
        let mut pairs = list(which, count as usize)?.iter().zip(list(outputs, count as usize)?);
        pairs.try_for_each(|(&which, &output)| {
            give_attribute(output, c.memory.attribute(which, address)?)
        })
    };

    cuMemAllocHost_v2 3020 => |c, output, size| give(output, || Ok(c.allocate_pinned(size)? as _));
    cuMemHostAlloc 2020 => |c, output, size, _| give(output, || Ok(c.allocate_pinned(size)? as _));
    cuMemFreeHost 2000 => |c, address| c.free_pinned(address as u64);
    cuMemHostRegister_v2 6050 => |c, address, size, _| c.register(address as u64, size as u64);
    cuMemHostUnregister 4000 => |c, address| c.unregister(address as u64);
    cuMemHostGetDevicePointer_v2 3020 => |c, output, address, flags| {
        valid(flags == 0 && c.memory.is_pinned(address as u64))?;
        give(output, || Ok(address as u64))
    };

    cuIpcGetMemHandle 4010 => |c, output, address| {
        let mut handle = CUipcMemHandle::default();
        let path = c.memory.share(address)?;
        let letters = padded(&path, handle.reserved.len());
        handle.reserved.iter_mut().zip(letters).for_each(|(slot, letter)| *slot = letter);
        give(output, || Ok(handle))
    };
    cuIpcOpenMemHandle 4010 => |c, output, handle, _| give(output, || open_shared(c, handle));
    cuIpcOpenMemHandle_v2 11000 => |c, output, handle, _| give(output, || open_shared(c, handle));
    cuIpcCloseMemHandle 4010 => |c, address| c.close_shared(address);

    cuDeviceGetDefaultMemPool 11020 => |c, output, ordinal| give(output, || default_pool(c, ordinal));
    cuDeviceGetMemPool 11020 => |c, output, ordinal| give(output, || default_pool(c, ordinal));
    cuMemPoolCreate 11020 => |c, output, properties| {
        give(output, || c.create_pool(&take(properties)?))
    };
    cuMemPoolDestroy 11020 => |c, pool| c.memory.destroy_pool(pool);
    cuMemPoolTrimTo 11020 => |c, pool, _| c.memory.release_threshold(pool).map(drop);
    cuMemPoolSetAccess 11020 => |c, pool, grants, count| c.set_pool_access(pool, list(grants, count)?);
    cuMemPoolSetAttribute 11020 => |c, pool, which, value| {
        require(which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CUDA_ERROR_NOT_SUPPORTED)?;
        *c.memory.release_threshold(pool)? = take(value.cast())?;
        Ok(())
    };
    cuMemPoolGetAttribute 11020 => |c, pool, which, output| {
        give(output.cast(), || c.memory.pool_attribute(pool, which))
    };
    cuMemAllocAsync | cuMemAllocAsync_ptsz 11020 => |c, output, size, stream| {
        give(output, || c.allocate_async(size, None, stream))
    };
    cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz 11020 => |c, output, size, pool, stream| {
        give(output, || c.allocate_async(size, Some(pool), stream))
    };
    cuMemFreeAsync | cuMemFreeAsync_ptsz 11020 => |c, address, stream| c.free_async(address, stream);

    cuMemAddressReserve 10020 => |c, output, size, alignment, hint, flags| {
        valid(flags == 0)?;
        give(output, || c.reserve_addresses(size as u64, alignment as u64, hint))
    };
    cuMemAddressFree 10020 => |c, start, size| c.memory.free_addresses(start, size as u64);
    cuMemGetAllocationGranularity 10020 => |c, output, properties, _| {
        give(output, || c.physical_site(&take(properties)?).map(|_| GRANULARITY as usize))
    };
    cuMemCreate 10020 => |c, output, size, properties, flags| {
        valid(flags == 0)?;
        give(output, || c.create_handle(size as u64, take(properties)?))
    };
    cuMemRelease 10020 => |c, handle| c.memory.release_handle(handle);
    cuMemMap 10020 => |c, start, size, offset, handle, flags| {
        valid(flags == 0)?;
        c.memory.map(start, size as u64, offset, handle)
    };
    cuMemUnmap 10020 => |c, start, size| c.memory.unmap(start, size as u64);
    cuMemSetAccess 10020 => |c, start, size, grants, count| {
        c.set_access(start, size as u64, list(grants, count)?)
    };
    cuMemGetAccess 10020 => |c, output, location, address| {
        give(output, || Ok(c.access_flags(take(location)?, address)?.0.into()))
    };
    cuMemRetainAllocationHandle 11000 => |c, output, address| {
        give(output, || c.memory.retain_handle(address as u64))
    };
    cuMemGetAllocationPropertiesFromHandle 10020 => |c, output, handle| {
        give(output, || c.memory.handle_properties(handle))
    };
    cuMemExportToShareableHandle 10020 => |c, output, handle, kind, flags| {
        valid(flags == 0)?;
        give(output.cast(), || c.memory.export(handle, kind))
    };
    cuMemImportFromShareableHandle 10020 => |c, output, descriptor, kind| {
        valid(kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && descriptor as i32 >= 0)?;
        let own = BorrowedFd::borrow_raw(descriptor as i32).try_clone_to_owned();
        give(output, || c.memory.import(own.map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)?))
    };

    cuMemAllocManaged 6000 => |c, output, size, flags| {
        give(output, || c.allocate_managed(size as u64, flags))
    };
    cuMemPrefetchAsync | cuMemPrefetchAsync_ptsz 8000 => |c, start, size, ordinal, stream| {
        let site = c.site_of_ordinal(ordinal);
        c.prefetch_async(start, size as u64, site, stream)
    };
    cuMemPrefetchAsync_v2 | cuMemPrefetchAsync_v2_ptsz 12020 => |c, start, size, to, flags, stream| {
        let site = valid(flags == 0).and(c.site(to));
        c.prefetch_async(start, size as u64, site, stream)
    };
    cuMemAdvise 8000 => |c, start, size, advice, ordinal| {
        let site = c.site_of_ordinal(ordinal);
        c.advise(start, size as u64, advice, site)
    };
    cuMemAdvise_v2 12020 => |c, start, size, advice, location| {
        let site = c.site(location);
        c.advise(start, size as u64, advice, site)
    };
    cuMemDiscardBatchAsync | cuMemDiscardBatchAsync_ptsz 13000 => |c, starts, sizes, n, flags, stream| {
        valid(flags == 0)?;
        c.discard_async(list(starts, n)?, list(sizes, n)?, stream)
    };

    cuTexObjectCreate 5000 => |c, output, resource, _, _| {
        c.current()?;
        let resource = take(resource)?;
        require(resource.resType == CU_RESOURCE_TYPE_LINEAR, CUDA_ERROR_NOT_SUPPORTED)?;
        let (start, size) = (resource.res.linear.devPtr, resource.res.linear.sizeInBytes as u64);
        valid(start % TEXTURE_ALIGNMENT as u64 == 0 && c.memory.holds(start, size))?;
        give(output, || Ok(c.memory.textures.add(start) as CUtexObject))
    };
    cuTexObjectDestroy 5000 => |c, texture| c.memory.textures.take(texture as _).map(drop);
}

unsafe fn give_attribute(output: *mut c_void, value: Attribute) -> Outcome {
    // SAFETY: the caller's variable has the width that the attribute's documentation gives.
    unsafe {
        match value {
            Attribute::Narrow(value) => give(output.cast(), || Ok(value)),
            Attribute::Wide(value) => give(output.cast(), || Ok(value)),
        }
    }
}

fn open_shared(call: &mut Call, handle: CUipcMemHandle) -> Outcome<CUdeviceptr> {
    let bytes = handle.reserved.map(|letter| letter as u8);
    call.open_shared(String::from_utf8_lossy(&bytes).trim_end_matches('\0'))
}

fn default_pool(call: &mut Call, ordinal: CUdevice) -> Outcome<CUmemoryPool> {
    let device = call.device(ordinal)?;
    Ok(call.memory.default_pool(device))
}
