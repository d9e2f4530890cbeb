//! The buffers of a streaming graph. Each has one writer and one reader.

use std::sync::Arc;

use ulms_core::ring::{Futex, Waiter};

use super::progress::{Progress, Reader};
use super::queue::Queue;
use crate::Apart;

/// A buffer, as stages see it.
pub struct Buffer(pub(super) Kind);

pub(super) enum Kind {
    Values(Queue),
    LastFlags(Box<Apart<LastFlags>>),
}

pub(super) struct LastFlags {
    pub(super) progress: Arc<Apart<Progress>>,
    pub(super) reader: Reader,
    pub(super) waiter: Futex,
}

impl Buffer {
    /// `None` for a last-input buffer.
    pub(super) fn queue(&self) -> Option<&Queue> {
        match &self.0 {
            Kind::Values(queue) => Some(queue),
            Kind::LastFlags(_) => None,
        }
    }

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
            Kind::Values(queue) => queue.pop().or_else(|| queue.pop_late()).unwrap_or(0),
            Kind::LastFlags(flags) => {
                let Apart(flags) = &**flags;
                let linger = |changed: &dyn Fn() -> bool| _ = flags.waiter.linger(changed);
                flags.progress.0.pop(&flags.reader, linger)
            }
        }
    }
}
