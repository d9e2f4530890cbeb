//! Deferred freeing for the lock-free structures: one crossbeam-epoch collector for the process.
//!
//! A thread enters the epoch, reads shared nodes through the [`Guard`], and drops it soon: nothing
//! unlinked after it entered is freed until then. With the `std` feature, [`enter`] is all it takes.
//! Without, each thread keeps a [`Handle`]. There is only one collector, so a guard fits any map.

use crate::recycler::Recycler;
use alloc::{boxed::Box, rc::Rc};
use core::{mem::MaybeUninit, ptr::NonNull};
use crossbeam_epoch::{Collector, LocalHandle};

struct Thread {
    registration: LocalHandle,
    recycler: Recycler,
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.recycler.hand_over_all(&self.registration);
    }
}

/// One thread's registration with the collector.
pub struct Handle(Rc<Thread>);

impl Handle {
    /// Registers the calling thread. This allocates, so keep the handle.
    pub fn register() -> Self {
        Self(Rc::new(Thread {
            registration: collector().register(),
            recycler: Recycler::new(),
        }))
    }

    /// Enters the epoch. Guards nest, and may outlive the handle.
    #[inline]
    pub fn enter(&self) -> Guard {
        Guard {
            inner: self.0.registration.pin(),
            thread: self.0.clone(),
        }
    }
}

/// Proof that the thread has entered the epoch. References into a map last as long as their guard.
pub struct Guard {
    inner: crossbeam_epoch::Guard,
    thread: Rc<Thread>,
}

impl Guard {
    /// Hands this thread's garbage to the collector and frees what has expired. Entering does this
    /// by itself now and then. Memory with no value to drop may wait for its batch to fill.
    pub fn flush(&self) {
        self.inner.flush();
    }

    /// `Box::new`, from memory that was retired earlier if there is any.
    #[inline]
    pub(crate) fn boxed<T>(&self, value: T) -> Box<T> {
        Box::write(self.allocate(), value)
    }

    /// As [`boxed`](Self::boxed), for a value that is large enough to be worth building in place.
    #[inline]
    pub(crate) fn allocate<T>(&self) -> Box<MaybeUninit<T>> {
        match self.thread.recycler.pool::<T>() {
            // SAFETY: the pool gives up an unused allocation of `T`'s layout.
            Some(pool) => unsafe { Box::from_raw(pool.take().cast().as_ptr()) },
            None => Box::new_uninit(),
        }
    }

    /// Drops a box once every thread that holds a guard now has let go.
    ///
    /// # Safety
    /// `boxed` came from `Box::into_raw`, is retired only once, can no longer be reached by a thread
    /// that enters later, and may be dropped on any thread at any later time.
    #[inline]
    pub(crate) unsafe fn retire<T>(&self, boxed: *const T) {
        // SAFETY: the caller's promises are those of each of these calls.
        unsafe {
            let boxed = NonNull::new_unchecked(boxed.cast_mut());
            match self.thread.recycler.pool::<T>() {
                Some(pool) if !core::mem::needs_drop::<T>() => {
                    pool.retire(boxed.cast(), &self.inner);
                }
                _ => (self.inner).defer_unchecked(move || dispose(Box::from_raw(boxed.as_ptr()))),
            }
        }
    }
}

#[cfg(all(feature = "std", not(loom)))]
std::thread_local!(static HANDLE: Handle = Handle::register());

/// Enters the epoch through a thread-local handle. It works in thread-local destructors and
/// exit handlers too.
#[cfg(all(feature = "std", not(loom)))]
#[inline]
pub fn enter() -> Guard {
    #[cold]
    fn enter_while_exiting() -> Guard {
        Handle::register().enter()
    }
    HANDLE
        .try_with(Handle::enter)
        .unwrap_or_else(|_| enter_while_exiting())
}

/// Drops a box on whichever thread collects it, and lets that thread keep the memory.
#[cfg(all(feature = "std", not(loom)))]
fn dispose<T>(boxed: Box<T>) {
    let memory = Box::into_raw(boxed);
    // SAFETY: the value is initialised, and `MaybeUninit` does not drop it again.
    let memory = unsafe {
        memory.drop_in_place();
        Box::from_raw(memory.cast::<MaybeUninit<T>>())
    };
    // A thread that is exiting frees it instead.
    let _ = HANDLE.try_with(|handle| handle.0.recycler.keep(memory));
}

#[cfg(not(all(feature = "std", not(loom))))]
use core::mem::drop as dispose;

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
