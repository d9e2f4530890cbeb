//! The values on one edge of a streaming graph. `loom-tests/tests/hpvm_queue.rs` checks this file
//! as it stands.
//!
//! A ring costs more to make and to close than a few values cost to pass under a lock. So values
//! start *loose*, in a list. They move to a ring once the stream proves long, or the reader has to
//! sleep. Values pushed after the close are loose again, so a stage finishes though nobody pops.

use std::collections::VecDeque;
use std::iter;

use super::first_waits::linger;
use crate::lock;
// Relaxed throughout: the flags change under the lock, and outside it they are only hints.
use crate::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::sync::{Channel, Mutex, OnceLock};

/// Deep enough that stages which share a core each get through many items in one turn.
const CAPACITY: usize = if cfg!(loom) { 2 } else { 512 };
/// No more than the capacity.
const PUSHES_BEFORE_RING: usize = if cfg!(loom) { 1 } else { 16 };

#[derive(Default)]
pub(super) struct Queue {
    /// Made under the lock of `loose`, and never after the close.
    ring: OnceLock<Box<Channel<u64>>>,
    /// Empty while there is an open ring.
    loose: Mutex<Loose>,
    closed: AtomicBool,
    has_loose: AtomicBool,
}

#[derive(Default)]
struct Loose {
    values: VecDeque<u64>,
    pushes: usize,
}

impl Queue {
    /// Waits while the queue is full and open.
    #[inline]
    pub(super) fn push(&self, value: u64) {
        if (self.ring.get()).is_none_or(|ring| ring.send(value).is_err()) {
            self.push_loose(value);
        }
    }

    fn push_loose(&self, value: u64) {
        let mut loose = lock(&self.loose);
        let has_few = self.ring.get().is_none() && loose.pushes < PUSHES_BEFORE_RING;
        if has_few || self.closed.load(Relaxed) {
            loose.pushes += 1;
            loose.values.push_back(value);
            return self.has_loose.store(true, Relaxed);
        }
        self.make_ring(&mut loose);
        drop(loose);
        self.push(value);
    }

    /// Waits while the queue is empty and open. It may miss values pushed after the close.
    #[inline]
    pub(super) fn pop(&self) -> Option<u64> {
        match self.ring.get() {
            // This is the quicker to find a closed ring empty.
            Some(ring) if self.closed.load(Relaxed) => ring.recv(),
            Some(ring) => ring.recv_patiently(),
            None => self.pop_loose(),
        }
    }

    fn pop_loose(&self) -> Option<u64> {
        linger(&|| {
            self.has_loose.load(Relaxed) || self.closed.load(Relaxed) || self.ring.get().is_some()
        });
        let mut loose = lock(&self.loose);
        if self.ring.get().is_none() && (!loose.values.is_empty() || self.closed.load(Relaxed)) {
            self.has_loose.store(loose.values.len() > 1, Relaxed);
            return loose.values.pop_front();
        }
        self.make_ring(&mut loose);
        drop(loose);
        self.pop()
    }

    /// Takes a value that was pushed after the close.
    pub(super) fn pop_late(&self) -> Option<u64> {
        lock(&self.loose).values.pop_front()
    }

    pub(super) fn close(&self) {
        let _loose = lock(&self.loose);
        self.closed.store(true, Relaxed);
        self.ring.get().inspect(|ring| ring.close());
    }

    /// Whether a queue that is closed, and has no writer, holds any value.
    pub(super) fn has_leftovers(&self) -> bool {
        let late = &mut lock(&self.loose).values;
        if let Some(ring) = self.ring.get() {
            // A ring can only be looked into by taking from it.
            let mut values: VecDeque<u64> = iter::from_fn(|| ring.recv()).collect();
            values.append(late);
            *late = values;
        }
        !late.is_empty()
    }

    /// Does nothing if there is a ring.
    #[cold]
    fn make_ring(&self, loose: &mut Loose) {
        self.ring.get_or_init(|| {
            let ring = Box::new(Channel::new(CAPACITY));
            for value in loose.values.drain(..) {
                ring.send(value).expect("a new ring is open");
            }
            ring
        });
    }
}
