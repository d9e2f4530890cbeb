//! Reservations, physical handles, and mappings of one into the other. None of it waits for work.

use std::fs::File;
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::rc::{Rc, Weak};

use cuda_sys_shim::cuda::*;

use super::backing::{Backing, HOST_PAGE, Span};
use super::{Actor, Kind, Memory, Purpose, Region, Site};
use crate::driver::Driver;
use crate::settings::MAX_DEVICES;
use crate::{Outcome, require, valid};

pub const GRANULARITY: u64 = 2 << 20;

type HandleValue = CUmemGenericAllocationHandle;

/// Stays in its table while it is mapped, so that it can be retained again.
pub struct Handle {
    backing: Weak<Backing>,
    /// One for each release that is still due.
    holds: Vec<Rc<Backing>>,
    properties: CUmemAllocationProp,
}

impl Handle {
    pub fn is_held(&self) -> bool {
        !self.holds.is_empty()
    }
}

#[derive(Clone, Copy)]
struct Grant {
    since: u64,
    flags: CUmemAccess_flags,
}

pub struct Mapping {
    handle: HandleValue,
    devices: [Option<Grant>; MAX_DEVICES],
    pub host_access: bool,
}

impl Mapping {
    pub fn permit(&self, actor: &Actor, writes: bool) -> Result<(), &'static str> {
        // The driver stages a copy through any device that has access.
        let staged = self
            .devices
            .iter()
            .flatten()
            .next()
            .filter(|_| actor.is_copy);
        match self.devices[actor.owner.device].as_ref().or(staged) {
            None if actor.purpose == Purpose::Unseen => Err("is not mapped"),
            None => Err("this device has no access to"),
            Some(grant) if grant.since > actor.queued_at && actor.purpose != Purpose::Unseen => {
                Err("is moving: it was mapped after the work was queued")
            }
            Some(grant) if writes && grant.flags == CU_MEM_ACCESS_FLAGS_PROT_READ => {
                Err("is read-only")
            }
            Some(_) => Ok(()),
        }
    }
}

impl Memory {
    pub fn free_addresses(&mut self, start: u64, size: u64) -> Outcome {
        valid(
            self.reservations
                .get(&start)
                .is_some_and(|span| span.size == size),
        )?;
        valid(self.is_vacant(start, size))?;
        self.reservations.remove(&start);
        Ok(())
    }

    fn add_handle(&mut self, backing: Backing, properties: CUmemAllocationProp) -> HandleValue {
        let backing = Rc::new(backing);
        let handle = Handle {
            backing: Rc::downgrade(&backing),
            holds: vec![backing],
            properties,
        };
        self.handles.add(handle) as HandleValue
    }

    fn held(&self, handle: HandleValue) -> Outcome<(&Rc<Backing>, CUmemAllocationProp)> {
        let handle = self.handles.find(handle as _)?;
        Ok((
            handle.holds.first().ok_or(CUDA_ERROR_INVALID_VALUE)?,
            handle.properties,
        ))
    }

    pub fn handle_properties(&self, handle: HandleValue) -> Outcome<CUmemAllocationProp> {
        Ok(self.held(handle)?.1)
    }

    pub(super) fn mapped_properties(&self, mapping: &Mapping) -> CUmemAllocationProp {
        self.handles[&(mapping.handle as _)].properties
    }

    /// The memory of the handles whose properties are chosen.
    pub(super) fn bytes_where(&self, is_chosen: impl Fn(&CUmemAllocationProp) -> bool) -> u64 {
        let chosen = self.handles.values().filter(|it| is_chosen(&it.properties));
        chosen
            .filter_map(|it| Some(it.backing.upgrade()?.size))
            .sum()
    }

    fn forget_if_unused(&mut self, handle: HandleValue) {
        if self.handles[&(handle as _)].backing.strong_count() == 0 {
            self.handles.remove(&(handle as _));
        }
    }

    pub fn release_handle(&mut self, handle: HandleValue) -> Outcome {
        valid(self.handles.find_mut(handle as _)?.holds.pop().is_some())?;
        self.forget_if_unused(handle);
        Ok(())
    }

    fn mapping(&self, address: u64) -> Outcome<(&Mapping, &Rc<Backing>)> {
        match self.region(address) {
            Some((
                _,
                Region {
                    kind: Kind::Mapped(mapping),
                    backing,
                    ..
                },
            )) => Ok((mapping, backing)),
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }

    pub fn retain_handle(&mut self, address: u64) -> Outcome<HandleValue> {
        let (handle, backing) = self
            .mapping(address)
            .map(|(it, backing)| (it.handle, Rc::clone(backing)))?;
        self.handles.find_mut(handle as _)?.holds.push(backing);
        Ok(handle)
    }

    pub fn export(&self, handle: HandleValue, kind: CUmemAllocationHandleType) -> Outcome<RawFd> {
        let (backing, properties) = self.held(handle)?;
        valid(
            kind == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
                && properties.requestedHandleTypes == kind,
        )?;
        let file = backing
            .file()?
            .try_clone()
            .map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)?;
        Ok(file.into_raw_fd())
    }

    pub fn import(&mut self, descriptor: OwnedFd) -> Outcome<HandleValue> {
        let backing = Backing::import(File::from(descriptor))?;
        let properties = CUmemAllocationProp {
            type_: CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            location: match backing.site {
                Site::Device(id) => CUmemLocation {
                    type_: CU_MEM_LOCATION_TYPE_DEVICE,
                    id: id as i32,
                },
                Site::Host => CUmemLocation {
                    type_: CU_MEM_LOCATION_TYPE_HOST_NUMA,
                    id: 0,
                },
            },
            ..Default::default()
        };
        Ok(self.add_handle(backing, properties))
    }

    pub fn map(&mut self, start: u64, size: u64, offset: usize, handle: HandleValue) -> Outcome {
        let backing = Rc::clone(self.held(handle)?.0);
        valid(start.is_multiple_of(GRANULARITY) && size.is_multiple_of(GRANULARITY) && size > 0)?;
        require(
            offset == 0 && size == backing.size,
            CUDA_ERROR_NOT_SUPPORTED,
        )?;
        valid(
            self.reservation(start).is_some()
                && self.holds(start, size)
                && self.is_vacant(start, size),
        )?;
        let mapping = Mapping {
            handle,
            devices: [None; MAX_DEVICES],
            host_access: false,
        };
        self.insert(start, Kind::Mapped(mapping), backing, None);
        Ok(())
    }

    /// The starts of the mappings that make up exactly this range.
    fn whole_mappings(&self, start: u64, size: u64) -> Outcome<Vec<u64>> {
        let (mut starts, mut next) = (Vec::new(), start);
        while next - start < size {
            valid(self.regions.contains_key(&next))?;
            starts.push(next);
            next += self.mapping(next)?.1.size;
        }
        valid(size > 0 && next - start == size).map(|()| starts)
    }

    fn mapping_mut(&mut self, start: u64) -> Outcome<&mut Mapping> {
        match self.regions.get_mut(&start) {
            Some(Region {
                kind: Kind::Mapped(mapping),
                ..
            }) => Ok(mapping),
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }

    fn set_host_access(&mut self, start: u64, allowed: bool) -> Outcome {
        let (mapping, backing) = self.mapping(start)?;
        if mapping.host_access != allowed {
            let file = allowed.then(|| backing.file()).transpose()?;
            let reservation = self.reservation(start).ok_or(CUDA_ERROR_INVALID_VALUE)?;
            reservation.show(start, backing.size, file)?;
            self.mapping_mut(start)?.host_access = allowed;
        }
        Ok(())
    }

    pub fn unmap(&mut self, start: u64, size: u64) -> Outcome {
        for start in self.whole_mappings(start, size)? {
            self.set_host_access(start, false)?;
            let handle = self.mapping(start)?.0.handle;
            self.remove(start);
            self.forget_if_unused(handle);
        }
        Ok(())
    }
}

impl Driver {
    pub fn site(&self, location: CUmemLocation) -> Outcome<Site> {
        match location.type_ {
            CU_MEM_LOCATION_TYPE_DEVICE => self.device(location.id).map(Site::Device),
            CU_MEM_LOCATION_TYPE_HOST
            | CU_MEM_LOCATION_TYPE_HOST_NUMA
            | CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT => Ok(Site::Host),
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }

    pub fn reserve_addresses(
        &mut self,
        size: u64,
        alignment: u64,
        hint: u64,
    ) -> Outcome<CUdeviceptr> {
        self.supports("virtual-memory")?;
        // The header asks only for whole host pages, but real drivers refuse less than this.
        valid(size > 0 && size.is_multiple_of(GRANULARITY) && hint.is_multiple_of(HOST_PAGE))?;
        valid(alignment == 0 || alignment.is_power_of_two())?;
        let span = Span::reserve(size, alignment.max(GRANULARITY), hint)?;
        let start = span.start;
        self.memory.reservations.insert(start, span);
        Ok(start)
    }

    /// Where memory with these properties would be.
    pub fn physical_site(&self, properties: &CUmemAllocationProp) -> Outcome<Site> {
        self.supports("virtual-memory")?;
        valid(properties.type_ == CU_MEM_ALLOCATION_TYPE_PINNED)?;
        match properties.requestedHandleTypes {
            CU_MEM_HANDLE_TYPE_NONE => {}
            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR => self.supports("export")?,
            _ => return Err(CUDA_ERROR_NOT_SUPPORTED),
        }
        let site = self.site(properties.location)?;
        let CUmemLocation { type_, id } = properties.location;
        if type_ == CU_MEM_LOCATION_TYPE_HOST {
            let is_private = properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE;
            valid(self.settings.version >= 13000 && is_private)?;
            self.supports("plain-host")?;
        } else if site == Site::Host {
            valid(
                type_ == CU_MEM_LOCATION_TYPE_HOST_NUMA && (0..self.settings.nodes()).contains(&id),
            )?;
            self.supports("host-numa")?;
        }
        Ok(site)
    }

    pub fn create_handle(
        &mut self,
        size: u64,
        properties: CUmemAllocationProp,
    ) -> Outcome<HandleValue> {
        let site = self.physical_site(&properties)?;
        valid(size > 0 && size.is_multiple_of(GRANULARITY))?;
        let CUmemLocation { type_, id } = properties.location;
        let uses = [
            ("host-numa", type_ == CU_MEM_LOCATION_TYPE_HOST_NUMA),
            ("plain-host", type_ == CU_MEM_LOCATION_TYPE_HOST),
            (
                "export",
                properties.requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE,
            ),
        ];
        valid(
            !uses
                .iter()
                .any(|&(feature, is_used)| is_used && self.settings.refuses(feature)),
        )?;
        let node = self.settings.node_memory.get(id as usize);
        if let Some(&capacity) = node.filter(|_| type_ == CU_MEM_LOCATION_TYPE_HOST_NUMA) {
            let used = size
                + self
                    .memory
                    .bytes_where(|it| (it.location.type_, it.location.id) == (type_, id));
            require(used <= capacity, CUDA_ERROR_OUT_OF_MEMORY)?;
            if id == 0 {
                self.memory.first_node_peak = self.memory.first_node_peak.max(used);
            }
        }
        let backing = self.memory.charged(site, size)?;
        Ok(self.memory.add_handle(backing, properties))
    }

    pub fn set_access(&mut self, start: u64, size: u64, grants: &[CUmemAccessDesc]) -> Outcome {
        valid(!grants.is_empty())?;
        let now = self.now;
        for start in self.memory.whole_mappings(start, size)? {
            let properties = self.memory.mapped_properties(self.memory.mapping(start)?.0);
            // WSL creates and maps such memory, and fails only here.
            let is_refused =
                properties.allocFlags.gpuDirectRDMACapable != 0 && self.settings.refuses("rdma");
            require(!is_refused, CUDA_ERROR_UNKNOWN)?;
            for &CUmemAccessDesc { location, flags } in grants {
                let allowed = flags != CU_MEM_ACCESS_FLAGS_PROT_NONE;
                match (self.site(location)?, self.memory.mapping(start)?.1.site) {
                    (Site::Host, Site::Host) => self.memory.set_host_access(start, allowed)?,
                    (Site::Host, Site::Device(_)) => return Err(CUDA_ERROR_NOT_SUPPORTED),
                    (Site::Device(device), home) => {
                        let near = [Site::Host, Site::Device(device)].contains(&home);
                        require(
                            near || self.settings.has("peer-access"),
                            CUDA_ERROR_INVALID_DEVICE,
                        )?;
                        let grant = &mut self.memory.mapping_mut(start)?.devices[device];
                        let since = grant.map_or(now, |grant| grant.since);
                        *grant = allowed.then_some(Grant { since, flags });
                    }
                }
            }
        }
        Ok(())
    }

    pub fn access_flags(
        &self,
        location: CUmemLocation,
        address: u64,
    ) -> Outcome<CUmemAccess_flags> {
        let mapping = self.memory.mapping(address)?.0;
        let flags = match self.site(location)? {
            Site::Device(device) => mapping.devices[device].map(|grant| grant.flags),
            Site::Host => mapping
                .host_access
                .then_some(CU_MEM_ACCESS_FLAGS_PROT_READWRITE),
        };
        Ok(flags.unwrap_or(CU_MEM_ACCESS_FLAGS_PROT_NONE))
    }
}
