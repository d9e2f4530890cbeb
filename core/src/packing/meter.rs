//! How fast the link, or the packing kernels, can work on this machine.

use core::time::Duration;

/// Work is seen to end late, and may have had to queue, so the best speed seen is the truest.
#[derive(Default)]
pub struct Meter {
    under_way: usize,
    /// Since it was last idle.
    time: Duration,
    bytes: u64,
    best: f64,
}

impl Meter {
    /// A piece of work has been queued.
    pub fn begin(&mut self) {
        if self.under_way == 0 {
            (self.time, self.bytes) = (Duration::ZERO, 0);
        }
        self.under_way += 1;
    }

    /// Time has passed.
    pub fn pass(&mut self, time: Duration) {
        self.time += time;
    }

    /// One has ended, having dealt with `bytes`.
    pub fn end(&mut self, bytes: u64) {
        self.under_way -= 1;
        self.bytes += bytes;
        if !self.time.is_zero() {
            self.best = self.best.max(self.bytes as f64 / self.time.as_secs_f64());
        }
    }

    /// Whether any work is under way.
    pub fn is_busy(&self) -> bool {
        self.under_way > 0
    }

    /// In bytes a second, or zero before any work has ended.
    pub fn speed(&self) -> f64 {
        self.best
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_idleness_nor_a_late_look_misleads_it() {
        let mut meter = Meter::default();
        for (idle, busy) in [(9, 5), (100, 2), (0, 8)] {
            meter.pass(Duration::from_secs(idle));
            (0..2).for_each(|_| meter.begin());
            meter.pass(Duration::from_secs(busy));
            (0..2).for_each(|_| meter.end(1000));
        }
        assert_eq!((meter.speed(), meter.is_busy()), (1000.0, false));
    }
}
