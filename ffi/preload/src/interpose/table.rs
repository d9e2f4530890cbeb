//! Every driver function that we stand in for. Each row names all the variants that share a body.

use std::ptr::null_mut;

use cuda_sys_shim::cuda::{self, *};

use super::{Hook, export, get_proc_address, hooks, ordered, private_tables};
use crate::calls::memory::insistent;
use crate::calls::{
    context, event, foreign, graph, images, kernel_attributes, launch, memory, pointers, pool,
    relayed, sharing, stream, transfer, virtual_memory,
};
use crate::work::{Source, Transfer};

pub(super) static HOOKS: &[&[Hook]] = &[AT_ONCE, IN_TURN, ordered::HOOKS];

hooks! {
    // These see to their own order, or have no bearing on relayed calls.
    AT_ONCE waits: false,

    cuGetProcAddress => |call, name, found, ..| super::get_old_proc_address(HOOKS, call, name, found);
    cuGetProcAddress_v2 => |call, name, found, ..| get_proc_address(HOOKS, call, name, found);
    cuGetExportTable => |call, table, id| private_tables::get(call, table, id);

    cuCtxDestroy cuCtxDestroy_v2 => |call, target| context::destroy(call, target);
    cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2 => |call, device| context::release_primary(call, device);
    cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2 => |call, device| context::reset_primary(call, device);
    cuGreenCtxDestroy => |call, green| context::destroy_green(call, green);

    cuLaunchKernel cuLaunchKernel_ptsz => |call, kernel, x, y, z, width, height, depth, shared, on, parameters, extra|
        relayed::launch(call, kernel, ([x, y, z], [width, height, depth], shared), on, parameters, extra);
    cuLaunchKernelEx cuLaunchKernelEx_ptsz => |call, config, kernel, parameters, extra|
        relayed::launch_configured(call, config, kernel, parameters, extra);
    cuMemcpyAsync cuMemcpyAsync_ptsz cuMemcpyDtoDAsync_v2 cuMemcpyDtoDAsync_v2_ptsz
        => |call, to, from, bytes, on| relayed::copy(call, to, from, bytes, on);
    cuMemsetD8Async cuMemsetD8Async_ptsz => |call, to, value, count, on| relayed::fill(call, cuda::cuMemsetD8Async, to, value, count, on);
    cuMemsetD16Async cuMemsetD16Async_ptsz => |call, to, value, count, on| relayed::fill(call, cuda::cuMemsetD16Async, to, value, count, on);
    cuMemsetD32Async cuMemsetD32Async_ptsz => |call, to, value, count, on| relayed::fill(call, cuda::cuMemsetD32Async, to, value, count, on);

    cuEventRecord cuEventRecord_ptsz => |call, target, on| event::record(call, target, on, 0);
    cuEventRecordWithFlags cuEventRecordWithFlags_ptsz => |call, target, on, flags| event::record(call, target, on, flags);
    cuStreamWaitEvent cuStreamWaitEvent_ptsz => |call, on, target, flags| event::wait(call, on, target, flags);
    cuEventSynchronize => |call, _| event::synchronize(call);
    cuEventQuery cuEventElapsedTime cuEventElapsedTime_v2 => |call, ..| event::after_uses(call);
    cuEventDestroy cuEventDestroy_v2 => |call, target| event::destroy(call, target);
    cuIpcGetEventHandle cuIpcOpenEventHandle => |call, ..| event::share(call);

    cuLibraryGetModule cuLibraryGetKernel cuKernelGetFunction
        => |call, part, whole, ..| images::derive(&insistent(call), part.cast(), whole.cast());
    cuFuncSetAttribute => |call, kernel, name, value|
        kernel_attributes::set(call, value, |now| cuda::cuFuncGetAttribute(now, name, kernel));
    cuKernelSetAttribute => |call, name, value, kernel, device|
        kernel_attributes::set(call, value, |now| cuda::cuKernelGetAttribute(now, name, kernel, device));
    // Each of these may be the first use of a kernel, which loads it.
    cuFuncLoad cuFuncGetAttribute cuKernelGetAttribute cuOccupancyMaxActiveBlocksPerMultiprocessor
    cuOccupancyMaxPotentialBlockSize cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
    cuOccupancyMaxPotentialBlockSizeWithFlags cuOccupancyAvailableDynamicSMemPerBlock cuOccupancyMaxPotentialClusterSize
    cuOccupancyMaxActiveClusters cuModuleGetFunction => |call, ..| insistent(call).forward();
    cuStreamCreate cuStreamCreateWithPriority cuEventCreate => |call, ..| insistent(call).forward();

    cuPointerGetAttribute => |call, value, attribute, address| pointers::attribute(call, value, attribute, address);
    cuPointerGetAttributes => |call, count, attributes, values, address| pointers::attributes(call, count, attributes, values, address);
    cuMemGetAddressRange_v2 => |call, start, bytes, address| pointers::address_range(call, start, bytes, address);
}

hooks! {
    // These wait until the relay has caught up.
    IN_TURN waits: true,

    cuInit => |call, _| context::initialize(call).inspect(|()| ordered::find_all());

    cuDevicePrimaryCtxRetain cuCtxCreate_v2 cuCtxCreate_v3 cuCtxCreate_v4
        => |call, made, .., device| context::create(&insistent(call), made, device);
    cuCtxSynchronize cuCtxSynchronize_v2 => |call, ..| context::synchronize(call);
    cuCtxEnablePeerAccess => |call, peer, _| context::enable_peer_access(call, peer);

    cuStreamDestroy cuStreamDestroy_v2 => |call, on| stream::destroy(call, on);
    cuStreamSynchronize cuStreamSynchronize_ptsz => |call, on| stream::synchronize(call, on);
    cuStreamBeginCapture cuStreamBeginCapture_ptsz cuStreamBeginCapture_v2 cuStreamBeginCapture_v2_ptsz
    cuStreamBeginCaptureToGraph cuStreamBeginCaptureToGraph_ptsz cuStreamBeginRecaptureToGraph
    cuStreamBeginRecaptureToGraph_ptsz => |call, on, ..| stream::begin_capture(call, on);
    cuStreamEndCapture cuStreamEndCapture_ptsz => |call, on, graph| stream::end_capture(call, on, graph);
    cuLaunchHostFunc cuLaunchHostFunc_ptsz cuLaunchHostFunc_v2 cuLaunchHostFunc_v2_ptsz cuStreamAddCallback cuStreamAddCallback_ptsz
    cuWaitExternalSemaphoresAsync cuWaitExternalSemaphoresAsync_ptsz => |call, ..| stream::wait_for_host(call);

    cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary cuLibraryLoadData
        => |call, loaded, image, ..| images::load(&insistent(call), loaded, image);
    cuModuleLoad cuLibraryLoadFromFile => |call, loaded, path, ..| images::load_file(&insistent(call), loaded, path);
    cuModuleUnload cuLibraryUnload => |call, handle| images::unload(call, handle.cast());
    cuModuleGetGlobal_v2 cuLibraryGetGlobal cuLibraryGetManaged
        => |call, _, _, handle, name| images::get_variable(&insistent(call), handle.cast(), name);

    cuLaunchCooperativeKernel cuLaunchCooperativeKernel_ptsz => |call, kernel, .., on, parameters|
        launch::kernel(call, kernel, on, parameters, null_mut());
    cuLaunch cuLaunchGrid => |call, ..| launch::unbounded(call, null_mut());
    cuLaunchGridAsync cuMemBatchDecompressAsync cuMemBatchDecompressAsync_ptsz cuFabricCpyBatchAsync
    cuFabricCpyBatchAsync_ptsz => |call, .., on| launch::unbounded(call, on);
    cuLaunchCooperativeKernelMultiDevice => |call, launches, count, _| launch::on_several_devices(call, launches, count);

    cuMemcpy cuMemcpy_ptds cuMemcpyHtoD_v2 cuMemcpyHtoD_v2_ptds cuMemcpyDtoH_v2 cuMemcpyDtoH_v2_ptds
    cuMemcpyDtoD_v2 cuMemcpyDtoD_v2_ptds
        => |call, to, from, bytes| transfer::one(call, null_mut(), || Transfer::copy(to as _, from as _, bytes));
    cuMemcpyHtoDAsync_v2 cuMemcpyHtoDAsync_v2_ptsz cuMemcpyDtoHAsync_v2 cuMemcpyDtoHAsync_v2_ptsz
    cuMemcpyWithAttributesAsync cuMemcpyWithAttributesAsync_ptsz
        => |call, to, from, bytes, .., on| transfer::one(call, on, || Transfer::copy(to as _, from as _, bytes));
    cuMemcpyPeer cuMemcpyPeer_ptds
        => |call, to, _, from, _, bytes| transfer::one(call, null_mut(), || Transfer::copy(to, from, bytes));
    cuMemcpyPeerAsync cuMemcpyPeerAsync_ptsz
        => |call, to, _, from, _, bytes, on| transfer::one(call, on, || Transfer::copy(to, from, bytes));
    cuMemcpyAtoD_v2 cuMemcpyAtoD_v2_ptds
        => |call, to, _, _, bytes| transfer::one(call, null_mut(), || Transfer::new(to, bytes, Source::Unknown));
    cuMemcpyDtoA_v2 cuMemcpyDtoA_v2_ptds
        => |call, _, _, from, bytes| transfer::one(call, null_mut(), || Transfer::read(from, bytes));
    cuMemcpy2D_v2 cuMemcpy2D_v2_ptds cuMemcpy2DUnaligned_v2 cuMemcpy2DUnaligned_v2_ptds cuMemcpy3D_v2
    cuMemcpy3D_v2_ptds cuMemcpy3DPeer cuMemcpy3DPeer_ptds => |call, copy| transfer::listed(call, null_mut(), copy, 1);
    cuMemcpy2DAsync_v2 cuMemcpy2DAsync_v2_ptsz cuMemcpy3DAsync_v2 cuMemcpy3DAsync_v2_ptsz cuMemcpy3DPeerAsync
    cuMemcpy3DPeerAsync_ptsz cuMemcpy3DWithAttributesAsync cuMemcpy3DWithAttributesAsync_ptsz
        => |call, copy, .., on| transfer::listed(call, on, copy, 1);
    cuMemcpyBatchAsync cuMemcpyBatchAsync_ptsz cuMemcpyBatchAsync_v2 cuMemcpyBatchAsync_v2_ptsz
        => |call, to, from, sizes, count, .., on| transfer::batch(call, on, to, from, sizes, count);
    cuMemcpy3DBatchAsync cuMemcpy3DBatchAsync_ptsz cuMemcpy3DBatchAsync_v2 cuMemcpy3DBatchAsync_v2_ptsz
        => |call, count, copies, .., on| transfer::listed(call, on, copies, count);

    cuMemsetD8_v2 cuMemsetD8_v2_ptds cuMemsetD16_v2 cuMemsetD16_v2_ptds cuMemsetD32_v2 cuMemsetD32_v2_ptds
        => |call, to, value, count| transfer::one(call, null_mut(), || transfer::fill(to, 0, size_of_val(&value), count, 1));
    cuMemsetD2D8_v2 cuMemsetD2D8_v2_ptds cuMemsetD2D16_v2 cuMemsetD2D16_v2_ptds cuMemsetD2D32_v2 cuMemsetD2D32_v2_ptds
        => |call, to, pitch, value, width, height|
            transfer::one(call, null_mut(), || transfer::fill(to, pitch, size_of_val(&value), width, height));
    cuMemsetD2D8Async cuMemsetD2D8Async_ptsz cuMemsetD2D16Async cuMemsetD2D16Async_ptsz cuMemsetD2D32Async
    cuMemsetD2D32Async_ptsz => |call, to, pitch, value, width, height, on|
        transfer::one(call, on, || transfer::fill(to, pitch, size_of_val(&value), width, height));

    cuStreamWriteValue32 cuStreamWriteValue32_ptsz cuStreamWriteValue32_v2 cuStreamWriteValue32_v2_ptsz
    cuStreamWriteValue64 cuStreamWriteValue64_ptsz cuStreamWriteValue64_v2 cuStreamWriteValue64_v2_ptsz
        => |call, on, at, value, _| transfer::one(call, on, || transfer::write_value(at, size_of_val(&value)));
    cuStreamWaitValue32 cuStreamWaitValue32_ptsz cuStreamWaitValue32_v2 cuStreamWaitValue32_v2_ptsz
    cuStreamWaitValue64 cuStreamWaitValue64_ptsz cuStreamWaitValue64_v2 cuStreamWaitValue64_v2_ptsz
        => |call, on, at, value, _| stream::wait_for_value(call, on, at, size_of_val(&value));
    cuStreamBatchMemOp cuStreamBatchMemOp_ptsz cuStreamBatchMemOp_v2 cuStreamBatchMemOp_v2_ptsz
        => |call, on, count, operations, _| stream::use_values(call, on, operations, count);

    cuGraphAddMemcpyNode cuGraphAddMemsetNode => |call, _, _, _, _, node, _| graph::describe_node(call, node);
    cuGraphMemcpyNodeSetParams cuGraphMemsetNodeSetParams => |call, _, node| graph::describe_node(call, node);
    cuGraphAddNode cuGraphAddNode_v2 cuGraphAddNode_v3 cuGraphNodeSetParams cuGraphNodeSetParams_v2
        => |call, .., node| graph::describe_node(call, node);
    cuGraphInstantiate cuGraphInstantiate_v2 cuGraphInstantiateWithFlags cuGraphInstantiateWithParams
    cuGraphInstantiateWithParams_ptsz => |call, executable, from, ..| graph::instantiate(&insistent(call), executable, from);
    cuGraphExecUpdate cuGraphExecUpdate_v2 => |call, executable, from, ..| graph::update(call, executable, from);
    cuGraphExecKernelNodeSetParams => |call, executable, node, to|
        graph::set_node(call, executable, node, to, |own| cuGraphKernelNodeSetParams(own, to));
    cuGraphExecKernelNodeSetParams_v2 => |call, executable, node, to|
        graph::set_node(call, executable, node, to, |own| cuGraphKernelNodeSetParams_v2(own, to));
    cuGraphExecMemcpyNodeSetParams => |call, executable, node, to, _|
        graph::set_node(call, executable, node, to, |own| cuda::cuGraphMemcpyNodeSetParams(own, to));
    cuGraphExecMemsetNodeSetParams => |call, executable, node, to, _|
        graph::set_node(call, executable, node, to, |own| cuda::cuGraphMemsetNodeSetParams(own, to));
    cuGraphExecNodeSetParams => |call, executable, node, to|
        graph::set_node(call, executable, node, to, |own| cuda::cuGraphNodeSetParams(own, to));
    cuGraphExecHostNodeSetParams => |call, executable, node, to|
        graph::set_node(call, executable, node, to, |own| cuGraphHostNodeSetParams(own, to));
    cuGraphExecEventRecordNodeSetEvent => |call, executable, node, to|
        graph::set_node(call, executable, node, to, |own| cuGraphEventRecordNodeSetEvent(own, to));
    cuGraphExecEventWaitNodeSetEvent => |call, executable, node, to|
        graph::set_node(call, executable, node, to, |own| cuGraphEventWaitNodeSetEvent(own, to));
    cuGraphExecChildGraphNodeSetParams => |call, executable, node, to|
        graph::set_node(call, executable, node, to, |own| graph::set_child(own, to));
    cuGraphExecBatchMemOpNodeSetParams => |call, executable, node, to|
        graph::set_node(call, executable, node, to, |_| CUDA_ERROR_NOT_SUPPORTED);
    cuGraphNodeSetEnabled => |call, executable, node, is_enabled| graph::set_enabled(call, executable, node, is_enabled != 0);
    cuGraphLaunch cuGraphLaunch_ptsz => |call, executable, on| graph::launch(call, executable, on);
    cuGraphDestroy => |call, target| graph::destroy(call, target);
    cuGraphExecDestroy => |call, executable| graph::destroy_executable(call, executable);

    cuMemAlloc_v2 => |call, address, bytes| memory::allocate(call, address, bytes);
    cuMemAllocPitch_v2 => |call, address, pitch, width, height, element|
        memory::allocate_pitched(call, address, pitch, width, height, element);
    cuMemFree_v2 => |call, address| memory::free(call, address);
    cuMemAllocAsync cuMemAllocAsync_ptsz => |call, address, bytes, on| pool::allocate(call, address, bytes, None, on);
    cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz
        => |call, address, bytes, pool, on| pool::allocate(call, address, bytes, Some(pool), on);
    cuMemFreeAsync cuMemFreeAsync_ptsz => |call, address, on| pool::free(call, address, on);
    cuMemPoolCreate => |call, pool, properties| pool::create(call, pool, properties);
    cuMemPoolDestroy => |call, pool| pool::destroy(call, pool);
    cuMemPoolTrimTo => |call, ..| pool::trim(call);
    cuMemPoolSetAccess => |call, pool, access, count| pool::set_access(call, pool, access, count);
    cuMemPoolGetAttribute => |call, pool, attribute, value| pool::attribute(call, pool, attribute, value);
    cuMemPoolSetAttribute => |call, pool, attribute, value| pool::set_attribute(call, pool, attribute, value);
    cuMemAllocManaged => |call, address, bytes, _| foreign::allocate_managed(call, address, bytes);
    cuMemAllocHost_v2 cuMemHostAlloc => |call, address, bytes, ..| foreign::allocate_pinned(call, address, bytes);
    cuMemHostRegister_v2 => |call, address, bytes, flags| foreign::register_pinned(call, address, bytes, flags);
    cuMemFreeHost cuMemHostUnregister => |call, address| foreign::release_pinned(call, address);
    cuMemPoolImportPointer cuExternalMemoryGetMappedBuffer => |call, address, ..| foreign::import(call, address);
    cuArrayCreate_v2 cuArray3DCreate_v2 cuMipmappedArrayCreate cuCtxSetLimit cuFuncSetCacheConfig cuKernelSetCacheConfig
    cuGraphUpload cuGraphUpload_ptsz => |call, ..| insistent(call).forward();
    cuMemGetInfo_v2 => |call, free, total| memory::report(call, free, total);

    cuMemAddressReserve => |call, address, bytes, alignment, _, flags| virtual_memory::reserve(call, address, bytes, alignment, flags);
    cuMemAddressFree => |call, address, bytes| virtual_memory::unreserve(call, address, bytes);
    cuMemCreate => |call, handle, bytes, properties, flags| virtual_memory::create(call, handle, bytes, properties, flags);
    cuMemRelease => |call, handle| virtual_memory::release(call, handle);
    cuMemMap => |_call, address, bytes, offset, handle, flags| virtual_memory::map(address, bytes, offset, handle, flags);
    cuMemUnmap => |call, address, bytes| virtual_memory::unmap(call, address, bytes);
    cuMemSetAccess => |call, address, bytes, access, count| virtual_memory::set_access(call, address, bytes, access, count);
    cuMemGetAccess => |call, flags, location, address| virtual_memory::get_access(call, flags, location, address);
    cuMemRetainAllocationHandle => |call, handle, address| virtual_memory::retain(call, handle, address);
    cuMemGetAllocationPropertiesFromHandle => |call, properties, handle| virtual_memory::properties(call, properties, handle);
    cuMemExportToShareableHandle => |_call, exported, handle, kind, flags|
        virtual_memory::with_real(handle, |real| cuda::cuMemExportToShareableHandle(exported, real, kind, flags));
    cuMulticastBindMem => |_call, group, at, handle, offset, bytes, flags|
        virtual_memory::with_real(handle, |real| cuda::cuMulticastBindMem(group, at, real, offset, bytes, flags));
    cuMulticastBindMem_v2 => |_call, group, device, at, handle, offset, bytes, flags|
        virtual_memory::with_real(handle, |real| cuda::cuMulticastBindMem_v2(group, device, at, real, offset, bytes, flags));
    cuLogicalEndpointBindMem => |_call, endpoint, device, at, handle, offset, bytes, flags|
        virtual_memory::with_real(handle, |real| cuda::cuLogicalEndpointBindMem(endpoint, device, at, real, offset, bytes, flags));

    cuPointerSetAttribute => |call, _, _, address| sharing::prepare_for_other_devices(call, address);
    cuMemGetHandleForAddressRange => |call, _, address, bytes, ..| sharing::register(call, address, bytes);
    cuMulticastBindAddr cuMulticastBindAddr_v2 cuLogicalEndpointBindAddr
        => |call, .., address, bytes, _| sharing::register(call, address as _, bytes as _);
    cuTexObjectCreate => |call, texture, resource, ..| sharing::create_texture(call, texture, resource);
    cuTexObjectDestroy => |call, texture| sharing::destroy_texture(call, texture);
    cuTexRefSetAddress_v2 => |call, _, _, address, bytes| sharing::register(call, address, bytes);
    cuTexRefSetAddress2D_v3 => |call, _, shape, address, pitch|
        sharing::register(call, address, shape.as_ref().map_or(0, |shape| shape.Height.saturating_mul(pitch)));
    cuIpcGetMemHandle => |call, handle, address| sharing::export(call, handle, address);
    cuIpcOpenMemHandle cuIpcOpenMemHandle_v2 => |call, address, handle, _| sharing::import(call, address, &handle);
    cuIpcCloseMemHandle => |call, address| sharing::close_import(call, address);
}
