//! The buffers of a streaming graph. Each has one writer and one reader.

use std::collections::VecDeque;
use std::iter;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ulms_core::ring::{Channel, Futex, Waiter};

use super::Apart;
use super::progress::{Progress, Reader};
use crate::lock;

/// Deep enough that stages which share a core each get through many items in one turn.
const CAPACITY: usize = 512;

/// A buffer, as stages see it.
pub struct Buffer(pub(super) Kind);

pub(super) enum Kind {
    Values(Arc<Queue>),
    LastFlags(Box<Apart<LastFlags>>),
}

pub(super) struct LastFlags {
    pub(super) progress: Arc<Apart<Progress>>,
    pub(super) reader: Reader,
    pub(super) waiter: Futex,
}

impl Buffer {
    /// Adds `value`, and waits while the buffer is full and open.
    #[inline]
    pub fn push(&self, value: u64) {
        match &self.0 {
            Kind::Values(queue) => queue.push(value),
            Kind::LastFlags(flags) => flags.0.progress.0.push(&flags.0.reader, value),
        }
    }

    /// Takes the oldest value, and waits while the buffer is empty and open. After the end of the
    /// stream, a last-input buffer gives 1 and any other 0.
    #[inline]
    pub fn pop(&self) -> u64 {
        match &self.0 {
            Kind::Values(queue) => queue
                .pop_before_close()
                .or_else(|| queue.pop_late())
                .unwrap_or(0),
            Kind::LastFlags(flags) => {
                let Apart(flags) = &**flags;
                let linger = |changed: &dyn Fn() -> bool| _ = flags.waiter.linger(changed);
                flags.progress.0.pop(&flags.reader, linger)
            }
        }
    }
}

pub(super) struct Queue {
    channel: Channel<u64>,
    closed: AtomicBool,
    /// What was pushed after the close. This is how a stage finishes when nobody pops its results.
    late: Mutex<VecDeque<u64>>,
}

impl Queue {
    pub(super) fn new() -> Self {
        Self {
            channel: Channel::new(CAPACITY),
            closed: AtomicBool::new(false),
            late: Mutex::default(),
        }
    }

    #[inline]
    pub(super) fn push(&self, value: u64) {
        if self.channel.send(value).is_err() {
            lock(&self.late).push_back(value);
        }
    }

    #[inline]
    pub(super) fn pop_before_close(&self) -> Option<u64> {
        // Relaxed: either call is right, and the first is quicker to find a closed channel empty.
        if self.closed.load(Relaxed) {
            self.channel.recv()
        } else {
            self.channel.recv_patiently()
        }
    }

    pub(super) fn pop_late(&self) -> Option<u64> {
        lock(&self.late).pop_front()
    }

    pub(super) fn close(&self) {
        // Relaxed: see `pop_before_close`.
        self.closed.store(true, Relaxed);
        self.channel.close();
    }

    /// Whether a buffer that is closed, and has no writer, holds any value.
    pub(super) fn has_leftovers(&self) -> bool {
        let mut late = lock(&self.late);
        // A channel can only be looked into by taking from it.
        let mut values: VecDeque<u64> = iter::from_fn(|| self.pop_before_close()).collect();
        values.append(&mut late);
        *late = values;
        !late.is_empty()
    }
}
