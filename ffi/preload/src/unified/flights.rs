//! Which operations have finished.

use std::collections::{BTreeSet, VecDeque};

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashMap;

use crate::driver::{Context, Event, EventPool, Result, Stream};

struct Flight {
    ordinal: CUdevice,
    number: u64,
    event: Event,
}

/// An operation's device and number, and whether the driver confirmed that it has finished.
pub type Landed = (CUdevice, u64, bool);

#[derive(Default)]
pub struct Flights {
    /// A stream's events pass in order, so only the first of each needs asking.
    streams: FxHashMap<(Context, Stream), VecDeque<Flight>>,
    /// Includes the operations whose calls are still being made.
    unfinished: BTreeSet<u64>,
    latest: u64,
    pub events: EventPool,
}

impl Flights {
    pub fn begin(&mut self, number: u64) {
        self.unfinished.insert(number);
        self.latest = number;
    }

    pub fn finish(&mut self, number: u64) {
        self.unfinished.remove(&number);
    }

    /// Every operation up to this number has finished.
    pub fn settled(&self) -> u64 {
        self.unfinished
            .first()
            .map_or(self.latest, |oldest| oldest - 1)
    }

    /// An event from the pool, behind what is queued on `stream`.
    pub fn mark(&mut self, context: Context, stream: Stream) -> Result<Event> {
        let event = self.events.take(context, CU_EVENT_DISABLE_TIMING)?;
        let recorded = event.record(stream).map(|()| event);
        recorded.inspect_err(|_| self.events.give_back(context, event))
    }

    /// Watches for the end of an operation that was just queued.
    pub fn follow(
        &mut self,
        ordinal: CUdevice,
        number: u64,
        context: Context,
        stream: Stream,
    ) -> Result {
        let event = self.mark(context, stream)?;
        let flight = Flight {
            ordinal,
            number,
            event,
        };
        self.streams
            .entry((context, stream))
            .or_default()
            .push_back(flight);
        Ok(())
    }

    pub fn take_landed(&mut self) -> Vec<Landed> {
        let mut landed = Vec::new();
        self.streams.retain(|&(context, _), flights| {
            while let Some(flight) = flights.front() {
                let has_passed = flight.event.has_passed();
                if has_passed == Ok(false) {
                    return true;
                }
                landed.push((flight.ordinal, flight.number, has_passed.is_ok()));
                self.events.give_back(context, flight.event);
                flights.pop_front();
            }
            false
        });
        landed
    }

    /// The context has ended, and its work and events with it.
    pub fn take_all_of(&mut self, context: Context) -> Vec<Landed> {
        self.events.forget(context);
        (self.streams.extract_if(|&(owner, _), _| owner == context))
            .flat_map(|(_, flights)| flights)
            .map(|flight| (flight.ordinal, flight.number, true))
            .collect()
    }
}
