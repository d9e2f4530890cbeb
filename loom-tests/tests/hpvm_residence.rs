//! HPVM's "one transfer for each object", on the runtime's own source file.

#![cfg(loom)]

use loom::cell::UnsafeCell;
use loom::sync::{self, Arc, atomic::AtomicUsize};
use ulms_loom_tests::{explore, lock, spawn_with};

#[allow(dead_code)]
#[path = "../../ffi/hpvm/src/memory/residence.rs"]
mod residence;
use residence::{Hint, Residence};

loom::lazy_static! {
    static ref HINT: Hint = Hint(AtomicUsize::new(0));
}

/// Loom reports any two accesses to a cell that the runtime leaves unordered.
struct Object {
    residence: Residence<u32>,
    host: UnsafeCell<u32>,
    transfers: UnsafeCell<u32>,
}

impl Object {
    fn new(address: usize) -> Arc<Self> {
        Arc::new(Self {
            residence: Residence::on_host(address, 4, &HINT),
            host: UnsafeCell::new(0),
            transfers: UnsafeCell::new(0),
        })
    }

    fn transfer(&self, copy: impl FnOnce(&mut u32)) -> Result<(), ()> {
        // SAFETY: loom checks these accesses.
        self.transfers.with_mut(|count| unsafe { *count += 1 });
        // SAFETY: as above.
        self.host.with_mut(|host| copy(unsafe { &mut *host }));
        Ok(())
    }

    /// What the host reads after a request, or `None` if the object is not tracked.
    fn request(&self) -> Option<u32> {
        let download = |device: &u32| self.transfer(|host| *host = *device);
        self.request_with(download)?;
        // SAFETY: loom checks this access.
        Some(self.host.with(|host| unsafe { *host }))
    }

    fn request_with(&self, download: impl FnOnce(&u32) -> Result<(), ()>) -> Option<()> {
        if !HINT.vouches_for(self.residence.address) {
            self.residence.hold()?.bring_to_host(download).unwrap();
        }
        Some(())
    }

    fn add_on_device(&self, amount: u32) {
        let mut device = 0;
        let upload = || self.transfer(|host| device = *host).map(|()| device);
        *self
            .residence
            .hold()
            .unwrap()
            .bring_to_device(upload)
            .unwrap() += amount;
    }

    fn transfers(&self) -> u32 {
        // SAFETY: loom checks this access.
        self.transfers.with(|count| unsafe { *count })
    }
}

#[test]
fn racing_requests_download_once_and_all_see_the_data() {
    explore(3, || {
        let object = Object::new(8);
        object.add_on_device(7);
        let others = [(); 2].map(|()| spawn_with(&object, Object::request));
        assert_eq!(object.request(), Some(7));
        assert_eq!(others.map(|other| other.join().unwrap()), [Some(7); 2]);
        assert_eq!(object.transfers(), 2);
    });
}

#[test]
fn racing_kernels_upload_once_and_withdraw_the_hint() {
    explore(3, || {
        let object = Object::new(8);
        object.request();
        let other = spawn_with(&object, |object| object.add_on_device(1));
        object.add_on_device(2);
        other.join().unwrap();
        assert_eq!((object.request(), object.transfers()), (Some(3), 2));
    });
}

#[test]
fn a_request_that_races_a_kernel_leaves_no_stale_hint() {
    explore(3, || {
        let object = Object::new(8);
        let other = spawn_with(&object, |object| {
            object.request_with(|device| object.transfer(|host| *host = *device))
        });
        object.add_on_device(5);
        other.join().unwrap();
        assert_eq!((object.request(), object.transfers()), (Some(5), 2));
    });
}

#[test]
fn a_request_that_races_an_untrack_leaves_no_stale_hint() {
    explore(3, || {
        let object = Object::new(8);
        object.add_on_device(5);
        let other = spawn_with(&object, Object::request);
        object.residence.hold().unwrap().untrack();
        assert!(matches!(other.join().unwrap(), None | Some(5)));
        assert_eq!(object.request(), None);
    });
}

/// The other thread does not read the hint: after such a read, loom forgets the order of the first
/// thread's own stores, and lets it read one that it has itself overwritten.
#[test]
fn objects_that_share_a_hint_keep_their_own_data() {
    explore(3, || {
        let (first, second) = (Object::new(8), Object::new(16));
        first.request();
        let other = spawn_with(&second, |object| {
            let mut held = object.residence.hold().unwrap();
            held.bring_to_host(|_| Err(())).unwrap();
            drop(held);
            object.add_on_device(9);
        });
        first.add_on_device(4);
        assert_eq!((first.request(), first.transfers()), (Some(4), 2));
        other.join().unwrap();
        assert_eq!((second.request(), second.transfers()), (Some(9), 2));
    });
}
