//! Where one tracked object's current data is. `loom-tests/tests/hpvm_residence.rs` checks this
//! file as it stands.
//!
//! Each object has its own lock, held across a transfer, so threads that want the same object
//! cause one transfer and threads that want different ones never meet. A [`Hint`] lets the usual
//! request, for an object that is on the host already, skip both the map and the lock.

use crate::lock;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{Mutex, MutexGuard};

/// Zero, or the address of an object that is tracked and on the host. An address is written and
/// withdrawn only under its object's lock. Objects may share a hint and displace each other.
pub(crate) struct Hint(pub(crate) AtomicUsize);

impl Hint {
    #[inline]
    pub(crate) fn vouches_for(&self, address: usize) -> bool {
        // Acquire: pairs with the Release in `vouch_for`, so the downloaded bytes are visible.
        address != 0 && self.0.load(Acquire) == address
    }

    pub(crate) fn vouch_for(&self, address: usize) {
        // Release: pairs with the Acquire in `vouches_for`.
        self.0.store(address, Release);
    }

    pub(crate) fn withdraw(&self) {
        // Relaxed: nothing is published, and a request that the program orders after this call
        // cannot read an older value.
        self.0.store(0, Relaxed);
    }
}

enum Place<C> {
    Host,
    Device(C),
    /// Other threads and kernel handles may still hold the object.
    Untracked,
}

/// A tracked object, whose copy on the device is a `C`.
pub(crate) struct Residence<C> {
    pub(crate) address: usize,
    /// The size it was tracked with. Bindings and requests bring their own.
    pub(crate) size: usize,
    hint: &'static Hint,
    place: Mutex<Place<C>>,
}

/// An object that is tracked, and that no other thread can move.
pub(crate) struct Held<'a, C> {
    pub(crate) object: &'a Residence<C>,
    place: MutexGuard<'a, Place<C>>,
}

impl<C> Residence<C> {
    pub(crate) fn on_host(address: usize, size: usize, hint: &'static Hint) -> Self {
        Self {
            address,
            size,
            hint,
            place: Mutex::new(Place::Host),
        }
    }

    /// Waits for any transfer or kernel that is using the object. `None` if it has been untracked.
    pub(crate) fn hold(&self) -> Option<Held<'_, C>> {
        let place = lock(&self.place);
        let tracked = !matches!(*place, Place::Untracked);
        tracked.then_some(Held {
            object: self,
            place,
        })
    }
}

impl<C> Held<'_, C> {
    /// Downloads the device copy, if there is one, and drops it: a request does not say whether
    /// the host is going to write.
    pub(crate) fn bring_to_host<E>(
        &mut self,
        download: impl FnOnce(&C) -> Result<(), E>,
    ) -> Result<(), E> {
        if let Place::Device(copy) = &*self.place {
            download(copy)?;
            *self.place = Place::Host;
        }
        self.object.hint.vouch_for(self.object.address);
        Ok(())
    }

    /// Returns the device copy, which `upload` makes if there is none.
    pub(crate) fn bring_to_device<E>(
        &mut self,
        upload: impl FnOnce() -> Result<C, E>,
    ) -> Result<&mut C, E> {
        if let Place::Host = *self.place {
            self.object.hint.withdraw();
            *self.place = Place::Device(upload()?);
        }
        match &mut *self.place {
            Place::Device(copy) => Ok(copy),
            _ => unreachable!("a held object is tracked"),
        }
    }

    /// Drops the device copy with no download.
    pub(crate) fn untrack(mut self) {
        self.object.hint.withdraw();
        *self.place = Place::Untracked;
    }
}
