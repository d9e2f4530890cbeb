//! Opaque handles. They point at nothing, and each kind has its own range of values.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::ptr;

use cuda_sys_shim::cuda::CUresult;

use crate::Outcome;

const STRIDE: usize = 16;

pub struct Table<Opaque, T> {
    entries: BTreeMap<*mut Opaque, T>,
    first: usize,
    next: usize,
    unknown: CUresult,
}

impl<Opaque, T> Table<Opaque, T> {
    /// `kind` is different for each table, and `unknown` is the error for a handle not in it.
    pub fn new(kind: usize, unknown: CUresult) -> Self {
        let first = kind << 36;
        Self {
            entries: BTreeMap::new(),
            first,
            next: first,
            unknown,
        }
    }

    pub fn add(&mut self, value: T) -> *mut Opaque {
        let handle = ptr::without_provenance_mut(self.next);
        self.next += STRIDE;
        self.entries.insert(handle, value);
        handle
    }

    /// Hands out the latest removed handles again, as a heap does, to catch stale caches.
    pub fn recycle(&mut self) {
        let last = self.entries.keys().next_back();
        self.next = last.map_or(self.first, |handle| handle.addr() + STRIDE);
    }

    pub fn find(&self, handle: *mut Opaque) -> Outcome<&T> {
        self.entries.get(&handle).ok_or(self.unknown)
    }

    pub fn find_mut(&mut self, handle: *mut Opaque) -> Outcome<&mut T> {
        self.entries.get_mut(&handle).ok_or(self.unknown)
    }

    pub fn take(&mut self, handle: *mut Opaque) -> Outcome<T> {
        self.entries.remove(&handle).ok_or(self.unknown)
    }

    pub fn handle_where(&self, wanted: impl Fn(&T) -> bool) -> Option<*mut Opaque> {
        let mut entries = self.entries.iter();
        entries
            .find(|(_, value)| wanted(value))
            .map(|(&handle, _)| handle)
    }
}

impl<Opaque, T> Deref for Table<Opaque, T> {
    type Target = BTreeMap<*mut Opaque, T>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl<Opaque, T> DerefMut for Table<Opaque, T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.entries
    }
}
