//! One device: its budget, its addresses, and what backs each of its pages.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, OnceLock};

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashMap;
use ulms_core::arena::Arena;
use ulms_core::paging::{LEAST_SPARE_SLOTS, Pager, Touch, page_bytes_for, slots_for};
use ulms_settings::{Amount, Size};

use super::memory;
use super::moves::{Backing, Mapped};
use super::packing::Packer;
use super::tiers::Tiers;
use crate::driver::{self, Context, Result, device_attribute, output};
use crate::runtime::settings;
use crate::statistics::counters;

const MIB: u64 = 1 << 20;
/// Addresses for all devices. PyTorch's expandable segments reserve more than the card for each stream.
const MOST_ADDRESSES: u64 = 8 << 40;
/// Left to itself the driver puts a reservation this large near 1 TiB, where a pair of small integers
/// looks like an address. Here the upper half of an address is an unlikely number, and Linux maps nothing.
const PREFERRED_START: u64 = 0x6701 << 32;
/// What we make do with where the address space is limited.
const LEAST_ADDRESSES: u64 = 16 << 30;
/// No page is larger.
const ARENA_ALIGNMENT: u64 = 64 * MIB;

/// The reserved addresses, in equal shares by device ordinal.
struct Reservation {
    addresses: Range<u64>,
    share: u64,
}

static RESERVATION: OnceLock<Reservation> = OnceLock::new();

/// Read when paging is first near, so that it reflects what the program has taken for itself.
static HOST_LIMIT: LazyLock<u64> = LazyLock::new(|| settings().host_limit());

/// The device whose share holds `address`.
#[inline]
pub fn ordinal_at(address: u64) -> Option<CUdevice> {
    let Reservation { addresses, share } = RESERVATION.get()?;
    addresses
        .contains(&address)
        .then(|| ((address - addresses.start) >> share.trailing_zeros()) as CUdevice)
}

/// Those of all devices.
pub fn addresses() -> Range<u64> {
    RESERVATION.get().map_or(0..0, |it| it.addresses.clone())
}

#[inline]
pub fn owns(address: u64) -> bool {
    ordinal_at(address).is_some()
}

/// The caller holds the state's lock, so this happens once.
fn addresses_of(ordinal: CUdevice) -> Result<Range<u64>> {
    let Reservation { addresses, share } = match RESERVATION.get() {
        Some(reservation) => reservation,
        None => reserve().map(|reservation| RESERVATION.get_or_init(|| reservation))?,
    };
    let start = addresses.start + ordinal as u64 * share;
    Ok(start..start + share)
}

fn reserve() -> Result<Reservation> {
    // SAFETY: `output` supplies the only pointer.
    let count = output(|count| unsafe { cuDeviceGetCount(count) })? as u64;
    let mut share = MOST_ADDRESSES / count.next_power_of_two();
    loop {
        let bytes = (count * share) as usize;
        // SAFETY: `output` supplies the only pointer.
        match output(|start| unsafe {
            cuMemAddressReserve(start, bytes, ARENA_ALIGNMENT as usize, PREFERRED_START, 0)
        }) {
            Ok(start) => {
                return Ok(Reservation {
                    addresses: start..start + count * share,
                    share,
                });
            }
            Err(error) if share <= LEAST_ADDRESSES => return Err(error),
            Err(_) => share /= 2,
        }
    }
}

pub struct Device {
    pub page_bytes: u64,
    pub card_bytes: u64,
    pub budget: u64,
    /// Left free on the card for what the driver takes later: code, stacks and libraries' state.
    reserve: u64,
    /// The program's memory that stays with the driver. It comes out of the budget.
    pub unpaged_bytes: u64,
    /// Pages for handles that the program has created but not yet mapped.
    pub promised_pages: usize,
    pub arena: Arena,
    pub tiers: Tiers,
    /// Has no entry for a page with no memory, or one that is moving.
    pub backing: FxHashMap<u64, Backing>,
    /// Pages that no allocation needs, but that we still keep: while the job fits, mapped for the next
    /// allocation; while paging, until the pager lets go of them.
    pub spare: BTreeSet<u64>,
    /// The devices that may use this one's pages.
    pub access: Arc<[CUmemAccessDesc]>,
    /// Present only while paging.
    pub pager: Option<Pager>,
    pub packer: Packer,
    /// Some page has been used straight from its slot.
    pub has_mapped_slots: bool,
}

impl Device {
    /// Fails with what the driver lacks.
    pub fn open(ordinal: CUdevice, context: Context) -> std::result::Result<Self, &'static str> {
        if entry::cuFuncGetParamInfo.address().is_null()
            || entry::cuKernelGetParamInfo.address().is_null()
        {
            return Err("the driver is older than CUDA 12.4, and cannot describe kernel arguments");
        }
        if device_attribute(
            ordinal,
            CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        ) != Ok(1)
        {
            return Err("the driver has no virtual memory management for it");
        }
        let (free, total) = context
            .memory()
            .map_err(|_| "the driver does not report its memory")?;
        let reserve = (total / 32).max((total / 8).min(768 * MIB));
        let factor = settings()
            .gpu_memory_factor
            .map(|percent| total / 100 * u64::from(percent));
        let chosen = settings()
            .gpu_memory
            .map(|amount| Amount::of(amount, total))
            .or(factor);
        let budget = chosen.unwrap_or(free.saturating_sub(reserve)).min(total);
        let page_bytes = page_bytes_for(budget);

        let addresses = addresses_of(ordinal)
            .map_err(|_| "no address space could be reserved (see ulimit -v)")?;
        let aliases = addresses.end - (addresses.end - addresses.start) / 4;
        let tiers = Tiers::new(ordinal, page_bytes, aliases..addresses.end)
            .map_err(|_| "the driver cannot map host memory into it")?;
        log!(
            Info,
            "GPU {ordinal}: a budget of {}, in pages of {}, from {:#x}",
            Size(budget),
            Size(page_bytes),
            addresses.start
        );
        counters().budget_bytes.fetch_add(budget, Relaxed);
        Ok(Self {
            page_bytes,
            card_bytes: total,
            budget,
            reserve,
            unpaged_bytes: 0,
            promised_pages: 0,
            // The gap makes an address just before the first allocation ours too.
            arena: Arena::new(addresses.start + page_bytes..aliases, page_bytes),
            tiers,
            backing: FxHashMap::default(),
            spare: BTreeSet::new(),
            access: [driver::access_for(ordinal)].into(),
            pager: None,
            packer: Packer::default(),
            has_mapped_slots: false,
        })
    }

    pub fn pages_for(&self, bytes: u64) -> usize {
        bytes.div_ceil(self.page_bytes) as usize
    }

    /// `range`, widened to page boundaries.
    pub fn whole_pages(&self, range: &Range<u64>) -> Range<u64> {
        range.start - range.start % self.page_bytes..range.end.next_multiple_of(self.page_bytes)
    }

    pub fn needed_pages(&self) -> usize {
        self.arena.occupied_pages().len() + self.promised_pages
    }

    /// The frames that the budget allows.
    pub fn frame_limit(&self) -> usize {
        (self.budget.saturating_sub(self.unpaged_bytes) / self.page_bytes) as usize
    }

    pub fn usable_frames(&self) -> usize {
        self.tiers.card.frames().min(self.frame_limit())
    }

    /// The pages that can be had with no more pinning.
    pub fn room(&self) -> usize {
        (self.frame_limit() + self.tiers.host.slots().saturating_sub(LEAST_SPARE_SLOTS))
            .saturating_sub(self.needed_pages())
    }

    pub fn slot_limit(&self) -> usize {
        self.tiers.host.slots()
            + (HOST_LIMIT.saturating_sub(counters().host_bytes.load(Relaxed)) / self.page_bytes)
                as usize
    }

    /// Refuses what cannot fit even with all the host memory allowed, before any is taken.
    pub fn check_room_for(&self, pages: usize) -> Result {
        let beyond_budget =
            (self.needed_pages().saturating_add(pages)).saturating_sub(self.frame_limit());
        if beyond_budget == 0
            || beyond_budget <= self.slot_limit().saturating_sub(LEAST_SPARE_SLOTS)
        {
            return Ok(());
        }
        log!(
            Info,
            "out of memory: the host limit of {} is used up",
            Size(*HOST_LIMIT)
        );
        Err(CUDA_ERROR_OUT_OF_MEMORY)
    }

    /// The least that works, and enough to be fast.
    pub fn slots_wanted(&self) -> (usize, usize) {
        match slots_for(self.needed_pages(), self.usable_frames(), self.page_bytes) {
            (0, 0) => (0, 0),
            (required, wanted) => (required, wanted + self.most_buffers()),
        }
    }

    /// Gets memory for every needed page, so that running out shows now and never in a launch.
    pub fn stock_up(&mut self, context: Context) -> Result {
        self.check_room_for(0)?;
        let frames_wanted = (self.needed_pages() + self.spare.len()).min(self.frame_limit());
        if frames_wanted > self.tiers.card.frames() {
            // Other processes may have taken some of the card since the budget was set.
            let affordable = context.memory()?.0.saturating_sub(self.reserve) / self.page_bytes;
            self.tiers
                .card
                .add((frames_wanted - self.tiers.card.frames()).min(affordable as usize));
        }
        let (required, wanted) = self.slots_wanted();
        if wanted > self.tiers.host.slots() && required <= self.slot_limit() {
            let missing = wanted.min(self.slot_limit()) - self.tiers.host.slots();
            if missing > 0 {
                self.tiers.host.add(missing, context);
            }
        }
        self.announce_capacity();
        if self.tiers.host.slots() >= required {
            Ok(())
        } else {
            Err(CUDA_ERROR_OUT_OF_MEMORY)
        }
    }

    pub fn announce_capacity(&mut self) {
        let ((frames, copies), slots) = (self.share_for_pager(), self.tiers.host.slots());
        if let Some(pager) = &mut self.pager {
            pager.set_capacity(frames, slots);
            pager.set_copies_in_flight(copies);
        }
    }

    pub fn is_resident(&self, range: &Range<u64>) -> bool {
        let mut pages = self.arena.pages_of(range);
        (self.pager.as_ref()).is_none_or(|pager| pages.all(|page| pager.is_resident(page)))
    }

    /// Whether work on `touches`, which is ready, finds some of them in host memory.
    pub fn is_in_place(&self, touches: &[Touch]) -> bool {
        let is_on_host = |page| {
            self.backing
                .get(&page)
                .is_some_and(|backing| backing.mapped == Mapped::Slot)
        };
        self.has_mapped_slots
            && touches
                .iter()
                .flat_map(|touch| self.arena.pages_of(&touch.range))
                .any(is_on_host)
    }

    /// Maps frames under `pages`, which ascend, with no pager. False if there are too few.
    pub fn back_directly(&mut self, pages: &[u64]) -> Result<bool> {
        let limit = self.frame_limit();
        while self.tiers.card.free.len()
            < pages.len() + self.tiers.card.frames().saturating_sub(limit)
        {
            let Some(&page) = self.spare.last() else {
                return Ok(false);
            };
            self.strip(page)?;
        }
        self.tiers.card.shed(limit);
        let page_bytes = self.page_bytes;
        // Granting access is the slow part, and one call serves a whole run.
        let mapped = pages
            .chunk_by(|page, next| page + page_bytes == *next)
            .try_for_each(|run| {
                run.iter().try_for_each(|&page| self.map_free_frame(page))?;
                memory::grant(run[0], run.len() as u64 * page_bytes, &self.access)
            });
        if mapped.is_err() {
            pages.iter().for_each(|&page| _ = self.strip(page));
        }
        mapped.map(|()| true)
    }

    fn map_free_frame(&mut self, page: u64) -> Result {
        let free = &mut self.tiers.card.free;
        let frame = free.last().ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        frame.memory().map(page, self.page_bytes)?;
        let frame = free.pop();
        self.backing.insert(
            page,
            Backing {
                frame,
                slot: None,
                mapped: Mapped::Frame,
            },
        );
        Ok(())
    }

    /// Best done while the link is idle, since each mapping waits for it. A move makes up for a failure.
    pub fn map_aliases(&mut self) {
        let in_use = self.backing.values_mut().filter_map(|it| it.frame.as_mut());
        let mut frames = in_use.chain(&mut self.tiers.card.free);
        let _ = frames.try_for_each(|frame| frame.map_alias().map(drop));
    }

    /// Takes all memory from a page that nothing is using.
    pub fn strip(&mut self, page: u64) -> Result {
        if let Some(backing) = self.backing.get_mut(&page) {
            backing.show(Mapped::Nothing, page, self.page_bytes, &[])?;
            self.tiers.card.free.extend(backing.frame.take());
            self.tiers.host.free.extend(backing.slot.take());
            self.backing.remove(&page);
        }
        self.tiers.host.free.forget(page);
        self.spare.remove(&page);
        Ok(())
    }

    /// Strips the spare pages that the pager, if there is one, can let go of.
    pub fn strip_spares(&mut self) {
        for page in self.spare.clone() {
            let is_resident = self
                .backing
                .get(&page)
                .is_some_and(|backing| backing.frame.is_some());
            if self
                .pager
                .as_mut()
                .is_none_or(|pager| pager.remove_page(page))
                && self.strip(page).is_err()
                && let Some(pager) = self.pager.as_mut().filter(|_| is_resident)
            {
                pager.add_page(page, true);
            }
        }
    }

    /// Gives back to the driver whatever the allocations do not need. There must be no pager.
    pub fn shed(&mut self) {
        self.strip_spares();
        self.tiers.card.shed(self.needed_pages());
        self.tiers.host.shed(self.slots_wanted().1);
    }
}
