//! The time that paging costs the job, and what is to blame.
//!
//! Time is lost when a thread is held while the GPUs have no work, when a kernel works across the
//! link, and to the engine's own work. Only the slow paths look at a clock for this. Every atomic
//! here is Relaxed, since they are statistics and publish nothing.

mod culprits;
mod in_place;

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use cuda_sys_shim::cuda::{CUdevice, CUresult};
use ulms_core::costs::{PACKING_SPEED, TRACKING};
use ulms_core::engine::{Kernel, Run};
use ulms_core::paging::Touch;

use crate::driver::Stream;
use crate::gate::GATE;
use crate::statistics::counters;
use crate::work::Work;
pub use culprits::advice;
use culprits::{Culprit, Reason};
use in_place::Footprint;
pub use in_place::before_end_of;

/// Launches with no framework cost less, so one part in this many of their time is lost at most.
const TRACKING_DIVISOR: u64 = 4;
/// A worker looks more often than this while paged launches go on. In nanoseconds.
const LONGEST_WATCH: u64 = 5_000_000;

/// A bit for each GPU that had work at its worker's last look.
static BUSY: AtomicU64 = AtomicU64::new(0);
/// Before this, the GPUs had work or the time has been counted. So threads that wait together count once.
static ACCOUNTED_UNTIL: AtomicU64 = AtomicU64::new(0);
/// The counts of launches and of relayed calls at the last look.
static SEEN: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// Time that the relay has lost, which costs the job nothing if it is made up before anyone waits.
static RELAYS_LAG: AtomicU64 = AtomicU64::new(0);
static RELAYS_WAITERS: AtomicU64 = AtomicU64::new(0);

thread_local!(static IS_RELAY: Cell<bool> = const { Cell::new(false) });
thread_local!(static TOLL: Cell<Toll> = const { Cell::new(Toll::NONE) });

/// What the work that a thread is about to queue has lost so far, in nanoseconds.
#[derive(Clone, Copy)]
struct Toll {
    waiting: u64,
    searching: u64,
    /// If it will use some of its pages in host memory.
    footprint: Option<Footprint>,
}

impl Toll {
    const NONE: Self = Self {
        waiting: 0,
        searching: 0,
        footprint: None,
    };
}

fn now() -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_nanos() as u64
}

fn count(nanos: u64) {
    counters().lost_nanoseconds.fetch_add(nanos, Relaxed);
}

/// While it lives, a thread of the program is held up by paging.
pub struct Hold {
    began: u64,
    purpose: Purpose,
}

/// The first two are for the sake of the work that the thread is about to queue.
pub enum Purpose {
    Waiting,
    /// For addresses, in the work's blocks.
    Searching,
    /// Something that is done once, such as pinning.
    Preparing,
}

impl Hold {
    pub fn begin(purpose: Purpose) -> Self {
        counters().note_paging();
        let began = now();
        Self { began, purpose }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if BUSY.load(Relaxed) == 0 {
            let now = now();
            let lost = now.saturating_sub(ACCOUNTED_UNTIL.fetch_max(now, Relaxed).max(self.began));
            match IS_RELAY.get() && RELAYS_WAITERS.load(Relaxed) == 0 {
                true => drop(RELAYS_LAG.fetch_add(lost, Relaxed)),
                false => count(lost),
            }
            let mut toll = TOLL.get();
            match self.purpose {
                Purpose::Waiting => toll.waiting += lost,
                Purpose::Searching => toll.searching += lost,
                Purpose::Preparing => culprits::excuse(lost),
            }
            TOLL.set(toll);
        }
    }
}

pub fn become_relay() {
    IS_RELAY.set(true);
}

/// The relay has no task left. If the GPUs have no work either, it is the program that they wait for.
pub fn note_relay_idle() {
    if BUSY.load(Relaxed) == 0 && RELAYS_WAITERS.load(Relaxed) == 0 {
        RELAYS_LAG.store(0, Relaxed);
    }
}

/// While it lives, a thread of the program waits for the relay.
pub struct WaitForRelay(());

impl WaitForRelay {
    pub fn begin() -> Self {
        RELAYS_WAITERS.fetch_add(1, Relaxed);
        count(RELAYS_LAG.swap(0, Relaxed));
        Self(())
    }
}

impl Drop for WaitForRelay {
    fn drop(&mut self) {
        RELAYS_WAITERS.fetch_sub(1, Relaxed);
    }
}

/// A worker has looked whether its GPU has work left, as it last did at `last_look`.
pub fn note_look(device: CUdevice, is_busy: bool, last_look: Option<Instant>) {
    let bit = 1_u64.wrapping_shl(device as u32);
    let was_busy = BUSY.load(Relaxed) & bit != 0;
    if is_busy != was_busy {
        BUSY.fetch_xor(bit, Relaxed);
    }
    if is_busy || !(was_busy || GATE.is_paging()) {
        return;
    }
    let passed = last_look.map_or(0, |then| then.elapsed().as_nanos() as u64);
    let [launches, relayed] =
        [&counters().launches, &counters().relayed_calls].map(|it| it.load(Relaxed));
    let [new, relayed] = [(launches, &SEEN[0]), (relayed, &SEEN[1])]
        .map(|(now, seen)| now.saturating_sub(seen.swap(now, Relaxed)));
    let new = new.saturating_sub(relayed);
    if was_busy {
        // The work ended at some time between the two looks.
        ACCOUNTED_UNTIL.fetch_max(now().saturating_sub(passed / 2), Relaxed);
    } else {
        counters().note_paging();
        // The GPU keeps up with the host, so what these launches cost the host, they cost the job.
        count(((new as f64 * TRACKING) as u64).min(passed.min(LONGEST_WATCH) / TRACKING_DIVISOR));
    }
}

/// A packing kernel is launched. If the GPU has work, that is held up.
pub fn note_packing(device: CUdevice, run: &Run) {
    if matches!(run.kernel, Kernel::Pack | Kernel::Unpack)
        && BUSY.load(Relaxed) & 1_u64.wrapping_shl(device as u32) != 0
    {
        count((run.data.bytes(run.plain.bytes) as f64 / PACKING_SPEED) as u64);
    }
}

/// The work that this thread is about to queue will use some of its pages in host memory.
pub fn note_in_place(touches: &[Touch], page_bytes: u64, is_on_host: impl Fn(u64) -> bool) {
    let footprint = Some(Footprint::of(touches, page_bytes, is_on_host));
    TOLL.set(Toll {
        footprint,
        ..TOLL.get()
    });
}

/// Makes the call that queues `work`, and lays at its door what it has cost and will. A kernel is
/// watched only until its habits are known.
#[inline]
pub fn charge(
    work: &Work,
    is_unbounded: bool,
    is_watched: bool,
    stream: Stream,
    call: &dyn Fn() -> CUresult,
) -> CUresult {
    let Toll {
        waiting,
        searching,
        footprint,
    } = TOLL.replace(Toll::NONE);
    if searching > 0 && is_watched {
        culprits::excuse(searching);
    } else if searching > 0 {
        culprits::blame(&Culprit::of(work, Reason::Searching), searching);
    }
    let reason = match footprint {
        _ if matches!(work, Work::Transfers(_)) => return call(),
        None if waiting == 0 || !is_unbounded => return call(),
        Some(footprint) if !is_unbounded => Reason::InPlace(footprint),
        _ => Reason::Unbounded,
    };
    let culprit = Culprit::of(work, reason);
    culprits::blame(&culprit, waiting);
    match footprint {
        Some(footprint) => in_place::time(footprint, stream, call, move |lost| {
            count(lost);
            culprits::blame(&culprit, lost);
        }),
        None => call(),
    }
}
