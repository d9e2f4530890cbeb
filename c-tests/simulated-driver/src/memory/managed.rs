//! Managed memory: where each page is, and what faults, prefetches, advice and discards do to that.
//!
//! The bytes never move; only the accounts do. A page is 2 MiB, or the rest of its allocation.
//! The least recently used one is evicted first. The host's own loads and stores are not seen.

use std::collections::BTreeMap;
use std::rc::Rc;

use cuda_sys_shim::cuda::*;

use super::backing::Backing;
use super::{Actor, GRANULARITY, Kind, Memory, Site};
use crate::driver::{Call, Driver};
use crate::settings::MAX_DEVICES;
use crate::work::Work;
use crate::{Outcome, valid};

#[derive(Default)]
struct Page {
    size: u64,
    /// `None` before the first use and after a discard: there is nothing to move.
    site: Option<Site>,
    /// Its key in its device's `by_age`.
    used_at: u64,
    /// A read-mostly page keeps its host copy until it is written.
    also_on_host: bool,
    read_mostly: bool,
    preferred: Option<Site>,
    accessed_by: [bool; MAX_DEVICES],
}

#[derive(Default)]
struct Residents {
    bytes: u64,
    by_age: BTreeMap<u64, CUdeviceptr>,
}

#[derive(Default)]
pub struct Managed {
    pages: BTreeMap<CUdeviceptr, Page>,
    devices: [Residents; MAX_DEVICES],
    uses: u64,
    faults: u64,
    bytes_in: u64,
    bytes_out: u64,
    evicted_bytes: u64,
    prefetched_bytes: u64,
    needless_prefetch_bytes: u64,
    discarded_bytes: u64,
}

impl Managed {
    pub fn resident(&self, device: usize) -> u64 {
        self.devices[device].bytes
    }

    pub fn counters(&self) -> [(&'static str, u64); 8] {
        [
            (
                "live_managed_bytes",
                self.pages.values().map(|page| page.size).sum(),
            ),
            ("managed_faults", self.faults),
            ("managed_bytes_in", self.bytes_in),
            ("managed_bytes_out", self.bytes_out),
            ("managed_evicted_bytes", self.evicted_bytes),
            ("managed_prefetched_bytes", self.prefetched_bytes),
            (
                "managed_needless_prefetch_bytes",
                self.needless_prefetch_bytes,
            ),
            ("managed_discarded_bytes", self.discarded_bytes),
        ]
    }

    fn pages_of(&self, address: u64, size: u64) -> Vec<CUdeviceptr> {
        let pages = self.pages.range(..address + size).rev();
        let overlapping = pages.take_while(|&(start, page)| start + page.size > address);
        let mut starts: Vec<_> = overlapping.map(|(&start, _)| start).collect();
        starts.reverse();
        starts
    }

    fn page(&mut self, start: CUdeviceptr) -> &mut Page {
        self.pages
            .get_mut(&start)
            .expect("the start of a live page")
    }

    /// Moves a page, or marks it as just used if it is there already.
    fn put(&mut self, start: CUdeviceptr, site: Option<Site>) {
        let page = self
            .pages
            .get_mut(&start)
            .expect("the start of a live page");
        if let Some(Site::Device(device)) = page.site {
            self.devices[device].bytes -= page.size;
            self.devices[device].by_age.remove(&page.used_at);
        }
        match (page.site, site) {
            (Some(Site::Device(_)), Some(Site::Host)) if !page.also_on_host => {
                self.bytes_out += page.size
            }
            (Some(from), Some(to @ Site::Device(_))) if from != to => {
                self.bytes_in += page.size;
                page.also_on_host = page.read_mostly && from == Site::Host;
            }
            (_, None) => page.also_on_host = false,
            _ => {}
        }
        self.uses += 1;
        (page.site, page.used_at) = (site, self.uses);
        if let Some(Site::Device(device)) = site {
            self.devices[device].bytes += page.size;
            self.devices[device].by_age.insert(self.uses, start);
        }
    }

    pub fn shrink_to(&mut self, device: usize, room: u64) {
        while self.devices[device].bytes > room {
            let oldest = *self.devices[device]
                .by_age
                .values()
                .next()
                .expect("resident bytes have a page");
            self.evicted_bytes += self.pages[&oldest].size;
            self.put(oldest, Some(Site::Host));
        }
    }

    pub fn remove(&mut self, address: u64, size: u64) {
        for start in self.pages_of(address, size) {
            self.put(start, None);
            self.pages.remove(&start);
        }
    }
}

impl Memory {
    pub fn managed_faults(&self) -> u64 {
        self.managed.faults
    }

    fn migrate(&mut self, start: CUdeviceptr, site: Site) {
        self.managed.put(start, Some(site));
        if let Site::Device(device) = site {
            self.managed.shrink_to(device, self.devices[device].free());
        }
    }

    /// A kernel faults on a page that is elsewhere. A copy goes to wherever the page is.
    pub(super) fn touch_managed(&mut self, address: u64, size: u64, actor: &Actor, writes: bool) {
        let device = actor.owner.device;
        let here = Site::Device(device);
        for start in self.managed.pages_of(address, size) {
            let page = self.managed.page(start);
            let site = match page.site {
                None if actor.is_copy => Site::Host,
                Some(site) if actor.is_copy || site == here => site,
                Some(site) if page.accessed_by[device] => site,
                _ => {
                    let stays = page.preferred == Some(Site::Host) && !page.read_mostly;
                    self.managed.faults += 1;
                    if stays { Site::Host } else { here }
                }
            };
            self.migrate(start, site);
            self.managed.page(start).also_on_host &= !writes;
        }
    }

    pub fn prefetch(&mut self, address: u64, size: u64, site: Site) {
        for start in self.managed.pages_of(address, size) {
            let page = &self.managed.pages[&start];
            if page.site == Some(site) {
                self.managed.needless_prefetch_bytes += page.size;
            } else {
                self.managed.prefetched_bytes += page.size;
            }
            self.migrate(start, site);
        }
    }

    /// The contents are lost for real, so that a discard of live data shows.
    pub fn discard(&mut self, address: u64, size: u64) {
        let Some((base, region)) = self
            .region(address)
            .filter(|_| self.is_managed(address, size))
        else {
            return;
        };
        region.backing.wipe(address - base, size);
        self.managed.discarded_bytes += size;
        for start in self.managed.pages_of(address, size) {
            if start >= address && start + self.managed.pages[&start].size <= address + size {
                self.managed.put(start, None);
            }
        }
    }

    fn is_managed(&self, address: u64, size: u64) -> bool {
        let region = self.region(address).map(|(_, region)| &region.kind);
        matches!(region, Some(Kind::Managed(_))) && size > 0 && self.holds(address, size)
    }
}

impl Driver {
    pub fn allocate_managed(&mut self, size: u64, flags: u32) -> Outcome<CUdeviceptr> {
        self.supports("managed-memory")?;
        let owner = self.allocating_context()?;
        valid(size > 0 && [CU_MEM_ATTACH_GLOBAL.0, CU_MEM_ATTACH_HOST.0].contains(&flags))?;
        let backing = Backing::new(Site::Device(owner.device), size, None)?;
        for offset in (0..size).step_by(GRANULARITY as usize) {
            let page = Page {
                size: GRANULARITY.min(size - offset),
                ..Page::default()
            };
            self.memory
                .managed
                .pages
                .insert(backing.bytes + offset, page);
        }
        Ok(self
            .memory
            .insert(backing.bytes, Kind::Managed(owner), Rc::new(backing), None))
    }

    /// Reads the device argument of the first versions of prefetch and advise.
    pub fn site_of_ordinal(&self, ordinal: CUdevice) -> Outcome<Site> {
        const CU_DEVICE_CPU: CUdevice = -1;
        if ordinal == CU_DEVICE_CPU {
            Ok(Site::Host)
        } else {
            self.device(ordinal).map(Site::Device)
        }
    }

    /// `site` is looked at only by advice that has one.
    pub fn advise(
        &mut self,
        address: u64,
        size: u64,
        advice: CUmem_advise,
        site: Outcome<Site>,
    ) -> Outcome {
        valid(self.memory.is_managed(address, size))?;
        for start in self.memory.managed.pages_of(address, size) {
            let page = self.memory.managed.page(start);
            match advice {
                CU_MEM_ADVISE_SET_READ_MOSTLY => page.read_mostly = true,
                CU_MEM_ADVISE_UNSET_READ_MOSTLY => {
                    (page.read_mostly, page.also_on_host) = (false, false)
                }
                CU_MEM_ADVISE_SET_PREFERRED_LOCATION => page.preferred = Some(site?),
                CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION => page.preferred = None,
                CU_MEM_ADVISE_SET_ACCESSED_BY | CU_MEM_ADVISE_UNSET_ACCESSED_BY => {
                    if let Site::Device(device) = site? {
                        page.accessed_by[device] = advice == CU_MEM_ADVISE_SET_ACCESSED_BY;
                    }
                }
                _ => return Err(CUDA_ERROR_INVALID_VALUE),
            }
        }
        Ok(())
    }
}

impl Call {
    pub fn prefetch_async(
        &mut self,
        address: u64,
        size: u64,
        site: Outcome<Site>,
        stream: CUstream,
    ) -> Outcome {
        let stream = self.uncaptured(stream)?;
        valid(self.memory.is_managed(address, size))?;
        self.submit(stream, Work::Prefetch(address, size, site?))
    }

    pub fn discard_async(
        &mut self,
        addresses: &[u64],
        sizes: &[usize],
        stream: CUstream,
    ) -> Outcome {
        let stream = self.uncaptured(stream)?;
        valid(!addresses.is_empty() && self.streams[&stream].role != crate::stream::Role::Legacy)?;
        let ranges = || {
            addresses
                .iter()
                .zip(sizes)
                .map(|(&address, &size)| (address, size as u64))
        };
        valid(ranges().all(|(address, size)| self.memory.is_managed(address, size)))?;
        for (address, size) in ranges() {
            self.report.remark += &format!(" range={address:x}+{size:x}");
            self.enqueue(stream, Work::Discard(address, size));
        }
        Ok(())
    }
}
