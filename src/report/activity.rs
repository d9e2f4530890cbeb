//! What the GPU, the link and memory were doing over a stretch of one simulation.

use std::ops::Range;

use crate::simulate::{Direction, Event};

/// About one for every two pixels of a chart.
const BINS: usize = 480;

/// Bytes on the device, and on the host.
type Memory = [u64; 2];

/// What happened in one slice of time.
#[derive(Clone, Copy, Default)]
pub struct Bin {
    /// Shares of the slice.
    pub running: f64,
    pub stalled: f64,
    /// In GB/s.
    pub inward: f64,
    pub outward: f64,
    /// The most reported in the slice, and the last.
    memory: Option<(Memory, Memory)>,
}

pub struct Activity {
    /// In nanoseconds.
    stretch: Range<u64>,
    pub bins: Vec<Bin>,
    memory_before: Memory,
}

impl Activity {
    pub fn new(stretch: Range<u64>) -> Self {
        Self {
            stretch: stretch.start..stretch.end.max(stretch.start + 1),
            bins: vec![Bin::default(); BINS],
            memory_before: [0; 2],
        }
    }

    pub fn add(&mut self, event: &Event<'_>) {
        match *event {
            Event::Operation {
                start, end, stall, ..
            } => {
                self.spread(start..end, 1.0, |bin| &mut bin.running);
                let waiting = start.saturating_sub(stall)..start;
                self.spread(waiting, 1.0, |bin| &mut bin.stalled);
            }
            Event::Copy {
                direction,
                start,
                end,
                bytes,
            } => {
                let speed = bytes as f64 / (end - start).max(1) as f64;
                self.spread(start..end, speed, |bin| match direction {
                    Direction::In => &mut bin.inward,
                    Direction::Out => &mut bin.outward,
                });
            }
            Event::Memory {
                time,
                device_bytes,
                host_bytes,
            } => self.note_memory(time, [device_bytes, host_bytes]),
            Event::Name { .. } | Event::Step { .. } => {}
        }
    }

    pub fn seconds(&self) -> f64 {
        (self.stretch.end - self.stretch.start) as f64 / 1e9
    }

    /// The most memory in use during each bin.
    pub fn memory(&self) -> impl Iterator<Item = Memory> {
        self.bins.iter().scan(self.memory_before, |level, bin| {
            let (most, last) = bin.memory.unwrap_or((*level, *level));
            Some(larger(most, std::mem::replace(level, last)))
        })
    }

    fn note_memory(&mut self, time: u64, now: Memory) {
        if time < self.stretch.start {
            self.memory_before = now;
        } else if time <= self.stretch.end {
            let index = (self.position(time) as usize).min(BINS - 1);
            let (most, _) = self.bins[index].memory.unwrap_or_default();
            self.bins[index].memory = Some((larger(most, now), now));
        }
    }

    /// A time as a number of bins, held within the stretch.
    fn position(&self, time: u64) -> f64 {
        let Range { start, end } = self.stretch;
        (time.clamp(start, end) - start) as f64 / (end - start) as f64 * BINS as f64
    }

    /// Adds `level` to the bins that `times` covers, in proportion to how much of each.
    fn spread(&mut self, times: Range<u64>, level: f64, field: impl Fn(&mut Bin) -> &mut f64) {
        let (from, to) = (self.position(times.start), self.position(times.end));
        for index in from as usize..to.ceil() as usize {
            let covered = to.min(index as f64 + 1.0) - from.max(index as f64);
            *field(&mut self.bins[index]) += level * covered;
        }
    }
}

fn larger(one: Memory, other: Memory) -> Memory {
    [0, 1].map(|side| one[side].max(other[side]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulate::Work;

    #[test]
    fn time_is_shared_between_bins_and_memory_holds_its_level() {
        let mut activity = Activity::new(1000..1000 + BINS as u64 * 100);
        for (start, end, stall) in [(10, 900, 0), (1150, 1325, 100), (900_000, 900_100, 5)] {
            activity.add(&Event::Operation {
                work: Work::Fill,
                start,
                end,
                stall,
                missing: None,
            });
        }
        for (time, device_bytes) in [(5, 2), (1110, 9), (1120, 4), (1310, 1), (900_000, 99)] {
            activity.note_memory(time, [device_bytes, 0]);
        }
        let percent = |share: f64| (share * 100.0).round() as u32;
        let shares = activity
            .bins
            .iter()
            .map(|bin| (percent(bin.stalled), percent(bin.running)));
        let mut expected = vec![(50, 0), (50, 50), (0, 100), (0, 25)];
        expected.resize(BINS, (0, 0));
        assert_eq!(Vec::from_iter(shares), expected);
        let mut expected = vec![2, 9, 4, 4];
        expected.resize(BINS, 1);
        let levels = activity.memory().map(|[device, _]| device);
        assert_eq!(Vec::from_iter(levels), expected);
    }
}
