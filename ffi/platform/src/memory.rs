//! The driver's virtual memory calls.

use cuda_sys_shim::cuda::*;

use crate::calls::{Result, insist, output};

/// Names physical memory, which something else owns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Memory(pub CUmemGenericAllocationHandle);

impl Memory {
    /// The caller owns it.
    pub fn create(bytes: u64, properties: &CUmemAllocationProp) -> Result<Self> {
        // SAFETY: the properties are a reference, and `output` supplies the other pointer.
        output(|handle| unsafe { cuMemCreate(handle, bytes as usize, properties, 0) }).map(Self)
    }

    /// The mapping is of no use until [`grant`].
    pub fn map(self, address: u64, bytes: u64) -> Result {
        // SAFETY: the driver refuses addresses that are not reserved, or are mapped already.
        unsafe { cuMemMap(address, bytes as usize, 0, self.0, 0) }.check()
    }

    /// Leaves nothing mapped if it fails.
    pub fn map_for(self, address: u64, bytes: u64, access: &[CUmemAccessDesc]) -> Result {
        self.map(address, bytes)?;
        grant(address, bytes, access).inspect_err(|_| _ = unmap(address, bytes))
    }

    /// Read and write access for whatever the memory belongs to: for a slot, the host.
    pub fn access_at_home(self) -> Result<CUmemAccessDesc> {
        // SAFETY: `output` supplies the only pointer.
        let properties =
            output(|it| unsafe { cuMemGetAllocationPropertiesFromHandle(it, self.0) })?;
        Ok(CUmemAccessDesc {
            location: properties.location,
            flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        })
    }

    /// Its owner gives it up.
    pub fn release(self) {
        // SAFETY: the driver checks the handle, and keeps the memory for as long as it is mapped.
        let _ = insist(|| unsafe { cuMemRelease(self.0) }.check());
    }
}

/// Makes mapped addresses usable.
pub fn grant(address: u64, bytes: u64, access: &[CUmemAccessDesc]) -> Result {
    // SAFETY: the array is a slice.
    unsafe { cuMemSetAccess(address, bytes as usize, access.as_ptr(), access.len()) }.check()
}

/// No queued work may touch the range: the driver does not wait for any.
pub fn unmap(address: u64, bytes: u64) -> Result {
    // SAFETY: these addresses are the GPU's, so no host memory is affected.
    insist(|| unsafe { cuMemUnmap(address, bytes as usize) }.check())
}
