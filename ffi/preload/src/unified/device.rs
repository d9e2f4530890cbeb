//! One device's prefetcher, and the driver calls that carry out its moves.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use cuda_sys_shim::cuda::*;
use ulms_core::prefetch::{Move, Moves, Prefetcher};

use crate::driver::{Context, Event, Result, Stream};
use crate::runtime::settings;
use crate::statistics::counters;

/// `CU_DEVICE_CPU`.
const HOST: CUdevice = -1;

pub struct Device {
    ordinal: CUdevice,
    pub prefetcher: Prefetcher,
    /// Made for the first move, and again if their context ends.
    lanes: Option<Lanes>,
    can_discard: bool,
    /// A move failed, so the others may be out of order, which only a discard cannot bear.
    has_failed: bool,
    /// This device's part of the process's `device_bytes`.
    counted_bytes: u64,
}

/// Evictions have a stream of their own, so that the link runs both ways at once. Discards share
/// the inward one, which puts them before any later fetch of the same memory.
struct Lanes {
    context: Context,
    inward: Lane,
    outward: Lane,
    /// A discard may still be under way. It must not overlap any use of its memory.
    is_discarding: bool,
}

struct Lane {
    stream: Stream,
    event: Event,
    /// Moves were queued since the event was last recorded.
    is_unmarked: bool,
    /// Some may not have finished.
    is_busy: bool,
}

impl Lane {
    fn new(context: Context) -> Result<Self> {
        let stream = context.new_stream()?;
        let event = context.new_event(CU_EVENT_DISABLE_TIMING);
        Ok(Self {
            event: event.inspect_err(|_| stream.destroy())?,
            stream,
            is_unmarked: false,
            is_busy: false,
        })
    }

    fn destroy(&self) {
        self.stream.destroy();
        self.event.destroy();
    }

    fn queue(&mut self, call: impl FnOnce(CUstream) -> CUresult) -> Result {
        call(self.stream.0).check()?;
        (self.is_unmarked, self.is_busy) = (true, true);
        Ok(())
    }

    /// Makes `stream` wait for the moves queued so far.
    fn hold_up(&mut self, stream: Stream) -> Result {
        if self.is_unmarked {
            self.event.record(self.stream)?;
            self.is_unmarked = false;
        } else if !self.is_busy || self.event.has_passed()? {
            self.is_busy = false;
            return Ok(());
        }
        // SAFETY: the driver checks both handles.
        unsafe { cuStreamWaitEvent(stream.0, self.event.0, 0) }.check()
    }
}

impl Device {
    pub fn open(ordinal: CUdevice, context: Context) -> Result<Self> {
        let (free, total) = context.memory()?;
        let capacity = (settings().gpu_memory).map_or(free, |limit| limit.of(total).min(free));
        counters().budget_bytes.fetch_add(capacity, Relaxed);
        Ok(Self {
            ordinal,
            prefetcher: Prefetcher::new(capacity),
            lanes: None,
            can_discard: true,
            has_failed: false,
            counted_bytes: 0,
        })
    }

    pub fn forget_context(&mut self, context: Context) {
        self.lanes.take_if(|lanes| lanes.context == context);
    }

    pub fn carry_out(&mut self, context: Context, moves: &Moves) {
        for (kind, range) in moves {
            if let Err(error) = self.make_move(context, *kind, range)
                && !std::mem::replace(&mut self.has_failed, true)
            {
                log!(
                    Warn,
                    "prefetching failed on GPU {} ({error:?}); pages will come by faults",
                    self.ordinal
                );
            }
        }
        let change = self
            .prefetcher
            .resident_bytes()
            .wrapping_sub(self.counted_bytes);
        self.counted_bytes = self.prefetcher.resident_bytes();
        let total = counters()
            .device_bytes
            .fetch_add(change, Relaxed)
            .wrapping_add(change);
        counters().peak_device_bytes.fetch_max(total, Relaxed);
    }

    fn make_move(&mut self, context: Context, kind: Move, range: &Range<u64>) -> Result {
        let lanes = match &mut self.lanes {
            Some(lanes) => lanes,
            none => none.insert(Lanes::new(context)?),
        };
        let (mut start, mut bytes) = (range.start, (range.end - range.start) as usize);
        if kind == Move::Discard && self.can_discard && !self.has_failed {
            // SAFETY: both arrays have one item, and the caller knows that nothing uses the range.
            let discard = |on| unsafe { cuMemDiscardBatchAsync(&mut start, &mut bytes, 1, 0, on) };
            if lanes.inward.queue(discard).is_ok() {
                lanes.is_discarding = true;
                return Ok(());
            }
            // Drivers before CUDA 13 cannot, and neither can some devices.
            self.can_discard = false;
        }
        // SAFETY: a prefetch changes no contents, and the driver checks the range.
        let prefetch = |to| move |on| unsafe { cuMemPrefetchAsync(start, bytes, to, on) };
        let counter = if kind == Move::Fetch {
            // Otherwise the driver would make room by evicting what it likes.
            lanes.outward.hold_up(lanes.inward.stream)?;
            lanes.inward.queue(prefetch(self.ordinal))?;
            &counters().bytes_in
        } else {
            lanes.outward.queue(prefetch(HOST))?;
            &counters().bytes_out
        };
        counter.fetch_add(bytes as u64, Relaxed);
        Ok(())
    }

    /// Makes `stream` wait for this device's discards, and for its fetches if the stream is its own.
    pub fn order_before(&mut self, stream: Stream, is_own: bool) -> Result {
        let Some(lanes) = (self.lanes.as_mut()).filter(|lanes| is_own || lanes.is_discarding)
        else {
            return Ok(());
        };
        let waited = lanes.inward.hold_up(stream);
        lanes.is_discarding &= lanes.inward.is_busy;
        match waited {
            Err(_) if lanes.is_discarding => lanes.inward.stream.synchronize(),
            _ => Ok(()),
        }
    }
}

impl Lanes {
    fn new(context: Context) -> Result<Self> {
        let inward = Lane::new(context)?;
        Ok(Self {
            context,
            outward: Lane::new(context).inspect_err(|_| inward.destroy())?,
            inward,
            is_discarding: false,
        })
    }
}
