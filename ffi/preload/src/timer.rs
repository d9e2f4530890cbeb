//! Timing work on the GPU, with an event on each side of it.

use cuda_sys_shim::cuda::*;

use crate::driver::{Context, Event, EventPool, RelaxedCapture, Result, Stream, output};

/// What the two events add to the time between them, on an H100.
const EVENT_NANOS: u64 = 2500;

pub struct Timer {
    pub context: Context,
    events: [Event; 2],
}

impl Timer {
    pub fn new(context: Context, pool: &mut EventPool) -> Result<Self> {
        let mut take = || pool.take(context, CU_EVENT_DEFAULT);
        let events = [take()?, take()?];
        Ok(Self { context, events })
    }

    /// Makes the call in any case. Recording an event may block, so hold no lock.
    pub fn around<T>(
        timer: Result<Self>,
        stream: Stream,
        call: impl FnOnce() -> T,
    ) -> (T, Option<Self>) {
        let timer = timer.ok().filter(|it| it.events[0].record(stream).is_ok());
        let result = call();
        (
            result,
            timer.filter(|it| it.events[1].record(stream).is_ok()),
        )
    }

    /// `CUDA_ERROR_NOT_READY` while the work runs.
    pub fn nanoseconds(&self) -> Result<u64> {
        let [start, end] = self.events;
        let _relaxed = RelaxedCapture::begin();
        if !end.has_passed()? {
            return Err(CUDA_ERROR_NOT_READY);
        }
        // SAFETY: `output` supplies the only pointer.
        let milliseconds =
            output(|elapsed| unsafe { cuEventElapsedTime(elapsed, start.0, end.0) })?;
        Ok(((f64::from(milliseconds) * 1e6) as u64).saturating_sub(EVENT_NANOS))
    }

    pub fn give_back(self, pool: &mut EventPool) {
        (self.events.into_iter()).for_each(|event| pool.give_back(self.context, event));
    }
}
