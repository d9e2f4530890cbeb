//! The blocking layer.
//!
//! A thread that must sleep reads its side's *bell*, flags the end of the ring that it waits on,
//! and sleeps unless the bell has rung since. Setting the flag fails if that end has moved, and the
//! claim that next moves it sees the flag and rings. Both act on one word, so no wake-up is lost.

use core::time::Duration;

use crossbeam_utils::CachePadded;

use super::queue::{PopError, PushError, Ring, Sleepers};
use crate::sync::atomic::AtomicU32;
use crate::sync::atomic::Ordering::{Acquire, Release};

/// How threads wait. Each side of a channel has its own.
pub trait Waiter: Default {
    /// Polls `done` for as long as that is cheaper than sleeping, and returns its last answer.
    fn linger(&self, done: impl FnMut() -> bool) -> bool;

    /// Lets a thread that was interrupted inside a slot finish.
    fn give_way(&self);

    /// Sleeps until [`Waiter::wake_all`] or the timeout, unless `bell` differs from `seen`. The
    /// comparison and falling asleep are one step. It may return early.
    fn sleep(&self, bell: &AtomicU32, seen: u32, timeout: Option<Duration>);

    /// Wakes every thread that sleeps on `bell`.
    fn wake_all(&self, bell: &AtomicU32);

    /// The time since some fixed moment.
    fn now(&self) -> Duration;
}

/// Why `try_send` gave its value back.
#[derive(Debug, PartialEq, Eq)]
pub enum TrySendError<T> {
    /// Every slot is taken.
    Full(T),
    /// The channel is closed.
    Closed(T),
}

/// Why `try_recv` returned nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TryRecvError {
    /// There is no item.
    Empty,
    /// The channel is closed and every item has been taken.
    Closed,
}

/// Why `recv_timeout` returned nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecvTimeoutError {
    /// No item came in time.
    Timeout,
    /// The channel is closed and every item has been taken.
    Closed,
}

/// The senders, or the receivers.
#[derive(Default)]
struct Side<W> {
    bell: AtomicU32,
    waiter: W,
}

impl<W: Waiter> Side<W> {
    #[cold]
    fn ring(&self) {
        // Release: a sender that hears the ring of `close` also sees the channel closed.
        self.bell.fetch_add(1, Release);
        self.waiter.wake_all(&self.bell);
    }

    fn await_peer(&self, left_slot: impl FnMut() -> bool) {
        if !self.waiter.linger(left_slot) {
            self.waiter.give_way();
        }
    }

    /// Sleeps if `watch` could ask for a wake-up.
    fn sleep(&self, watch: impl FnOnce() -> bool, timeout: Option<Duration>) {
        // Acquire: pairs with `ring`.
        let seen = self.bell.load(Acquire);
        if watch() {
            self.waiter.sleep(&self.bell, seen, timeout);
        }
    }
}

/// A [`Ring`] whose calls can wait. While nobody sleeps it costs what the ring does.
pub struct ChannelWith<T, W> {
    ring: Ring<T>,
    senders: CachePadded<Side<W>>,
    receivers: CachePadded<Side<W>>,
}

impl<T, W: Waiter> ChannelWith<T, W> {
    /// Makes a channel that holds exactly `capacity` items.
    ///
    /// # Panics
    /// If `capacity` is zero.
    pub fn new(capacity: usize) -> Self {
        Self {
            ring: Ring::new(capacity),
            senders: CachePadded::new(Side::default()),
            receivers: CachePadded::new(Side::default()),
        }
    }

    /// Adds `value`, waiting for room. Gives it back if the channel is closed.
    #[inline]
    pub fn send(&self, value: T) -> Result<(), T> {
        match self.push(value) {
            Ok(()) => Ok(()),
            Err(PushError::Closed(value)) => Err(value),
            Err(PushError::Full(value) | PushError::Busy(value)) => self.send_slowly(value),
        }
    }

    /// Adds `value` if there is room. Waits only for a receiver that is inside the slot.
    pub fn try_send(&self, mut value: T) -> Result<(), TrySendError<T>> {
        loop {
            match self.push(value) {
                Ok(()) => return Ok(()),
                Err(PushError::Full(value)) => return Err(TrySendError::Full(value)),
                Err(PushError::Closed(value)) => return Err(TrySendError::Closed(value)),
                Err(PushError::Busy(refused)) => value = refused,
            }
            self.senders.await_peer(|| self.ring.push_may_end());
        }
    }

    /// Takes the oldest item, waiting for one. `None` once the channel is closed and drained.
    #[inline]
    pub fn recv(&self) -> Option<T> {
        self.recv_by(|| None).ok()
    }

    /// Like [`recv`](Self::recv), for a receiver that usually has to wait. It lingers before it asks
    /// why there is no item, which leaves the senders' cache line with them and halves the time of
    /// a hand-over. In return it notices `close` only after lingering.
    #[inline]
    pub fn recv_patiently(&self) -> Option<T> {
        if self.ring.pop_may_end() {
            self.recv()
        } else {
            self.recv_slowly(None).ok()
        }
    }

    /// Takes the oldest item, waiting for at most `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<T, RecvTimeoutError> {
        self.recv_by(|| self.receivers.waiter.now().checked_add(timeout))
    }

    /// Takes the oldest item if there is one. Waits only for a sender that is inside the slot.
    pub fn try_recv(&self) -> Result<T, TryRecvError> {
        loop {
            match self.pop() {
                Ok(value) => return Ok(value),
                Err(PopError::Empty) => return Err(TryRecvError::Empty),
                Err(PopError::Closed) => return Err(TryRecvError::Closed),
                Err(PopError::Busy) => {
                    self.receivers.await_peer(|| self.ring.pop_may_end());
                }
            }
        }
    }

    /// Refuses all later sends and wakes every sleeper. The items already in can still be received.
    pub fn close(&self) {
        self.ring.close();
        self.senders.ring();
        self.receivers.ring();
    }

    #[inline]
    fn push(&self, value: T) -> Result<(), PushError<T>> {
        if self.ring.push_noting_sleepers(value, |it| it)? == Sleepers::Waiting {
            self.receivers.ring();
        }
        Ok(())
    }

    #[inline]
    fn pop(&self) -> Result<T, PopError> {
        let (value, sleepers) = self.ring.pop_noting_sleepers()?;
        if sleepers == Sleepers::Waiting {
            self.senders.ring();
        }
        Ok(value)
    }

    #[inline]
    fn recv_by(&self, deadline: impl FnOnce() -> Option<Duration>) -> Result<T, RecvTimeoutError> {
        match self.pop() {
            Ok(value) => Ok(value),
            Err(PopError::Closed) => Err(RecvTimeoutError::Closed),
            Err(PopError::Empty | PopError::Busy) => self.recv_slowly(deadline()),
        }
    }

    #[cold]
    fn send_slowly(&self, mut value: T) -> Result<(), T> {
        let side = &self.senders;
        loop {
            let promising = side.waiter.linger(|| self.ring.push_may_end());
            value = match self.push(value) {
                Ok(()) => return Ok(()),
                Err(PushError::Closed(value)) => return Err(value),
                Err(PushError::Full(value) | PushError::Busy(value)) if promising => value,
                Err(PushError::Full(value)) => {
                    side.sleep(|| self.ring.watch_for_room(), None);
                    value
                }
                Err(PushError::Busy(value)) => {
                    side.waiter.give_way();
                    value
                }
            };
        }
    }

    #[cold]
    fn recv_slowly(&self, deadline: Option<Duration>) -> Result<T, RecvTimeoutError> {
        let side = &self.receivers;
        let time_left = || deadline.map(|deadline| deadline.saturating_sub(side.waiter.now()));
        let expired = || time_left() == Some(Duration::ZERO);
        loop {
            let promising = side.waiter.linger(|| self.ring.pop_may_end() || expired());
            match self.pop() {
                Ok(value) => return Ok(value),
                Err(PopError::Closed) => return Err(RecvTimeoutError::Closed),
                Err(_) if expired() => return Err(RecvTimeoutError::Timeout),
                Err(_) if promising => {}
                Err(PopError::Empty) => side.sleep(|| self.ring.watch_for_item(), time_left()),
                Err(PopError::Busy) => side.waiter.give_way(),
            }
        }
    }
}
