//! The queue on one edge of a streaming graph. It has one writer and one reader.

use std::collections::VecDeque;
use std::iter;
use std::sync::Mutex;

use ulms_core::ring::Channel;

use crate::lock;

/// Deep enough that stages which share a core each get through many items in one turn.
const CAPACITY: usize = 512;

/// A buffer, as stages see it.
pub struct Buffer {
    channel: Channel<u64>,
    /// What was pushed after the close. This is how a stage finishes when nobody pops its results.
    late: Mutex<VecDeque<u64>>,
    /// What a reader gets once the buffer is closed and empty.
    end: u64,
}

impl Buffer {
    pub(super) fn new(end: u64) -> Self {
        Self {
            channel: Channel::new(CAPACITY),
            late: Mutex::default(),
            end,
        }
    }

    /// Adds `value`, and waits while the buffer is full and open.
    #[inline]
    pub fn push(&self, value: u64) {
        if self.channel.send(value).is_err() {
            lock(&self.late).push_back(value);
        }
    }

    /// Takes the oldest value, and waits while the buffer is empty and open.
    #[inline]
    pub fn pop(&self) -> u64 {
        let value = self.pop_before_close().or_else(|| self.pop_late());
        value.unwrap_or(self.end)
    }

    #[inline]
    pub(super) fn pop_before_close(&self) -> Option<u64> {
        self.channel.recv()
    }

    pub(super) fn pop_late(&self) -> Option<u64> {
        lock(&self.late).pop_front()
    }

    pub(super) fn close(&self) {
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
