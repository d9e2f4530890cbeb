//! The one reservation from which every device gets its addresses.

use std::ops::Range;
use std::sync::OnceLock;

use cuda_sys_shim::cuda::*;

use crate::driver::{Result, output};

/// Devices past these run without paging. One word has a bit for each.
pub const MOST_DEVICES: usize = 64;
/// Addresses for all devices. PyTorch's expandable segments reserve more than the card for each stream.
const MOST_ADDRESSES: u64 = 8 << 40;
/// Left to itself the driver puts a reservation this large near 1 TiB, where a pair of small integers
/// looks like an address. Here the upper half of an address is an unlikely number, and Linux maps nothing.
const PREFERRED_START: u64 = 0x6701 << 32;
/// What we make do with where the address space is limited.
const LEAST_ADDRESSES: u64 = 16 << 30;
/// No page is larger.
const ARENA_ALIGNMENT: u64 = 64 << 20;

/// The reserved addresses, in equal shares by device ordinal.
struct Reservation {
    addresses: Range<u64>,
    share: u64,
}

static RESERVATION: OnceLock<Reservation> = OnceLock::new();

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

/// Devices are opened one at a time, so the reservation is made once.
pub fn addresses_of(ordinal: CUdevice) -> Result<Range<u64>> {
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
