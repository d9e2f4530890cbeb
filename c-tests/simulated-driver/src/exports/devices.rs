//! Devices and contexts.

use cuda_sys_shim::cuda::*;

use super::{give, offer, offer_both, padded};
use crate::{device, valid};

exports! {
    cuInit 2000 => |c, flags| c.initialize(flags);
    cuDriverGetVersion 2020 => |c, output| give(output, || Ok(c.settings.version));

    cuDeviceGet 2000 => |c, output, ordinal| give(output, || c.device(ordinal).map(|_| ordinal));
    cuDeviceGetCount 2000 => |c, output| give(output, || Ok(c.settings.devices as i32));
    cuDeviceGetName 2000 => |c, output, size, ordinal| {
        c.device(ordinal).and(valid(size > 0))?;
        let mut name = padded(device::NAME, size as usize).enumerate();
        name.try_for_each(|(index, letter)| give(output.add(index), || Ok(letter)))
    };
    cuDeviceGetUuid_v2 11040 => |c, output, ordinal| {
        give(output, || c.uuid(ordinal))
    };
    cuDeviceTotalMem_v2 3020 => |c, output, ordinal| {
        give(output, || Ok(c.memory.info(c.device(ordinal)?).1 as usize))
    };
    cuDeviceGetAttribute 2000 => |c, output, which, ordinal| {
        give(output, || c.device_attribute(which, ordinal))
    };
    cuDeviceCanAccessPeer 4000 => |c, output, ordinal, peer| {
        give(output, || c.can_access_peer(ordinal, peer).map(i32::from))
    };

    cuDevicePrimaryCtxRetain 7000 => |c, output, ordinal| give(output, || c.retain_primary(ordinal));
    cuDevicePrimaryCtxRelease 7000 => |c, ordinal| c.release_primary(ordinal);
    cuDevicePrimaryCtxRelease_v2 11000 => |c, ordinal| c.release_primary(ordinal);
    cuDevicePrimaryCtxReset 7000 => |c, ordinal| c.reset_primary(ordinal);
    cuDevicePrimaryCtxReset_v2 11000 => |c, ordinal| c.reset_primary(ordinal);
    cuDevicePrimaryCtxGetState 7000 => |c, ordinal, flags, active| {
        offer_both(flags, active, (0, c.primary_is_active(ordinal)?.into()))
    };

    cuCtxCreate_v2 3020 => |c, output, _, ordinal| give(output, || c.create_context(ordinal));
    cuCtxCreate_v3 11040 => |c, output, _, _, _, ordinal| give(output, || c.create_context(ordinal));
    cuCtxCreate_v4 12050 => |c, output, _, _, ordinal| give(output, || c.create_context(ordinal));
    cuCtxDestroy 2000 => |c, context| c.destroy_context(context);
    cuCtxDestroy_v2 4000 => |c, context| c.destroy_context(context);
    cuCtxPushCurrent_v2 4000 => |c, context| c.push_context(context);
    cuCtxPopCurrent_v2 4000 => |c, output| offer(output, c.pop_context()?);
    cuCtxSetCurrent 4000 => |c, context| c.set_context(context);
    cuCtxGetCurrent 4000 => |c, output| give(output, || Ok(c.top_context()));
    cuCtxGetDevice 2000 => |c, output| {
        let context = c.top_context();
        give(output, || Ok(c.owner(context)?.device as CUdevice))
    };
    cuCtxGetApiVersion 3020 => |c, context, output| {
        let context = if context.is_null() { c.top_context() } else { context };
        give(output, || c.owner(context).map(|_| 3020))
    };
    cuCtxSetLimit 3010 => |c, limit, _| {
        valid(limit.0 == 0)?;
        c.current().and_then(|owner| c.grow_stacks(owner))
    };
    cuCtxSynchronize 2000 => |c| c.synchronize_context();
    cuCtxRecordEvent 12050 => |c, context, event| c.record_context_event(context, event);
    cuCtxEnablePeerAccess 4000 => |c, peer, flags| {
        valid(flags == 0)?;
        c.set_peer_access(peer, true)
    };
    cuCtxDisablePeerAccess 4000 => |c, peer| c.set_peer_access(peer, false);
}
