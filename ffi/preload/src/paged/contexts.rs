//! The contexts and devices that can reach our memory.

use cuda_sys_shim::cuda::*;
use ulms_core::paging::Pager;
use ulms_settings::Engine;

use super::device::Device;
use super::moves::Mapped;
use super::state::{State, lock};
use super::{memory, worker};
use crate::driver::{self, Context, RelaxedCapture, Result};
use crate::gate::GATE;
use crate::runtime::settings;

impl State {
    pub fn note_context(&mut self, context: Context) -> Result<CUdevice> {
        if let Some(&(_, device)) = self.contexts.iter().find(|(known, _)| *known == context) {
            return Ok(device);
        }
        let device = context.device()?;
        self.contexts.push((context, device));
        Ok(device)
    }
}

/// Whether the engine serves the context's device. The first call for a device finds out.
pub fn serves(context: Context) -> Result<bool> {
    if settings().engine != Engine::Paged {
        return Ok(false);
    }
    let mut state = lock();
    let ordinal = state.note_context(context)?;
    if !state.devices.contains_key(&ordinal) && !state.refused.contains(&ordinal) {
        let _relaxed = RelaxedCapture::begin();
        match Device::open(ordinal, context) {
            Ok(mut device) => {
                device.pager = GATE.is_paging().then(|| Pager::new(device.page_bytes));
                state.devices.insert(ordinal, device);
            }
            Err(cause) => {
                log!(Warn, "GPU {ordinal} runs without paging: {cause}");
                state.refused.push(ordinal);
            }
        }
    }
    Ok(state.devices.contains_key(&ordinal))
}

pub fn is_open_to(owner: CUdevice, peer: CUdevice) -> bool {
    lock()
        .device(owner)
        .is_ok_and(|device| device.access.iter().any(|entry| entry.location.id == peer))
}

pub fn open_to_context(owner: Context, peer: Context) -> Result {
    if !serves(owner)? {
        return Ok(());
    }
    let peer = lock().note_context(peer)?;
    open_to_devices(owner.device()?, [peer])
}

/// Lets `peers` use all of a device's pages, now and later. Access is never taken back.
pub fn open_to_devices(owner: CUdevice, peers: impl IntoIterator<Item = CUdevice>) -> Result {
    for peer in peers.into_iter().filter(|&peer| !is_open_to(owner, peer)) {
        let owning_context = Context::current()
            .ok()
            .filter(|context| context.device() == Ok(owner));
        owning_context.map(serves);
        let _relaxed = RelaxedCapture::begin();
        worker::while_paused(|_| {
            let mut state = lock();
            let Ok(device) = state.device(owner) else {
                return Ok(());
            };
            let access = [driver::access_for(peer)];
            let mut mapped = device
                .backing
                .iter()
                .filter(|(_, backing)| backing.mapped != Mapped::Nothing);
            mapped.try_for_each(|(&page, _)| memory::grant(page, device.page_bytes, &access))?;
            device.access = device.access.iter().copied().chain(access).collect();
            Result::Ok(())
        })?;
    }
    Ok(())
}

/// Makes a call that may end `context`, and that says whether it did.
pub fn around_end_of(context: Context, end: impl FnOnce() -> Result<bool>) -> Result<bool> {
    // Our streams and events may be in that context.
    worker::while_paused(|worker| {
        lock().close_batches(|lane| lane.context == context);
        if !end()? {
            return Ok(false);
        }
        let mut state = lock();
        worker.forget_context(context, &mut state);
        state.forget_packers(context);
        state.reclaim_all_of(context);
        state.free_all_of(context);
        state.remove_foreign_of(context);
        state.transitions.forget_context(context);
        state.fences.events.forget(context);
        state.scanners.retain(|scanner| scanner.context != context);
        state.contexts.retain(|(known, _)| *known != context);
        if !worker::is_exiting() {
            state.tidy();
        }
        state.wake_waiters();
        Ok(true)
    })
}
