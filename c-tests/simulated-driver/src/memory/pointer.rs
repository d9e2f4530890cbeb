//! Questions about an address.

use cuda_sys_shim::cuda::*;

use super::{Kind, Memory, Site};
use crate::Outcome;

/// An attribute's value, in the width that the caller's variable has.
pub enum Attribute {
    Narrow(u32),
    Wide(u64),
}

impl Memory {
    /// For mapped memory, the one mapping that holds the address.
    pub fn address_range(&self, address: u64) -> Outcome<(u64, usize)> {
        let (start, region) = self.region(address).ok_or(CUDA_ERROR_NOT_FOUND)?;
        Ok((start, region.backing.size as usize))
    }

    pub fn is_mapped(&self, address: u64) -> bool {
        self.region(address).is_some()
    }

    /// Zero for an address with no memory behind it.
    pub fn attribute(&self, attribute: CUpointer_attribute, address: u64) -> Outcome<Attribute> {
        let value = self.attribute_value(attribute, address).unwrap_or(0);
        match attribute {
            CU_POINTER_ATTRIBUTE_CONTEXT
            | CU_POINTER_ATTRIBUTE_DEVICE_POINTER
            | CU_POINTER_ATTRIBUTE_HOST_POINTER
            | CU_POINTER_ATTRIBUTE_BUFFER_ID
            | CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
            | CU_POINTER_ATTRIBUTE_RANGE_SIZE
            | CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES
            | CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => Ok(Attribute::Wide(value)),
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE
            | CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
            | CU_POINTER_ATTRIBUTE_IS_MANAGED
            | CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            | CU_POINTER_ATTRIBUTE_MAPPED
            | CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => {
                Ok(Attribute::Narrow(value as u32))
            }
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }

    fn attribute_value(&self, attribute: CUpointer_attribute, address: u64) -> Option<u64> {
        let (start, region) = self.region(address)?;
        let reservation = self.reservation(address);
        Some(match (attribute, &region.kind, region.backing.site) {
            (CU_POINTER_ATTRIBUTE_CONTEXT, ..) => region.owner()?.context as u64,
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, _, Site::Host) => CU_MEMORYTYPE_HOST.0.into(),
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, ..) => CU_MEMORYTYPE_DEVICE.0.into(),
            (CU_POINTER_ATTRIBUTE_DEVICE_POINTER, ..) => address,
            (CU_POINTER_ATTRIBUTE_HOST_POINTER, Kind::Mapped(it), _) => {
                it.host_access.then_some(address)?
            }
            (CU_POINTER_ATTRIBUTE_HOST_POINTER, ..) => {
                (region.backing.bytes == start).then_some(address)?
            }
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, ..) => region.id,
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, _, Site::Device(device)) => device as u64,
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, ..) => region.owner()?.device as u64,
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, ..) => reservation.map_or(start, |it| it.start),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, ..) => {
                reservation.map_or(region.backing.size, |it| it.size)
            }
            (CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, Kind::Pooled(pool), _) => *pool as u64,
            (CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, Kind::Mapped(it), _) => {
                self.mapped_properties(it).requestedHandleTypes.0.into()
            }
            (CU_POINTER_ATTRIBUTE_MAPPED, ..)
            | (CU_POINTER_ATTRIBUTE_IS_MANAGED, Kind::Managed(_), _)
            | (CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, Kind::Device(_), _) => 1,
            _ => 0,
        })
    }
}
