//! What the pager adds to a launch whose pages are in place, and what its planning costs.

use std::hint::black_box;

use ulms_benches::medians;
use ulms_core::paging::{Access, Operation, Pager, Touch};

const PAGE: u64 = 8 << 20;
const BLOCKS: u64 = 2000;
const OPERATIONS: usize = 100_000;

/// A loop of launches with three blocks each, beside pages that are never used and do not all fit.
struct Job {
    pager: Pager,
    block_bytes: u64,
    launches: u64,
}

impl Job {
    fn new(block_bytes: u64) -> Self {
        let mut pager = Pager::new(PAGE);
        let pages = (BLOCKS * block_bytes).div_ceil(PAGE);
        let frames = 2 * pages;
        (0..frames + 8).for_each(|page| pager.add_page(page * PAGE, page < pages));
        pager.set_capacity(frames as usize, 16);
        Self {
            pager,
            block_bytes,
            launches: 0,
        }
    }

    fn time(&mut self, planning: bool) -> f64 {
        let start = thread_nanoseconds();
        (0..OPERATIONS).for_each(|_| self.launch(planning));
        (thread_nanoseconds() - start) / OPERATIONS as f64
    }

    fn launch(&mut self, planning: bool) {
        self.launches += 1;
        let touches = [0, 1, BLOCKS / 2].map(|offset| {
            let start = (self.launches + offset) % BLOCKS * self.block_bytes;
            Touch {
                range: start..start + self.block_bytes,
                dropped: false,
            }
        });
        let ticket = self.pager.submit(Operation {
            kind: self.launches % 20,
            touches: &touches,
            access: Access::Listed,
        });
        assert!(self.pager.is_ready(ticket));
        self.pager.complete(ticket);
        if planning {
            black_box(self.pager.next_move());
        }
    }
}

/// Processor time, which other work on the machine disturbs less than it does the clock.
fn thread_nanoseconds() -> f64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}

fn main() {
    for (name, bytes) in [("4 KiB", 4 << 10), ("8 MiB", PAGE), ("64 MiB", 8 * PAGE)] {
        let (mut plain, mut planned) = (Job::new(bytes), Job::new(bytes));
        let [launch, both] = medians(7, [&mut || plain.time(false), &mut || planned.time(true)]);
        println!(
            "three blocks of {name:>6}: {launch:>6.0} ns a launch, {:>6.0} ns of planning",
            both - launch
        );
    }
}
