//! The one reservation from which every device gets its addresses.
//!
//! Each device begins with a share, and takes more from the rest as it needs them. A process that
//! sees eight GPUs often uses one.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use cuda_sys_shim::cuda::*;
use ulms_core::arena::Arena;

use crate::driver::{Result, output};

/// Devices past these run without paging. One word has a bit for each.
pub const MOST_DEVICES: usize = 64;
/// Addresses for all devices. PyTorch's expandable segments reserve more than the card for each stream.
const USUAL_ADDRESSES: u64 = 8 << 40;
/// Left to itself the driver puts a reservation this large near 1 TiB, where a pair of small integers
/// looks like an address. Here the upper half of an address is an unlikely number, and Linux maps nothing.
const USUAL_START: u64 = 0x6701 << 32;
/// More devices than this get twice the addresses, for which there is room only below the program.
const FEW_DEVICES: u64 = 4;
const LARGE_START: u64 = 0x4301 << 32;
/// What we make do with for each device where the address space is limited.
const LEAST_ADDRESSES: u64 = 16 << 30;
/// No page is larger.
const ARENA_ALIGNMENT: u64 = 64 << 20;
const MOST_LOTS: usize = 2048;

/// The reserved addresses, in equal lots.
struct Reservation {
    addresses: Range<u64>,
    lot_bytes: u64,
    /// What each device begins with, in the order of their ordinals.
    share: u64,
    /// The first address that is no device's. Relaxed: it only shares out the lots.
    unclaimed: AtomicU64,
}

static RESERVATION: OnceLock<Reservation> = OnceLock::new();
/// For each lot, one more than its device's ordinal, or zero. Relaxed: the program orders an
/// allocation before its use.
static OWNERS: [AtomicU8; MOST_LOTS] = [const { AtomicU8::new(0) }; MOST_LOTS];

/// The device whose lot holds `address`.
#[inline]
pub fn ordinal_at(address: u64) -> Option<CUdevice> {
    let owner = OWNERS.get(RESERVATION.get()?.lot_at(address))?;
    owner.load(Relaxed).checked_sub(1).map(CUdevice::from)
}

/// Those of all devices.
pub fn addresses() -> Range<u64> {
    RESERVATION.get().map_or(0..0, |it| it.addresses.clone())
}

#[inline]
pub fn owns(address: u64) -> bool {
    ordinal_at(address).is_some()
}

/// What a device begins with. Devices are opened one at a time, so the reservation is made once.
pub fn share_of(ordinal: CUdevice) -> Result<Range<u64>> {
    let reservation = match RESERVATION.get() {
        Some(reservation) => reservation,
        None => reserve().map(|reservation| RESERVATION.get_or_init(|| reservation))?,
    };
    let start = reservation.addresses.start + ordinal as u64 * reservation.share;
    Ok(reservation.give(start..start + reservation.share, ordinal))
}

/// All that a device has by now, ascending.
pub fn ranges_of(ordinal: CUdevice) -> Vec<Range<u64>> {
    let lot_bytes = RESERVATION.get().map_or(1, |it| it.lot_bytes);
    let lots = addresses().step_by(lot_bytes as usize);
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for start in lots.filter(|&start| ordinal_at(start) == Some(ordinal)) {
        match ranges.last_mut().filter(|last| last.end == start) {
            Some(last) => last.end += lot_bytes,
            None => ranges.push(start..start + lot_bytes),
        }
    }
    ranges
}

/// Gives a device's arena more addresses if it may have no good place for `bytes`, and any are left.
pub fn widen(arena: &mut Arena, ordinal: CUdevice, bytes: u64) -> &mut Arena {
    let wanted = Arena::roomy_length(bytes).saturating_add(3 * ARENA_ALIGNMENT);
    if arena.longest_hole() < wanted
        && let Some(lots) = RESERVATION.get().and_then(|it| it.claim(wanted, ordinal))
    {
        // The gap keeps a pointer to the end of another device's allocation out of ours.
        let follows_own = ordinal_at(lots.start - 1) == Some(ordinal);
        arena.release(lots.start + if follows_own { 0 } else { ARENA_ALIGNMENT }..lots.end);
    }
    arena
}

impl Reservation {
    /// Past the last lot for an address that is not reserved.
    #[inline]
    fn lot_at(&self, address: u64) -> usize {
        (address.wrapping_sub(self.addresses.start) >> self.lot_bytes.trailing_zeros()) as usize
    }

    fn claim(&self, bytes: u64, ordinal: CUdevice) -> Option<Range<u64>> {
        let bytes = bytes.checked_next_multiple_of(self.lot_bytes)?;
        let take = |start: u64| {
            start
                .checked_add(bytes)
                .filter(|&end| end <= self.addresses.end)
        };
        let start = self.unclaimed.fetch_update(Relaxed, Relaxed, take).ok()?;
        Some(self.give(start..start + bytes, ordinal))
    }

    fn give(&self, lots: Range<u64>, ordinal: CUdevice) -> Range<u64> {
        let owners = &OWNERS[self.lot_at(lots.start)..self.lot_at(lots.end)];
        (owners.iter()).for_each(|it| it.store(ordinal as u8 + 1, Relaxed));
        lots
    }
}

fn reserve() -> Result<Reservation> {
    // SAFETY: `output` supplies the only pointer.
    let count = output(|count| unsafe { cuDeviceGetCount(count) })? as u64;
    let count = count.min(MOST_DEVICES as u64).next_power_of_two();
    let large = (count > FEW_DEVICES).then(reserve_large).flatten();
    let addresses = large.map_or_else(|| reserve_usual(count), Ok)?;
    let bytes = addresses.end - addresses.start;
    let lot_bytes = (bytes / MOST_LOTS as u64).max(ARENA_ALIGNMENT);
    // A lone device has all, and the more there are, the more is kept for those that need it.
    let share = (bytes / count / count).max(lot_bytes);
    Ok(Reservation {
        unclaimed: AtomicU64::new(addresses.start + count * share),
        addresses,
        lot_bytes,
        share,
    })
}

fn reserve_large() -> Option<Range<u64>> {
    let addresses = reserve_near(LARGE_START, 2 * USUAL_ADDRESSES).ok()?;
    if addresses.start != LARGE_START {
        // SAFETY: our own reservation, which is empty.
        unsafe { cuMemAddressFree(addresses.start, (addresses.end - addresses.start) as usize) };
        return None;
    }
    Some(addresses)
}

fn reserve_usual(count: u64) -> Result<Range<u64>> {
    let mut bytes = USUAL_ADDRESSES;
    loop {
        match reserve_near(USUAL_START, bytes) {
            Err(_) if bytes > count * LEAST_ADDRESSES => bytes /= 2,
            outcome => return outcome,
        }
    }
}

fn reserve_near(hint: u64, bytes: u64) -> Result<Range<u64>> {
    // SAFETY: `output` supplies the only pointer.
    output(|start| unsafe {
        cuMemAddressReserve(start, bytes as usize, ARENA_ALIGNMENT as usize, hint, 0)
    })
    .map(|start| start..start + bytes)
}
