//! The ring itself: stamped slots, after Dmitry Vyukov's bounded queue.
//!
//! A *position* names a slot and a lap. An operation *claims* a position by advancing the tail or
//! the head, which is the moment it takes effect. It then moves the value, and *stamps* the slot to
//! hand it to the other side.

use alloc::boxed::Box;
use core::mem::MaybeUninit;

use crossbeam_utils::CachePadded;

use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::atomic::{AtomicUsize, fence};
use crate::sync::{UnsafeCell, spin_loop};

/// In the tail: no more pushes.
const CLOSED: usize = 1;
/// In the head or the tail: a thread of the other side sleeps until this end next moves. The claim
/// that moves it clears the flag, so learning of sleepers costs nothing.
const WATCHED: usize = 2;
const FLAGS: usize = CLOSED | WATCHED;
/// In a stamp: the slot holds the value of that position. Without it, the slot awaits that value.
const FILLED: usize = 1;
/// The distance between neighbouring positions, which leaves room for the flags.
const STEP: usize = 4;
/// In the time of one pause the other side passes a few slots, so it gets about a quarter of
/// the ring ahead, and the wait is under two microseconds.
const SLOTS_PER_PAUSE: usize = 16;
const MOST_PAUSES: usize = 64;

/// Why a push gave its value back. The ring is unchanged.
#[derive(Debug, PartialEq, Eq)]
pub enum PushError<T> {
    /// Every slot is taken.
    Full(T),
    /// There is room, but the pop that made it has not yet left the slot.
    Busy(T),
    /// The ring is closed.
    Closed(T),
}

/// Why a pop returned nothing. The ring is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PopError {
    /// There is no item.
    Empty,
    /// There is an item, but its push has not yet left the slot.
    Busy,
    /// The ring is closed and every item has been taken.
    Closed,
}

/// Whether an operation cleared [`WATCHED`], and so owes the other side a wake-up.
#[must_use]
#[derive(PartialEq, Eq)]
pub(super) enum Sleepers {
    None,
    Waiting,
}

impl Sleepers {
    #[inline]
    fn of(end: usize) -> Self {
        if end & WATCHED == 0 {
            Self::None
        } else {
            Self::Waiting
        }
    }
}

/// The stamp comes first, so that a short variant of a long value shares its cache line.
#[repr(C)]
struct Slot<T> {
    stamp: AtomicUsize,
    /// Initialised while the stamp has [`FILLED`]. Only the claimant of the stamp's position
    /// touches it.
    value: UnsafeCell<MaybeUninit<T>>,
}

/// A bounded first-in, first-out queue that allocates only when it is made.
///
/// # Consistency
/// Pushes, pops and `close` are linearizable, and so are the answers `Full`, `Empty` and `Closed`:
/// each was true at some moment during the call.
///
/// # Progress
/// Every call ends whatever other threads do or fail to do, unless they keep overtaking it. But the
/// queue is not lock-free, because a thread that stops between its claim and its stamp keeps that
/// one slot. The others carry on until they come round to it, and are then told `Busy` until the
/// thread resumes.
///
/// ```
/// use ulms_core::ring::{PopError, PushError, Ring};
///
/// let ring = Ring::new(1);
/// assert_eq!(ring.push('a'), Ok(()));
/// assert_eq!(ring.push('b'), Err(PushError::Full('b')));
/// ring.close();
/// assert_eq!(ring.pop(), Ok('a'));
/// assert_eq!(ring.pop(), Err(PopError::Closed));
/// ```
pub struct Ring<T> {
    /// The next position to pop, and [`WATCHED`].
    head: CachePadded<AtomicUsize>,
    /// The next position to push, and the flags. At most one lap ahead of the head.
    tail: CachePadded<AtomicUsize>,
    slots: Box<[Slot<T>]>,
    /// The distance between two uses of one slot. A power of two, so positions may wrap.
    lap: usize,
}

// SAFETY: a value is only ever moved in by one thread and out by one thread, never shared.
unsafe impl<T: Send> Sync for Ring<T> {}

impl<T> Ring<T> {
    /// Makes a ring that holds exactly `capacity` items.
    ///
    /// # Panics
    /// If `capacity` is zero.
    pub fn new(capacity: usize) -> Self {
        assert!(capacity > 0, "a ring needs at least one slot");
        let empty_slot = |index| Slot {
            stamp: AtomicUsize::new(index * STEP),
            value: UnsafeCell::new(MaybeUninit::uninit()),
        };
        Self {
            head: CachePadded::new(AtomicUsize::new(0)),
            tail: CachePadded::new(AtomicUsize::new(0)),
            slots: (0..capacity).map(empty_slot).collect(),
            lap: capacity.next_power_of_two() * STEP,
        }
    }

    /// The number of items that fit.
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// Adds `value` at the back.
    #[inline]
    pub fn push(&self, value: T) -> Result<(), PushError<T>> {
        self.push_noting_sleepers(value, |it| it).map(drop)
    }

    /// Adds the value that `make` gives, which is called only if there is room, and builds it in
    /// place. The slot is busy meanwhile, so it must be quick and must not panic.
    #[inline]
    pub fn push_with<F: FnOnce() -> T>(&self, make: F) -> Result<(), PushError<F>> {
        self.push_noting_sleepers(make, |make| make()).map(drop)
    }

    /// Takes the item at the front.
    #[inline]
    pub fn pop(&self) -> Result<T, PopError> {
        self.pop_noting_sleepers().map(|(value, _)| value)
    }

    /// Refuses all later pushes. The items already in can still be popped.
    pub fn close(&self) {
        // Release: whoever is told `Closed` sees what the closer did before.
        self.tail.fetch_or(CLOSED, Release);
    }

    #[inline]
    pub(super) fn push_noting_sleepers<V>(
        &self,
        value: V,
        make: impl FnOnce(V) -> T,
    ) -> Result<Sleepers, PushError<V>> {
        loop {
            // Acquire: pairs with `close`. The position is a guess, which the claim confirms.
            let tail = self.tail.load(Acquire);
            if tail & CLOSED != 0 {
                return Err(PushError::Closed(value));
            }
            let position = tail & !FLAGS;
            let (slot, next) = self.locate(position);
            // Acquire: pairs with the stamp of the last lap's pop, which has read the old value.
            if slot.stamp.load(Acquire) != position {
                match self.why_no_room(tail) {
                    Some(error) => return Err(error(value)),
                    None => continue,
                }
            }
            if claim(&self.tail, tail, next) {
                // SAFETY: the stamp says that the slot awaits this position, and we claimed it.
                slot.value
                    .with_mut(|cell| unsafe { cell.write(MaybeUninit::new(make(value))) });
                // Release: hands the value to the pop of this position.
                slot.stamp.store(position | FILLED, Release);
                return Ok(Sleepers::of(tail));
            }
        }
    }

    #[inline]
    pub(super) fn pop_noting_sleepers(&self) -> Result<(T, Sleepers), PopError> {
        loop {
            // Relaxed: a guess, which the claim confirms.
            let head = self.head.load(Relaxed);
            let position = head & !FLAGS;
            let (slot, next) = self.locate(position);
            // Acquire: pairs with the stamp of this position's push, which has written the value.
            if slot.stamp.load(Acquire) != position | FILLED {
                match self.why_no_item(head) {
                    Some(error) => return Err(error),
                    None => continue,
                }
            }
            if claim(&self.head, head, next) {
                // SAFETY: the stamp says that the slot holds this position, and we claimed it.
                let value = slot
                    .value
                    .with_mut(|cell| unsafe { cell.read().assume_init() });
                // Release: hands the slot to the next lap's push.
                slot.stamp.store(position.wrapping_add(self.lap), Release);
                return Ok((value, Sleepers::of(head)));
            }
        }
    }

    /// A hint for those who poll: the next slot awaits a value, or the ring is closed. It leaves
    /// the consumers' cache line alone.
    pub(super) fn push_may_end(&self) -> bool {
        // Relaxed, both: only a hint.
        let tail = self.tail.load(Relaxed);
        let position = tail & !FLAGS;
        tail & CLOSED != 0 || self.locate(position).0.stamp.load(Relaxed) == position
    }

    /// A hint for those who poll: the next slot holds a value. It leaves the producers' cache line
    /// alone, and so does not notice `close`.
    pub(super) fn pop_may_end(&self) -> bool {
        // Relaxed, both: only a hint.
        let position = self.head.load(Relaxed) & !FLAGS;
        self.locate(position).0.stamp.load(Relaxed) == position | FILLED
    }

    /// If the ring is empty and open, makes the next push report a sleeper, and returns true.
    pub(super) fn watch_for_item(&self) -> bool {
        // Relaxed: a stale head is behind the tail, so the flag is not set.
        watch(&self.tail, self.head.load(Relaxed) & !FLAGS)
    }

    /// If the ring is full and open, makes the next pop report a sleeper, and returns true.
    pub(super) fn watch_for_room(&self) -> bool {
        // Relaxed: a stale tail is less than a lap ahead of the head, so the flag is not set.
        let tail = self.tail.load(Relaxed);
        tail & CLOSED == 0 && watch(&self.head, (tail & !FLAGS).wrapping_sub(self.lap))
    }

    /// The slot of `position`, and the position after it.
    #[inline]
    fn locate(&self, position: usize) -> (&Slot<T>, usize) {
        let offset = position & (self.lap - 1);
        let index = offset / STEP;
        let next = if index + 1 < self.slots.len() {
            position + STEP
        } else {
            (position - offset).wrapping_add(self.lap)
        };
        // SAFETY: positions start at zero and advance only as above, which skips unused indices.
        (unsafe { self.slots.get_unchecked(index) }, next)
    }

    /// `None` if it is worth another try.
    #[cold]
    fn why_no_room<V>(&self, tail: usize) -> Option<fn(V) -> PushError<V>> {
        let head = read_other_end(&self.head) & !FLAGS;
        // Relaxed: `Full` needs only that the ring was open when `tail` was read, and `Busy`
        // promises nothing.
        if self.tail.load(Relaxed) != tail {
            return None;
        }
        if head.wrapping_add(self.lap) == tail & !FLAGS {
            return Some(PushError::Full);
        }
        self.fall_behind();
        (!self.push_may_end()).then_some(PushError::Busy)
    }

    /// `None` if it is worth another try.
    #[cold]
    fn why_no_item(&self, head: usize) -> Option<PopError> {
        let tail = read_other_end(&self.tail);
        if tail & !FLAGS == head & !FLAGS {
            return Some(if tail & CLOSED == 0 {
                PopError::Empty
            } else {
                PopError::Closed
            });
        }
        // Relaxed: if it is stale the answer is `Busy`, which promises nothing.
        if self.head.load(Relaxed) != head {
            return None;
        }
        self.fall_behind();
        (!self.pop_may_end()).then_some(PopError::Busy)
    }

    /// Called on meeting the other side inside a slot. Following it that closely would pass one
    /// cache line to and fro for every item, so let it get some lines ahead.
    fn fall_behind(&self) {
        let pauses = (self.capacity() / SLOTS_PER_PAUSE).min(MOST_PAUSES);
        (0..pauses).for_each(|_| spin_loop());
    }
}

#[inline]
fn claim(end: &AtomicUsize, seen: usize, next: usize) -> bool {
    // Acquire: pairs with `watch`, so a sleeper read its bell before we ring it.
    // Unmodelled: that read would have to see a later write, which loom never tries.
    end.compare_exchange(seen, next, Acquire, Relaxed).is_ok()
}

fn read_other_end(end: &AtomicUsize) -> usize {
    // SeqCst: of two threads that each change a ring and then find the other's full or empty, one
    // must be wrong, and this fence makes it see the change.
    fence(SeqCst);
    // Acquire: pairs with `close`.
    end.load(Acquire)
}

/// Sets [`WATCHED`] if `end` is open and still at `position`.
fn watch(end: &AtomicUsize, position: usize) -> bool {
    let mark = |word| (word & !WATCHED == position).then_some(word | WATCHED);
    // Release: pairs with `claim`. Written even if the flag is set, for the sake of that pairing.
    // Unmodelled: as in `claim`.
    end.fetch_update(Release, Relaxed, mark).is_ok()
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        while self.pop().is_ok() {}
    }
}
