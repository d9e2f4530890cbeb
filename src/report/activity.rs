//! What the GPU, the link and memory were doing over a stretch of one simulation.

use std::ops::Range;

use crate::simulate::{Direction, Event};

/// About one for every two pixels of a chart.
const BINS: usize = 480;
/// A rate is averaged over this many bins on each side. Stalls and kernels alternate far faster.
const SMOOTHING: usize = 12;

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
    bins: Vec<Bin>,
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
                start,
                end,
                stall,
                across_the_link,
                ..
            } => {
                let resumed = start.saturating_add(across_the_link);
                self.spread(resumed..end, 1.0, |bin| &mut bin.running);
                let waiting = start.saturating_sub(stall)..resumed;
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

    pub fn bin_seconds(&self) -> f64 {
        self.seconds() / BINS as f64
    }

    /// A mean around each bin, in which nearer bins weigh more.
    pub fn smoothed(&self, rate: fn(&Bin) -> f64) -> impl Iterator<Item = f64> {
        (0..BINS).map(move |middle| {
            let around = middle.saturating_sub(SMOOTHING)..BINS.min(middle + SMOOTHING + 1);
            let weight = |index: usize| (SMOOTHING + 1 - index.abs_diff(middle)) as f64;
            let weighted = around.clone().map(|it| weight(it) * rate(&self.bins[it]));
            weighted.sum::<f64>() / around.map(weight).sum::<f64>()
        })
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
    fn quick_alternation_is_shown_as_its_mean() {
        let mut activity = Activity::new(0..BINS as u64);
        for start in (0..BINS as u64 / 2).step_by(4) {
            activity.spread(start..start + 1, 1.0, |bin| &mut bin.stalled);
        }
        let line = Vec::from_iter(activity.smoothed(|bin| bin.stalled));
        let (before, after) = (&line[..BINS / 2 - SMOOTHING], &line[BINS / 2 + SMOOTHING..]);
        assert!(
            before.iter().all(|it| (0.22..0.32).contains(it)),
            "{line:?}"
        );
        assert!(after.iter().all(|&it| it == 0.0));
    }

    #[test]
    fn time_is_shared_between_bins_and_memory_holds_its_level() {
        let mut activity = Activity::new(1000..1000 + BINS as u64 * 100);
        for (start, end, stall) in [(10, 900, 0), (1150, 1325, 100), (900_000, 900_100, 5)] {
            activity.add(&Event::Operation {
                work: Work::Fill,
                start,
                end,
                stall,
                across_the_link: 0,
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
