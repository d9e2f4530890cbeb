//! One simulation's events, boiled down to what the page shows.

use std::collections::HashMap;

use super::names::Names;
use crate::simulate::{Direction, Event, Work};

/// About one for every two pixels of a chart.
const BINS: usize = 480;

/// What happened in one slice of time.
#[derive(Clone, Copy, Default)]
pub struct Bin {
    /// Shares of the slice.
    pub running: f64,
    pub stalled: f64,
    /// In GB/s.
    pub inward: f64,
    pub outward: f64,
    /// The most device and host bytes reported in the slice, and the last.
    memory: Option<([u64; 2], [u64; 2])>,
}

/// Times are in nanoseconds.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub count: u64,
    pub running: u64,
    pub stalled: u64,
}

pub struct Profile {
    pub names: Names,
    pub bins: Vec<Bin>,
    bin_nanoseconds: f64,
    pub by_work: HashMap<Work, Cost>,
    /// By address and size: the operations that waited for the block, and the last of them.
    pub by_block: HashMap<(u64, u64), (Cost, Work)>,
}

impl Profile {
    pub fn new(total_seconds: f64) -> Self {
        Self {
            names: Names::default(),
            bins: vec![Bin::default(); BINS],
            bin_nanoseconds: (total_seconds * 1e9 / BINS as f64).max(1.0),
            by_work: HashMap::new(),
            by_block: HashMap::new(),
        }
    }

    pub fn add(&mut self, event: &Event<'_>) {
        match *event {
            Event::Name { kernel, text } => self.names.insert(kernel, text),
            Event::Operation {
                work,
                start,
                end,
                stall,
                missing,
            } => {
                self.spread(start, end, 1.0, |bin| &mut bin.running);
                self.spread(start.saturating_sub(stall), start, 1.0, |bin| {
                    &mut bin.stalled
                });
                let charge = |cost: &mut Cost| {
                    cost.count += 1;
                    cost.running += end - start;
                    cost.stalled += stall;
                };
                charge(self.by_work.entry(work).or_default());
                if let Some(block) = missing.filter(|_| stall > 0) {
                    let (cost, last) = self
                        .by_block
                        .entry(block)
                        .or_insert((Cost::default(), work));
                    charge(cost);
                    *last = work;
                }
            }
            Event::Copy {
                direction,
                start,
                end,
                bytes,
            } => {
                let speed = bytes as f64 / (end - start).max(1) as f64;
                self.spread(start, end, speed, |bin| match direction {
                    Direction::In => &mut bin.inward,
                    Direction::Out => &mut bin.outward,
                });
            }
            Event::Memory {
                time,
                device_bytes,
                host_bytes,
            } => {
                let index = self.bin_at(time);
                let ([device, host], _) = self.bins[index].memory.unwrap_or_default();
                let most = [device.max(device_bytes), host.max(host_bytes)];
                self.bins[index].memory = Some((most, [device_bytes, host_bytes]));
            }
            Event::Step { .. } => {}
        }
    }

    /// The most device and host bytes in use during each bin.
    pub fn memory(&self) -> impl Iterator<Item = [u64; 2]> {
        self.bins.iter().scan([0; 2], |level, bin| {
            let (most, last) = bin.memory.unwrap_or((*level, *level));
            *level = last;
            Some(most)
        })
    }

    /// Gives each value the time at which its bin begins, in seconds.
    pub fn over_time(&self, values: impl Iterator<Item = f64>) -> Vec<(f64, f64)> {
        (0..)
            .map(|index| f64::from(index) * self.bin_nanoseconds / 1e9)
            .zip(values)
            .collect()
    }

    fn bin_at(&self, time: u64) -> usize {
        ((time as f64 / self.bin_nanoseconds) as usize).min(BINS - 1)
    }

    /// Adds `level` to the bins between two times, in proportion to how much of each is covered.
    fn spread(&mut self, start: u64, end: u64, level: f64, field: impl Fn(&mut Bin) -> &mut f64) {
        let [from, to] = [start, end].map(|time| time as f64 / self.bin_nanoseconds);
        for index in self.bin_at(start)..=self.bin_at(end) {
            let covered = to.min(index as f64 + 1.0) - from.max(index as f64);
            *field(&mut self.bins[index]) += level * covered.max(0.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_shared_between_bins_and_memory_holds_its_level() {
        let mut profile = Profile::new(BINS as f64 * 100e-9);
        profile.add(&Event::Operation {
            work: Work::Fill,
            start: 150,
            end: 325,
            stall: 100,
            missing: Some((16, 8)),
        });
        for (time, device_bytes) in [(110, 9), (120, 4)] {
            profile.add(&Event::Memory {
                time,
                device_bytes,
                host_bytes: 0,
            });
        }
        let percent = |share: f64| (share * 100.0).round() as u32;
        let shares = profile.bins[..4]
            .iter()
            .map(|bin| (percent(bin.stalled), percent(bin.running)));
        assert_eq!(
            Vec::from_iter(shares),
            [(50, 0), (50, 50), (0, 100), (0, 25)]
        );
        assert_eq!(
            Vec::from_iter(profile.memory().take(4).map(|[device, _]| device)),
            [0, 9, 4, 4]
        );
        assert_eq!(profile.by_block[&(16, 8)].0.stalled, 100);
    }
}
