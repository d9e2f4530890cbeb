//! The one address space that the host and all devices share.

mod allocation;
mod backing;
mod bus;
mod card;
mod managed;
mod pointer;
mod virtual_memory;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;
use std::rc::{Rc, Weak};

use cuda_sys_shim::cuda::*;

pub use allocation::GraphMemory;
use allocation::{Opened, Pool};
use backing::{Backing, Meter, Span};
pub use bus::{Actor, Author, Bus, Fault, Purpose};
use card::SharedCard;
use managed::Managed;
pub use pointer::Attribute;
pub use virtual_memory::GRANULARITY;
use virtual_memory::{Handle, Mapping};

use crate::Outcome;
use crate::handles::Table;
use crate::settings::Settings;

/// A context and its device.
#[derive(Clone, Copy, PartialEq)]
pub struct Owner {
    pub context: CUcontext,
    pub device: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Site {
    Host,
    Device(usize),
}

enum Kind {
    Device(Owner),
    Variable(Owner),
    /// Another process's allocation.
    Opened(Owner),
    Pinned(Owner),
    Registered(Owner),
    Managed(Owner),
    Pooled(CUmemoryPool),
    Mapped(Mapping),
}

/// A range of addresses with memory behind it.
struct Region {
    kind: Kind,
    backing: Rc<Backing>,
    /// Its own addresses, where the host may not use them and no reservation holds them.
    _addresses: Option<Span>,
    id: u64,
}

impl Region {
    fn owner(&self) -> Option<Owner> {
        match self.kind {
            Kind::Device(owner)
            | Kind::Variable(owner)
            | Kind::Opened(owner)
            | Kind::Pinned(owner)
            | Kind::Registered(owner)
            | Kind::Managed(owner) => Some(owner),
            Kind::Pooled(_) | Kind::Mapped(_) => None,
        }
    }
}

pub struct Memory {
    regions: BTreeMap<u64, Region>,
    regions_made: u64,
    reservations: BTreeMap<u64, Span>,
    /// Where the regions began that the program's kernels and fills have used.
    used_by_program: BTreeSet<u64>,
    handles: Table<c_void, Handle>,
    pools: Table<CUmemPoolHandle_st, Pool>,
    /// The linear memory behind each texture object.
    pub textures: Table<c_void, CUdeviceptr>,
    /// Pairs of a context and another whose allocations it may use.
    pub peers: BTreeSet<(CUcontext, CUcontext)>,
    graph_memory: Vec<(Weak<GraphMemory>, CUdeviceptr)>,
    devices: Vec<Rc<Meter>>,
    host: Rc<Meter>,
    first_node_peak: u64,
    opened: Vec<Opened>,
    managed: Managed,
}

impl Memory {
    pub fn new(settings: &Settings) -> Result<Self, String> {
        let meter = |device| {
            let join =
                |cards| SharedCard::join(cards, device).map_err(|it| format!("{cards:?}: {it}"));
            let shared = settings.cards.as_deref().map(join).transpose()?;
            Ok(Meter::new(settings.device_memory, shared))
        };
        Ok(Self {
            regions: BTreeMap::new(),
            regions_made: 0,
            reservations: BTreeMap::new(),
            used_by_program: BTreeSet::new(),
            handles: Table::new(11, CUDA_ERROR_INVALID_VALUE),
            pools: Table::new(12, CUDA_ERROR_INVALID_VALUE),
            textures: Table::new(13, CUDA_ERROR_INVALID_VALUE),
            peers: BTreeSet::new(),
            graph_memory: Vec::new(),
            devices: (0..settings.devices)
                .map(meter)
                .collect::<Result<_, String>>()?,
            host: Meter::new(settings.host_memory, None),
            first_node_peak: 0,
            opened: Vec::new(),
            managed: Managed::default(),
        })
    }

    /// The region that holds an address, and where it starts.
    fn region(&self, address: u64) -> Option<(u64, &Region)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address - start < region.backing.size).then_some((start, region))
    }

    fn reservation(&self, address: u64) -> Option<&Span> {
        let (start, span) = self.reservations.range(..=address).next_back()?;
        (address - start < span.size).then_some(span)
    }

    fn is_vacant(&self, start: u64, size: u64) -> bool {
        self.region(start).is_none() && self.regions.range(start..start + size).next().is_none()
    }

    fn insert(
        &mut self,
        start: u64,
        kind: Kind,
        backing: Rc<Backing>,
        addresses: Option<Span>,
    ) -> u64 {
        self.regions_made += 1;
        let region = Region {
            kind,
            backing,
            _addresses: addresses,
            id: self.regions_made,
        };
        self.regions.insert(start, region);
        start
    }

    pub fn remove(&mut self, start: u64) {
        self.opened.retain(|it| it.start != start);
        if let Some(Region {
            kind: Kind::Managed(_),
            backing,
            ..
        }) = self.regions.remove(&start)
        {
            self.managed.remove(start, backing.size);
        }
    }

    /// Memory that counts against the capacity of its site, and may push managed pages out.
    fn charged(&mut self, site: Site, size: u64) -> Outcome<Backing> {
        let Site::Device(device) = site else {
            return Backing::new(site, size, Some(&self.host));
        };
        let backing = Backing::new(site, size, Some(&self.devices[device]))?;
        self.managed.shrink_to(device, self.devices[device].free());
        Ok(backing)
    }

    pub fn knows(&self, address: u64) -> bool {
        self.region(address).is_some() || self.reservation(address).is_some()
    }

    /// Whether a range is within one allocation or one reservation.
    pub fn holds(&self, address: u64, size: u64) -> bool {
        let reserved = self.reservation(address).map(|span| span.start + span.size);
        let end = reserved.or(self
            .region(address)
            .map(|(start, it)| start + it.backing.size));
        end.is_some_and(|end| size <= end - address)
    }

    /// The starts of the regions that show the same memory as this one, itself included.
    fn views_of(&self, region: &Region) -> impl Iterator<Item = &u64> {
        let same = (self.regions.iter()).filter(|(_, it)| Rc::ptr_eq(&it.backing, &region.backing));
        same.map(|(start, _)| start)
    }

    /// Whether the address is the only one of some mapped host memory, as a pager keeps it.
    pub fn is_slot(&self, address: u64) -> bool {
        self.region(address).is_some_and(|(start, region)| {
            matches!(region.kind, Kind::Mapped(_))
                && region.backing.site == Site::Host
                && !self.used_by_program.contains(&start)
                && self.views_of(region).count() == 1
        })
    }

    pub fn is_pinned(&self, address: u64) -> bool {
        let kind = self.region(address).map(|(_, region)| &region.kind);
        matches!(kind, Some(Kind::Pinned(_) | Kind::Registered(_)))
    }

    /// Free and total bytes.
    pub fn info(&self, device: usize) -> (u64, u64) {
        let meter = &self.devices[device];
        (
            meter.free().saturating_sub(self.managed.resident(device)),
            meter.capacity,
        )
    }

    /// Mappings and pool allocations belong to no context, and stay.
    pub fn forget_context(&mut self, context: CUcontext) {
        let owned = |region: &Region| region.owner().is_some_and(|owner| owner.context == context);
        let regions = self.regions.iter().filter(|(_, region)| owned(region));
        for start in regions.map(|(&start, _)| start).collect::<Vec<_>>() {
            self.remove(start);
        }
        self.peers
            .retain(|&(from, to)| from != context && to != context);
    }

    pub fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let devices = || self.devices.iter();
        let counters = [
            ("live_device_bytes", devices().map(|it| it.used.get()).sum()),
            (
                "peak_device_bytes",
                devices().map(|it| it.peak.get()).max().unwrap_or(0),
            ),
            ("live_host_bytes", self.host.used.get()),
            ("peak_host_bytes", self.host.peak.get()),
            ("peak_first_node_bytes", self.first_node_peak),
            (
                "live_handles",
                self.handles.values().filter(|it| it.is_held()).count() as u64,
            ),
            (
                "live_rdma_bytes",
                self.bytes_where(|it| it.allocFlags.gpuDirectRDMACapable != 0),
            ),
            ("live_regions", self.regions.len() as u64),
            (
                "live_reserved_bytes",
                self.reservations.values().map(|span| span.size).sum(),
            ),
        ];
        counters.into_iter().chain(self.managed.counters())
    }
}
