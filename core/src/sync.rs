//! The one place that chooses between real primitives and loom's, so that the code loom checks is
//! the code that ships.

#[cfg(not(loom))]
pub(crate) use core::{hint::spin_loop, sync::atomic};
#[cfg(loom)]
pub(crate) use loom::{cell::UnsafeCell, hint::spin_loop, sync::atomic};

/// An `UnsafeCell` with loom's interface: each access has a beginning and an end.
#[cfg(not(loom))]
pub(crate) struct UnsafeCell<T>(core::cell::UnsafeCell<T>);

#[cfg(not(loom))]
impl<T> UnsafeCell<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    #[inline]
    pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}
