//! Deferred freeing for the lock-free structures: one crossbeam-epoch collector for the process.
//!
//! A thread pins itself, reads shared nodes through the [`Guard`], and drops it soon: nothing
//! unlinked after the pin is freed until then. With the `std` feature, [`pin`] is all it takes.
//! Without, each thread keeps a [`Handle`]. There is only one collector, so a guard fits any map.

use alloc::boxed::Box;
use crossbeam_epoch::{Collector, LocalHandle};

/// One thread's registration with the collector.
pub struct Handle(LocalHandle);

impl Handle {
    /// Registers the calling thread. This allocates, so keep the handle.
    pub fn register() -> Self {
        Self(collector().register())
    }

    /// Pins the thread. Guards nest, and may outlive the handle.
    #[inline]
    pub fn pin(&self) -> Guard {
        Guard(self.0.pin())
    }
}

/// Proof that the thread is pinned. References into a map last as long as their guard.
pub struct Guard(crossbeam_epoch::Guard);

impl Guard {
    /// Hands this thread's garbage to the collector and frees what has expired. Pinning does this
    /// by itself now and then.
    pub fn flush(&self) {
        self.0.flush();
    }

    /// Hands a box to `dispose` once every thread that is pinned now has let go.
    ///
    /// # Safety
    /// `boxed` came from `Box::into_raw`, is retired only once, can no longer be reached by a thread
    /// that pins later, and may be disposed of on any thread at any later time.
    #[inline]
    pub(crate) unsafe fn retire<T>(&self, boxed: *const T, dispose: impl FnOnce(Box<T>) + Send) {
        // SAFETY: the caller's promises are those of `defer_unchecked` and `Box::from_raw`.
        unsafe {
            self.0
                .defer_unchecked(move || dispose(Box::from_raw(boxed.cast_mut())));
        }
    }
}

/// Pins the calling thread, through a thread-local handle. It works in thread-local destructors and
/// exit handlers too.
#[cfg(all(feature = "std", not(loom)))]
#[inline]
pub fn pin() -> Guard {
    #[cold]
    fn pin_while_exiting() -> Guard {
        Handle::register().pin()
    }
    std::thread_local!(static HANDLE: Handle = Handle::register());
    HANDLE
        .try_with(Handle::pin)
        .unwrap_or_else(|_| pin_while_exiting())
}

/// Racing first callers each make a collector and one wins, so none waits for another.
#[cfg(not(loom))]
fn collector() -> &'static Collector {
    static COLLECTOR: once_cell::race::OnceBox<Collector> = once_cell::race::OnceBox::new();
    COLLECTOR.get_or_init(Box::default)
}

#[cfg(loom)]
fn collector() -> &'static Collector {
    loom::lazy_static!(static ref COLLECTOR: Collector = Collector::new(););
    &COLLECTOR
}
