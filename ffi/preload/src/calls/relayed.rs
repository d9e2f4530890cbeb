//! The launches, copies and fills that can be relayed, because they are sure to be accepted and all
//! that they need can be kept. The others wait for the relay, and are then made as they came.

use std::ffi::c_void;
use std::hash::{Hash, Hasher};
use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHasher;

use super::call::{Call, Real};
use super::{launch, transfer};
use crate::arguments::Copied;
use crate::driver::{Function, Result, Stream};
use crate::gate::GATE;
use crate::kernels::{self, Kernel};
use crate::runtime::lock;
use crate::work::Transfer;
use crate::{batches, blocks, paged, relay};

/// The grid, a block, and the bytes of shared memory.
type Sizes = ([u32; 3], [u32; 3], u32);

/// An attribute whose value is a few integers.
struct Attribute(CUlaunchAttributeID, [u32; 3]);

impl Attribute {
    /// `None` for one that holds a handle or an address, or that limits the grid.
    fn of(attribute: &CUlaunchAttribute) -> Option<Self> {
        let bytes = match attribute.id {
            CU_LAUNCH_ATTRIBUTE_IGNORE => 0,
            CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP => 2,
            CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            | CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION => 12,
            CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            | CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
            | CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            | CU_LAUNCH_ATTRIBUTE_PRIORITY
            | CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN
            | CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT => 4,
            _ => return None,
        };
        let mut words = [0; 3];
        let (from, to) = (&raw const attribute.value, &raw mut words);
        // SAFETY: the program has written so many bytes of the union, and `words` has room for them.
        unsafe { from.cast::<u8>().copy_to(to.cast(), bytes) };
        let is_cooperative = attribute.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && words[0] != 0;
        (!is_cooperative).then_some(Self(attribute.id, words))
    }

    fn for_driver(&Self(id, [x, y, z]): &Self) -> CUlaunchAttribute {
        let mut attribute = CUlaunchAttribute {
            id,
            ..Default::default()
        };
        attribute.value.clusterDim = CUlaunchAttributeValue_union__bindgen_ty_1 { x, y, z };
        attribute
    }
}

/// A launch that needs nothing of the program's any more.
struct Launch {
    function: Function,
    kernel: Arc<Kernel>,
    sizes: Sizes,
    stream: Stream,
    /// `None` for the plain call.
    attributes: Option<Vec<Attribute>>,
    arguments: Copied,
    batches: [batches::Batch; 4],
}

impl Launch {
    fn shape(&self) -> u64 {
        let (mut hasher, (_, block, shared)) = (FxHasher::default(), self.sizes);
        let packed_bytes = self.arguments.packed_bytes();
        (self.function, self.stream, block, shared, packed_bytes).hash(&mut hasher);
        (self.attributes.iter().flatten()).for_each(|it| (it.0, it.1).hash(&mut hasher));
        hasher.finish()
    }

    fn make(&self) -> Result {
        let (function, stream) = (self.function.0, self.stream.0);
        let submit = |parameters, extra| {
            let call = Call::new(|| self.call_driver(parameters, extra), self.stream);
            // SAFETY: they are copies of what the program passed.
            unsafe { launch::kernel(&call, function, stream, parameters, extra) }
        };
        batches::within(self.batches, || self.arguments.pass(&self.kernel, submit))
    }

    fn call_driver(&self, parameters: *mut *mut c_void, extra: *mut *mut c_void) -> CUresult {
        let ([x, y, z], [width, height, depth], shared) = self.sizes;
        let (function, stream) = (self.function.0, self.stream.0);
        let Some(attributes) = &self.attributes else {
            // SAFETY: these are copies of what the program passed.
            return unsafe {
                cuLaunchKernel(
                    function, x, y, z, width, height, depth, shared, stream, parameters, extra,
                )
            };
        };
        let mut attributes = Vec::from_iter(attributes.iter().map(Attribute::for_driver));
        let config = CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: width,
            blockDimY: height,
            blockDimZ: depth,
            sharedMemBytes: shared,
            hStream: stream,
            attrs: attributes.first_mut().map_or(null_mut(), |it| it),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: the same.
        unsafe { cuLaunchKernelEx(&config, function, parameters, extra) }
    }
}

#[inline]
pub unsafe fn launch(
    call: &Call<impl Real>,
    function: CUfunction,
    sizes: Sizes,
    stream: CUstream,
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Result {
    // SAFETY: the program's arguments.
    unsafe { launch_with(call, function, (sizes, stream, None), parameters, extra) }
}

#[inline]
pub unsafe fn launch_configured(
    call: &Call<impl Real>,
    config: *const CUlaunchConfig,
    function: CUfunction,
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Result {
    // SAFETY: the program's arguments. The driver refuses a null configuration, as it does an empty one.
    unsafe {
        let config = config.as_ref().copied().unwrap_or_default();
        let grid = [config.gridDimX, config.gridDimY, config.gridDimZ];
        let block = [config.blockDimX, config.blockDimY, config.blockDimZ];
        let attributes = super::listed(config.attrs, config.numAttrs as usize);
        let sizes = (grid, block, config.sharedMemBytes);
        let how = (sizes, config.hStream, Some(attributes));
        launch_with(call, function, how, parameters, extra)
    }
}

#[inline]
unsafe fn launch_with(
    call: &Call<impl Real>,
    function: CUfunction,
    (sizes, stream, attributes): (Sizes, CUstream, Option<&[CUlaunchAttribute]>),
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Result {
    let keep = || {
        let kernel = kernels::known(function)?;
        if kernel.is_collective() {
            relay::forbid(format_args!("kernels of NCCL wait for other threads"));
        }
        relay::is_open_to(call.stream(stream)).then_some(())?;
        Some(Launch {
            function: Function(function),
            sizes,
            stream: call.stream(stream),
            attributes: match attributes {
                Some(all) => Some(all.iter().map(Attribute::of).collect::<Option<_>>()?),
                None => None,
            },
            // SAFETY: the program's arguments.
            arguments: unsafe { Copied::of(&kernel, parameters, extra) }?,
            batches: batches::current(),
            kernel,
        })
    };
    let on_trial = match GATE.is_paging().then(keep).flatten() {
        Some(kept) if lock(&kept.kernel.accepted).include(kept.shape(), sizes.0) => {
            relay::call(move || kept.make());
            return Ok(());
        }
        other => other,
    };
    relay::catch_up()?;
    // SAFETY: the program's arguments.
    unsafe { launch::kernel(call, function, stream, parameters, extra) }?;
    on_trial.inspect(|it| lock(&it.kernel.accepted).add(it.shape(), sizes.0));
    Ok(())
}

/// Whether these bytes lie in one allocation that pages.
fn is_paged(start: u64, bytes: usize) -> bool {
    let end = blocks::span(start, bytes).end;
    paged::owns(start) && blocks::allocation_at(start).is_some_and(|it| end <= it.range.end)
}

/// `again` is the same call, for any thread to make.
#[inline]
fn transfer_in_turn(
    call: &Call<impl Real>,
    stream: CUstream,
    is_sure: impl FnOnce() -> bool,
    describe: impl Fn() -> Transfer + Copy + Send + 'static,
    again: impl Fn(CUstream) -> CUresult + Copy + Send + 'static,
) -> Result {
    let stream = call.stream(stream);
    if relay::is_open_to(stream) && is_sure() {
        let stream = move || stream;
        let call = Call::new(move || again(stream().0), stream());
        relay::call(move || transfer::one(&call, stream().0, describe));
        return Ok(());
    }
    relay::catch_up().and_then(|()| transfer::one(call, stream.0, describe))
}

#[inline]
pub fn copy(call: &Call<impl Real>, to: u64, from: u64, bytes: usize, stream: CUstream) -> Result {
    let is_sure = || is_paged(to, bytes) && is_paged(from, bytes);
    let describe = move || Transfer::copy(to, from, bytes);
    // SAFETY: both ends are the program's, on the device.
    let again = move |stream| unsafe { cuMemcpyDtoDAsync_v2(to, from, bytes, stream) };
    transfer_in_turn(call, stream, is_sure, describe, again)
}

#[inline]
pub fn fill<T: Copy + Send + 'static>(
    call: &Call<impl Real>,
    fill: unsafe fn(u64, T, usize, CUstream) -> CUresult,
    to: u64,
    value: T,
    count: usize,
    stream: CUstream,
) -> Result {
    let width = size_of::<T>();
    let is_sure = || to.is_multiple_of(width as u64) && is_paged(to, count.saturating_mul(width));
    let describe = move || transfer::fill(to, 0, width, count, 1);
    // SAFETY: the range is the program's, on the device.
    let again = move |stream| unsafe { fill(to, value, count, stream) };
    transfer_in_turn(call, stream, is_sure, describe, again)
}
