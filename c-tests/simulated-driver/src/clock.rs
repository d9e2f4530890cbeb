//! Vector clocks. One type says what an operation waits for, what an event stands for, what has
//! finished and what the host knows to have finished.

/// For each queue, a count of its operations.
#[derive(Clone, Default)]
pub struct Clock(Vec<u64>);

impl Clock {
    pub fn get(&self, queue: usize) -> u64 {
        self.0.get(queue).copied().unwrap_or(0)
    }

    pub fn set(&mut self, queue: usize, count: u64) {
        self.0.resize(self.0.len().max(queue + 1), 0);
        self.0[queue] = count;
    }

    pub fn covers(&self, other: &Self) -> bool {
        (0..other.0.len()).all(|queue| self.get(queue) >= other.0[queue])
    }

    /// Grows to include everything in `other`.
    pub fn join(&mut self, other: &Self) {
        for (queue, &count) in other.0.iter().enumerate() {
            self.set(queue, self.get(queue).max(count));
        }
    }

    /// Shrinks to what `other` also includes.
    pub fn meet(&mut self, other: &Self) {
        for (queue, count) in self.0.iter_mut().enumerate() {
            *count = other.get(queue).min(*count);
        }
    }
}
