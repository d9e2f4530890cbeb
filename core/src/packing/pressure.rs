//! Whether the link is what the job waits for.

use core::time::Duration;

use crate::tuning::TUNING;

/// A leaky bucket, filled by the time that the GPU stands idle waiting for copies.
#[derive(Default)]
pub struct Pressure {
    level: Duration,
    is_high: bool,
}

impl Pressure {
    /// Time has passed, during which the GPU was starved or was not.
    pub fn pass(&mut self, time: Duration, was_starved: bool) {
        self.level = if was_starved {
            (self.level + time.min(TUNING.most_pressure) * TUNING.pressure_weight)
                .min(TUNING.most_pressure)
        } else {
            self.level.saturating_sub(time)
        };
        self.is_high =
            self.level >= TUNING.pressure_to_begin || (self.is_high && !self.level.is_zero());
    }

    /// Whether fewer bytes would make the job faster.
    pub fn is_high(&self) -> bool {
        self.is_high
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(pressure: &mut Pressure, steps: usize, starved_micros: u64) -> usize {
        let is_high = |_: &usize| {
            pressure.pass(Duration::from_micros(starved_micros), true);
            pressure.pass(Duration::from_millis(100), false);
            pressure.is_high()
        };
        (0..steps).filter(is_high).count()
    }

    #[test]
    fn follows_the_waiting_and_ignores_a_little() {
        let pressure = &mut Pressure::default();
        assert_eq!(run(pressure, 1000, 200), 0);
        assert_eq!(run(pressure, 1000, 2000), 1000);
        assert_eq!(run(pressure, 1000, 0), 98);
    }
}
