//! A list that allocates only once it outgrows its inline capacity.

use alloc::vec::Vec;
use core::ops::{Deref, DerefMut};

/// Holds what one launch names. Nearly every launch fits in `N`; the rest take the slow path.
#[derive(Clone, Debug)]
pub enum SmallList<T, const N: usize> {
    /// At most `N` items.
    Inline(heapless::Vec<T, N>),
    /// The list once held more.
    Spilled(Vec<T>),
}

impl<T, const N: usize> SmallList<T, N> {
    /// Removes every item.
    pub fn clear(&mut self) {
        match self {
            Self::Inline(items) => items.clear(),
            Self::Spilled(items) => items.clear(),
        }
    }

    /// Appends an item.
    #[inline]
    pub fn push(&mut self, item: T) {
        // Were the item passed to the cold path, it would go through the stack on the hot one too.
        if matches!(self, Self::Inline(items) if items.is_full()) {
            self.spill();
        }
        match self {
            Self::Inline(items) => _ = items.push(item),
            Self::Spilled(items) => items.push(item),
        }
    }

    #[cold]
    fn spill(&mut self) {
        if let Self::Inline(items) = self {
            *self = Self::Spilled(core::mem::take(items).into_iter().collect());
        }
    }
}

impl<T, const N: usize> Default for SmallList<T, N> {
    fn default() -> Self {
        Self::Inline(heapless::Vec::new())
    }
}

impl<T, const N: usize> FromIterator<T> for SmallList<T, N> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut list = Self::default();
        items.into_iter().for_each(|item| list.push(item));
        list
    }
}

impl<T, const N: usize> Deref for SmallList<T, N> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Inline(items) => items,
            Self::Spilled(items) => items,
        }
    }
}

impl<T, const N: usize> DerefMut for SmallList<T, N> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Inline(items) => items,
            Self::Spilled(items) => items,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_its_order_across_the_spill() {
        for length in 0..10 {
            let list: SmallList<u32, 4> = (0..length).collect();
            assert!(list.iter().copied().eq(0..length));
            assert_eq!(matches!(list, SmallList::Inline(_)), length <= 4);
        }
    }
}
