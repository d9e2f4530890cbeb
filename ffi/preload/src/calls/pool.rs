//! Stream-ordered allocation.

use std::ffi::c_void;
use std::sync::{LazyLock, Mutex};

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashMap;

use super::call::{Call, Real};
use super::{graph_memory, memory, required};
use crate::blocks::span;
use crate::driver::{Context, Result, Stream, output};
use crate::origins::{XLA, is_called_from};
use crate::paged::{self, Foreign, Pool};
use crate::runtime::lock;
use crate::{driver, unified};

/// Where a pool's memory is.
#[derive(Clone, Copy, PartialEq)]
enum Home {
    /// On this device, and we can serve it.
    Served(CUdevice),
    /// On a card, with something that only the driver can give: export, a size limit or a special use.
    Card,
    /// In host or managed memory, which takes nothing from the budget.
    Elsewhere,
}

/// The pools that the program made.
static CREATED: LazyLock<Mutex<FxHashMap<Pool, Home>>> = LazyLock::new(Mutex::default);

fn home_of(pool: CUmemoryPool) -> Result<Home> {
    if let Some(&home) = lock(&CREATED).get(&(pool as Pool)) {
        return Ok(home);
    }
    // SAFETY: `output` supplies the only pointer.
    for device in 0..output(|count| unsafe { cuDeviceGetCount(count) })? {
        // SAFETY: as above.
        match output(|default| unsafe { cuDeviceGetDefaultMemPool(default, device) }) {
            Err(CUDA_ERROR_NOT_SUPPORTED) => {}
            default if default? == pool => return Ok(Home::Served(device)),
            _ => {}
        }
    }
    // The only others that can allocate are the default pools of host and managed memory.
    Ok(Home::Elsewhere)
}

/// The context and the pool of an allocation that we serve. A failure to find out is the call's error.
fn served(pool: Option<CUmemoryPool>, stream: Stream) -> Result<Option<(Context, Pool)>> {
    let context = stream.context()?;
    if !memory::is_ours(context)? {
        return Ok(None);
    }
    let device = context.device()?;
    // SAFETY: `output` supplies the only pointer.
    let current = || output(|current| unsafe { cuDeviceGetMemPool(current, device) });
    let pool = pool.map_or_else(current, Ok)?;
    Ok((home_of(pool)? == Home::Served(device)).then_some((context, pool as Pool)))
}

pub unsafe fn allocate(
    call: &Call<impl Real>,
    address: *mut u64,
    bytes: usize,
    pool: Option<CUmemoryPool>,
    stream: CUstream,
) -> Result {
    let stream = call.stream(stream);
    // SAFETY: the program's output.
    let leave_to_driver = || unsafe {
        match pool.map(home_of).transpose()? {
            Some(Home::Elsewhere) => allocate_off_card(call, address, bytes, stream),
            _ => memory::allocate_unpaged(call, address, bytes),
        }
    };
    if crate::captures::include(stream)? {
        // SAFETY: the driver has written the address by then.
        return leave_to_driver().map(|()| graph_memory::allocated(unsafe { *address }));
    }
    match served(pool, stream)?.filter(|_| bytes > 0) {
        Some((context, pool)) => {
            // SAFETY: the program's output.
            let address = unsafe { required(address) }?;
            *address = if unified::is_chosen() {
                unified::allocate(context.owner_of_memory(), bytes)?
            } else if paged::is_pool_warm_up(pool, bytes as u64) && is_called_from(XLA) {
                // It frees this at once and untouched. Our pools gain nothing by that.
                paged::allocate_in_order(context, stream, pool, 1)?
            } else {
                paged::allocate_in_order(context, stream, pool, bytes as u64)?
            };
            Ok(())
        }
        None => leave_to_driver(),
    }
}

/// The host can write such memory at any time, so work that is given it is unbounded.
unsafe fn allocate_off_card(
    call: &Call<impl Real>,
    address: *mut u64,
    bytes: usize,
    stream: Stream,
) -> Result {
    let context = stream.context()?.owner_of_memory();
    call.forward()?;
    // SAFETY: the driver has just written the address.
    paged::add_foreign(
        span(unsafe { *address }, bytes),
        Foreign::Unbounded,
        context,
    );
    Ok(())
}

pub fn free(call: &Call<impl Real>, address: u64, stream: CUstream) -> Result {
    let stream = call.stream(stream);
    crate::recorder::before_free_in(stream, address);
    match (paged::owns(address), crate::captures::include(stream)?) {
        (true, false) => paged::free_in_order(address, stream),
        // A graph can free only what a graph allocated.
        (true, true) => Err(CUDA_ERROR_INVALID_VALUE),
        (false, true) => call.forward().map(|()| graph_memory::freed(address)),
        (false, false) => {
            unified::free_in_order(address, stream).unwrap_or_else(|| memory::free(call, address))
        }
    }
}

pub unsafe fn create(
    call: &Call<impl Real>,
    pool: *mut CUmemoryPool,
    properties: *const CUmemPoolProps,
) -> Result {
    call.forward()?;
    // SAFETY: the driver has just read the properties and written the handle.
    let (pool, properties) = unsafe { (*pool, &*properties) };
    let is_on_card = properties.allocType == CU_MEM_ALLOCATION_TYPE_PINNED
        && !matches!(
            properties.location.type_,
            CU_MEM_LOCATION_TYPE_HOST | CU_MEM_LOCATION_TYPE_HOST_NUMA
        );
    let is_plain = properties.location.type_ == CU_MEM_LOCATION_TYPE_DEVICE
        && properties.handleTypes == CU_MEM_HANDLE_TYPE_NONE
        && (
            properties.maxSize,
            properties.usage,
            properties.gpuDirectRDMACapable,
        ) == (0, 0, 0);
    let home = match (is_on_card, is_plain) {
        (true, true) => Home::Served(properties.location.id),
        (true, false) => Home::Card,
        (false, _) => Home::Elsewhere,
    };
    lock(&CREATED).insert(pool as Pool, home);
    Ok(())
}

pub fn destroy(call: &Call<impl Real>, pool: CUmemoryPool) -> Result {
    lock(&CREATED).remove(&(pool as Pool));
    paged::forget_pool(pool as Pool);
    trim(call)
}

pub fn trim(call: &Call<impl Real>) -> Result {
    paged::trim();
    call.forward()
}

pub unsafe fn set_access(
    call: &Call<impl Real>,
    pool: CUmemoryPool,
    access: *const CUmemAccessDesc,
    count: usize,
) -> Result {
    call.forward()?;
    // SAFETY: the driver has just read the array.
    let peers = driver::devices_granted(unsafe { super::listed(access, count) });
    match home_of(pool)? {
        Home::Served(owner) => paged::open_to_devices(owner, peers),
        _ => Ok(()),
    }
}

/// The driver's pool is nearly empty, so its figures get ours added.
pub unsafe fn attribute(
    call: &Call<impl Real>,
    pool: CUmemoryPool,
    attribute: CUmemPool_attribute,
    value: *mut c_void,
) -> Result {
    call.forward()?;
    let ours = match attribute {
        CU_MEMPOOL_ATTR_USED_MEM_CURRENT | CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => {
            paged::pool_usage(pool as Pool).now
        }
        CU_MEMPOOL_ATTR_USED_MEM_HIGH | CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => {
            paged::pool_usage(pool as Pool).peak
        }
        _ => return Ok(()),
    };
    // SAFETY: these four attributes are 64 bits wide, and the driver has just written the value.
    unsafe { *value.cast::<u64>() += ours };
    Ok(())
}

pub unsafe fn set_attribute(
    call: &Call<impl Real>,
    pool: CUmemoryPool,
    attribute: CUmemPool_attribute,
    value: *const c_void,
) -> Result {
    call.forward()?;
    match attribute {
        CU_MEMPOOL_ATTR_USED_MEM_HIGH | CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => {
            paged::reset_pool_peak(pool as Pool)
        }
        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => {
            // SAFETY: this attribute is 64 bits wide, and the driver has just read the value.
            paged::set_pool_threshold(pool as Pool, unsafe { *value.cast::<u64>() })
        }
        _ => {}
    }
    Ok(())
}
