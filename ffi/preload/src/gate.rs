//! The process's one gate, which every call that queues work passes.

use std::time::{Duration, Instant};

use ulms_core::gate::{Gate, Pass};

pub static GATE: Gate = Gate::new();

/// How often a thread that finds the gate halted looks again. Halts are rare and take milliseconds.
const HALT_POLL: Duration = Duration::from_micros(100);

#[inline]
pub fn enter() -> Pass<'static> {
    loop {
        if let Some(pass) = GATE.try_enter() {
            return pass;
        }
        std::thread::sleep(HALT_POLL);
    }
}

/// While it lives, no thread queues work.
pub struct Halt(());

impl Halt {
    /// `None` if a call under way does not return in time: it may be waiting for this thread.
    pub fn begin(patience: Duration) -> Option<Self> {
        while !GATE.halt() {
            std::thread::sleep(HALT_POLL);
        }
        let (halt, began) = (Self(()), Instant::now());
        while !GATE.is_empty() {
            if began.elapsed() > patience {
                return None;
            }
            std::thread::sleep(HALT_POLL);
        }
        Some(halt)
    }
}

impl Drop for Halt {
    fn drop(&mut self) {
        GATE.resume();
    }
}
