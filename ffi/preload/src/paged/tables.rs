//! The record of which memory holds addresses. Each GPU has its own, which no worker reads.

use std::sync::{LazyLock, Mutex, MutexGuard};

use cuda_sys_shim::cuda::CUdevice;
use ulms_core::epoch::enter;
use ulms_core::tables::Tables;

use super::addresses::{MOST_DEVICES, ordinal_at};
use super::foreign;
use crate::runtime::lock;

static TABLES: LazyLock<[Box<Mutex<Tables>>; MOST_DEVICES]> =
    LazyLock::new(|| std::array::from_fn(|_| Box::default()));

/// The device whose record covers `address`. Memory that we do not know holds no table.
#[inline]
pub fn device_at(address: u64) -> Option<CUdevice> {
    ordinal_at(address).or_else(|| Some(foreign::at(address, &enter())?.device))
}

/// Hold only one at a time, and only for a moment.
#[inline]
pub fn of(device: CUdevice) -> MutexGuard<'static, Tables> {
    lock(&TABLES[device as usize % MOST_DEVICES])
}

#[inline]
pub fn at(address: u64) -> Option<MutexGuard<'static, Tables>> {
    device_at(address).map(of)
}

pub fn forget_all() {
    (TABLES.iter()).for_each(|tables| *lock(tables) = Tables::default());
}
