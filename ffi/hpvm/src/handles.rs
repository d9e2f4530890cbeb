//! The handles that C holds, on the core's lock-free block map.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
// Relaxed throughout: the counter hands out distinct numbers, and the map publishes the values.
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ulms_core::block_map::BlockMap;
use ulms_core::epoch::enter;

use crate::{Error, Result};

/// Values that C names by a number which is never used again, so a stale one is caught.
pub(crate) struct Handles<T> {
    /// The map drops a removed value some time later, so callers first release what it holds.
    values: BlockMap<Arc<T>>,
    noun: &'static str,
    first: usize,
    next: AtomicUsize,
}

impl<T: Send + Sync + 'static> Handles<T> {
    /// Each `kind` has its own numbers, so that a handle of another kind is caught too.
    pub(crate) const fn new(noun: &'static str, kind: usize) -> Self {
        Self {
            values: BlockMap::new(),
            noun,
            first: kind << 48,
            next: AtomicUsize::new(kind << 48),
        }
    }

    pub(crate) fn add(&self, value: T) -> *mut c_void {
        let number = self.next.fetch_add(1, Relaxed);
        let key = number as u64;
        self.values.insert(key..key, Arc::new(value), &enter());
        ptr::without_provenance_mut(number)
    }

    /// The value is shared, not borrowed: a caller that waits must not hold up reclamation.
    pub(crate) fn get(&self, handle: *mut c_void) -> Result<Arc<T>> {
        self.get_unless_removed(handle)?
            .ok_or_else(|| self.released())
    }

    pub(crate) fn get_unless_removed(&self, handle: *mut c_void) -> Result<Option<Arc<T>>> {
        let value =
            (self.values.get(handle.addr() as u64, &enter())).map(|it| Arc::clone(it.value()));
        if value.is_some() || (self.first..self.next.load(Relaxed)).contains(&handle.addr()) {
            Ok(value)
        } else if handle.is_null() {
            Err(Error::null(self.noun))
        } else {
            Err(Error::new(format!("{handle:p} is not a {}", self.noun)))
        }
    }

    pub(crate) fn remove(&self, handle: *mut c_void) {
        self.values.remove(handle.addr() as u64, &enter());
    }

    pub(crate) fn released(&self) -> Error {
        Error::new(format!("the {} has been released", self.noun))
    }
}
