//! A command queue that notices a command's failure.
//!
//! OpenCL counts a command that was terminated as complete, and `clFinish` need not report it. Only
//! the command's event does, so every event is kept until it has been read.

use std::sync::Mutex;

use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::error_codes::ClError;
use opencl3::event::{CL_COMPLETE, Event};

use super::status::Status;
use crate::lock;

pub(super) struct Queue {
    /// The event of each command that is put here goes to [`Self::watch`] or to [`wait_for`].
    pub(super) commands: CommandQueue,
    watched: Mutex<Vec<Event>>,
}

impl Queue {
    pub(super) fn new(context: &Context) -> Status<Self> {
        Ok(Self {
            commands: CommandQueue::create_default(context, 0)?,
            watched: Mutex::default(),
        })
    }

    /// Has [`finish`](Self::finish) report a failure of the event's command.
    pub(super) fn watch(&self, event: Event) {
        lock(&self.watched).push(event);
    }

    /// Waits for every command, and returns the first failure.
    pub(super) fn finish(&mut self) -> Status {
        let finished = self.commands.finish();
        let mut watched = lock(&self.watched);
        watched.drain(..).try_for_each(wait_for).and(finished)
    }
}

/// Waits for one command. A failure has the command's own code where the driver gives it.
pub(super) fn wait_for(event: Event) -> Status {
    let state = || event.command_execution_status().map(|state| state.0);
    if matches!(state(), Ok(CL_COMPLETE)) {
        return Ok(());
    }
    event.wait().map_err(|general| match state() {
        Ok(code) if code < 0 => ClError(code),
        _ => general,
    })
}
