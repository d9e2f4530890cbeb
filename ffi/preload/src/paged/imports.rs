//! The allocations of other processes that this one has open.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use cuda_sys_shim::cuda::*;

use super::foreign::Foreign;
use super::sockets::Name;
use super::{allocations, gpu, memory, registration};
use crate::driver::{self, Context, Result};
use crate::runtime::lock;

/// By the address that the program was given.
static IMPORTS: Mutex<BTreeMap<u64, Import>> = Mutex::new(BTreeMap::new());

/// An exporter, and its identifier for an allocation.
pub type Origin = (Name, u64);

/// Another process's frames, under addresses of their own.
pub struct Mapped {
    pub reserved: Range<u64>,
    pub allocation: Range<u64>,
}

struct Import {
    origin: Origin,
    reserved: Range<u64>,
    context: Context,
    device: CUdevice,
    /// The closes that are still due.
    users: usize,
}

impl Import {
    /// As without us, a peer that has no way to the memory's own card finds out when it tries.
    fn open_to(&self, access: CUmemAccessDesc) {
        let Range { start, end } = self.reserved;
        let _ = driver::insist(|| memory::grant(start, end - start, &[access]));
    }

    fn unmap(&self) -> Result {
        unreserve(&self.reserved, self.reserved.end - self.reserved.start)
    }
}

/// A context that has the allocation open already gets the same address. `map` runs under no lock,
/// since it waits for the exporter.
pub fn open(
    origin: Origin,
    context: Context,
    map: impl FnOnce(CUdevice) -> Result<Mapped>,
) -> Result<u64> {
    let reopen = |imports: &mut BTreeMap<u64, Import>| {
        let (&start, import) =
            (imports.iter_mut()).find(|(_, it)| (it.origin, it.context) == (origin, context))?;
        import.users += 1;
        Some(start)
    };
    if let Some(start) = reopen(&mut lock(&IMPORTS)) {
        return Ok(start);
    }
    let device = context.device()?;
    let Mapped {
        reserved,
        allocation,
    } = map(device)?;
    let (start, users) = (allocation.start, 1);
    let import = Import {
        origin,
        reserved,
        context,
        device,
        users,
    };
    registration::add_foreign(allocation, Foreign::Device, context);
    let mut imports = lock(&IMPORTS);
    if let Some(earlier) = reopen(&mut imports) {
        // Another thread was quicker.
        drop(imports);
        registration::remove_foreign(start);
        let _ = import.unmap();
        return Ok(earlier);
    }
    let granted = gpu::get(device).map_or(Vec::new(), |gpu| gpu.device.access());
    let peers = granted.into_iter().filter(|it| it.location.id != device);
    peers.for_each(|access| import.open_to(access));
    imports.insert(start, import);
    Ok(start)
}

/// A peer of a device may use what that device has imported too. Call it once the device is open to it.
pub fn open_to(owner: CUdevice, peer: CUdevice) {
    let imports = lock(&IMPORTS);
    let own = imports.values().filter(|it| it.device == owner);
    own.for_each(|it| it.open_to(driver::access_for(peer)));
}

/// `None` if the address is not that of an import of ours.
pub fn close(start: u64) -> Option<Result> {
    let device = lock(&IMPORTS).get(&start)?.device;
    Some(close_on(device, start))
}

fn close_on(device: CUdevice, start: u64) -> Result {
    let mut has_waited = false;
    loop {
        let mut imports = lock(&IMPORTS);
        let import = imports.get_mut(&start).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        if import.users > 1 {
            import.users -= 1;
            return Ok(());
        } else if has_waited {
            let import = imports.remove(&start).ok_or(CUDA_ERROR_INVALID_VALUE)?;
            drop(imports);
            registration::remove_foreign(start);
            return import.unmap();
        }
        let context = import.context;
        drop(imports);
        context.synchronize()?;
        gpu::get(device).map_or(Ok(()), allocations::wait_for_users_of)?;
        has_waited = true;
    }
}

/// Like the driver's, our imports end with their context.
pub fn forget_context(context: Context) {
    lock(&IMPORTS).retain(|_, import| import.context != context || import.unmap().is_err());
}

/// Frees a reservation whose first `mapped_bytes` are mapped.
pub fn unreserve(reserved: &Range<u64>, mapped_bytes: u64) -> Result {
    if mapped_bytes > 0 {
        memory::unmap(reserved.start, mapped_bytes)?;
    }
    // SAFETY: our own reservation, now empty.
    unsafe { cuMemAddressFree(reserved.start, (reserved.end - reserved.start) as usize) }.check()
}
