//! The link between host and device: one queue of copies in each direction.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use ulms_core::engine::Direction;

/// The link's speeds in GB/s, which is bytes per nanosecond.
#[derive(Clone, Copy)]
pub struct Speeds {
    pub inward: f64,
    pub outward: f64,
    /// Each way, while both run.
    pub both: f64,
}

impl Speeds {
    pub const PLAUSIBLE: RangeInclusive<f64> = 0.01..=1e5;

    fn of(self, direction: Direction, both_run: bool) -> f64 {
        let alone = match direction {
            Direction::In => self.inward,
            Direction::Out => self.outward,
        };
        if both_run {
            self.both.min(alone)
        } else {
            alone
        }
    }
}

/// A page's copy. Times are in nanoseconds.
pub struct Transfer {
    pub direction: Direction,
    pub page: u64,
    pub bytes: u64,
    pub start: f64,
    pub end: f64,
    bytes_left: f64,
}

pub struct Link {
    speeds: Speeds,
    now: f64,
    queues: [VecDeque<Transfer>; 2],
    /// Copies that have ended, oldest first.
    pub ended: VecDeque<Transfer>,
}

impl Link {
    pub fn new(speeds: Speeds) -> Self {
        Self {
            speeds,
            now: 0.0,
            queues: Default::default(),
            ended: VecDeque::new(),
        }
    }

    /// How long a kernel takes to read `bytes` from host memory in place.
    pub fn read_in_place(&self, bytes: u64) -> f64 {
        bytes as f64 / self.speeds.inward
    }

    pub fn enqueue(&mut self, time: f64, direction: Direction, page: u64, bytes: u64) {
        self.advance(time);
        let transfer = Transfer {
            direction,
            page,
            bytes,
            start: time,
            end: time,
            bytes_left: bytes as f64,
        };
        self.queues[direction as usize].push_back(transfer);
    }

    /// When the next copy ends, and in which queue.
    pub fn next_end(&self) -> Option<(f64, Direction)> {
        let firsts = self.queues.iter().filter_map(VecDeque::front);
        firsts
            .map(|first| {
                (
                    self.now + first.bytes_left / self.speed(first.direction),
                    first.direction,
                )
            })
            .min_by(|a, b| a.0.total_cmp(&b.0))
    }

    pub fn advance(&mut self, time: f64) {
        while let Some((end, direction)) = self.next_end().filter(|(end, _)| *end <= time) {
            self.flow_until(end);
            let queue = &mut self.queues[direction as usize];
            self.ended.extend(
                queue
                    .pop_front()
                    .map(|transfer| Transfer { end, ..transfer }),
            );
            if let Some(next) = queue.front_mut() {
                next.start = end;
            }
        }
        self.flow_until(time.max(self.now));
    }

    /// Waits from `time` until one queue is empty, and returns when that is.
    pub fn drain(&mut self, time: f64, direction: Direction) -> f64 {
        self.advance(time);
        while !self.queues[direction as usize].is_empty()
            && let Some((end, _)) = self.next_end()
        {
            self.advance(end);
        }
        self.now
    }

    fn speed(&self, direction: Direction) -> f64 {
        self.speeds
            .of(direction, self.queues.iter().all(|queue| !queue.is_empty()))
    }

    fn flow_until(&mut self, time: f64) {
        for direction in [Direction::In, Direction::Out] {
            let bytes = (time - self.now) * self.speed(direction);
            if let Some(first) = self.queues[direction as usize].front_mut() {
                first.bytes_left = (first.bytes_left - bytes).max(0.0);
            }
        }
        self.now = time;
    }
}
