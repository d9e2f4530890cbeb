//! The link between host and device: one queue of copies in each direction.

use std::collections::VecDeque;

use ulms_core::engine::Direction;

/// The link's speeds in GB/s, which is bytes per nanosecond. The defaults are an H100's on PCIe 5.
#[derive(Clone, Copy, clap::Args)]
pub struct Speeds {
    /// Speed of copies to the device, in GB/s
    #[arg(long, value_name = "GB/S", default_value = "43", value_parser = speed)]
    pub link_in: f64,
    /// Speed of copies to the host, in GB/s
    #[arg(long, value_name = "GB/S", default_value = "48", value_parser = speed)]
    pub link_out: f64,
    /// Speed each way while both run, in GB/s [default: 29, scaled with the other two]
    #[arg(long, value_name = "GB/S", value_parser = speed)]
    pub link_both: Option<f64>,
    /// What packing keeps off the link.
    #[command(flatten)]
    pub savings: super::packing::Savings,
}

impl Speeds {
    fn of(self, direction: Direction, both_run: bool) -> f64 {
        let alone = if direction == Direction::In {
            self.link_in
        } else {
            self.link_out
        };
        let shared = self
            .link_both
            .unwrap_or(29.0 * (self.link_in + self.link_out) / (43.0 + 48.0));
        if both_run { shared.min(alone) } else { alone }
    }
}

fn speed(text: &str) -> Result<f64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let number = lower
        .strip_suffix("gb/s")
        .unwrap_or(&lower)
        .trim_end()
        .parse()
        .ok();
    number
        .filter(|speed| (0.01..=1e5).contains(speed))
        .ok_or_else(|| "expected GB/s between 0.01 and 100000, such as 43".into())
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
        bytes as f64 / self.speeds.link_in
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
