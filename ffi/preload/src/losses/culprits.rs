//! The kernels that cost more than their share of paging, and the advice that follows from them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ulms_core::roles::role_of;
use ulms_settings::{Counters, Size};

use super::in_place::Footprint;
use crate::kernels::Kernel;
use crate::runtime::{lock, try_lock};
use crate::work::Work;

/// Enough of a kernel's name to recognise it.
const NAME_CHARS: usize = 60;

/// The nanoseconds that each has cost, by the number of its reason and by its kind.
static BLAMED: Mutex<BTreeMap<(u8, u64), (Culprit, u64)>> = Mutex::new(BTreeMap::new());

/// Nanoseconds lost to what is done only once. Relaxed: it publishes nothing.
static EXCUSED: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
pub enum Reason {
    /// It may touch anything, so all memory is mapped for it.
    Unbounded,
    InPlace(Footprint),
    /// Its blocks must be searched for addresses first.
    Searching,
}

impl Reason {
    const COUNT: u8 = 3;

    fn number(self) -> u8 {
        match self {
            Self::Unbounded => 0,
            Self::InPlace(_) => 1,
            Self::Searching => 2,
        }
    }
}

#[derive(Clone)]
pub struct Culprit {
    kind: u64,
    reason: Reason,
    subject: Subject,
}

#[derive(Clone)]
enum Subject {
    Kernel(Arc<Kernel>),
    Graph,
    Unknown,
}

impl Culprit {
    pub fn of(work: &Work, reason: Reason) -> Self {
        let subject = match work {
            Work::Launch(launch) => Subject::Kernel(launch.kernel.clone()),
            Work::Graph(_) => Subject::Graph,
            _ => Subject::Unknown,
        };
        let kind = work.kind();
        Self {
            kind,
            reason,
            subject,
        }
    }

    fn name(&self) -> String {
        match &self.subject {
            Subject::Graph => "a CUDA graph".into(),
            Subject::Unknown => "a launch that shows no arguments".into(),
            Subject::Kernel(kernel) => match role_of(&kernel.name) {
                Some(role) => format!("a kernel for {role}"),
                None => {
                    let shown = kernel.name.chars().take(NAME_CHARS);
                    format!(
                        "kernel {}",
                        String::from_iter(shown.flat_map(char::escape_debug))
                    )
                }
            },
        }
    }

    fn advice(&self, on_card: u64) -> String {
        let name = self.name();
        match self.reason {
            Reason::Unbounded => format!(
                "the chief cause is {name}, which may follow pointers that ulms cannot see and so must have all memory mapped; call it less often, or use another"
            ),
            Reason::Searching => format!(
                "the chief cause is {name}, whose tensors must be searched for pointers before it runs; launch it less often, on more data at a time"
            ),
            Reason::InPlace(it) if it.largest_block > on_card => format!(
                "the chief cause is {name}, which works across the link on a tensor of {} that is larger than the budget; split that tensor, as with a smaller batch, or give it {} more GPU memory",
                Size(it.largest_block),
                Size(it.on_host)
            ),
            Reason::InPlace(it) => format!(
                "the chief cause is {name}, which uses {} at once and so works across the link; use a smaller batch, or give it {} more GPU memory",
                Size(it.total),
                Size(it.on_host)
            ),
        }
    }
}

pub fn blame(culprit: &Culprit, nanos: u64) {
    let key = (culprit.reason.number(), culprit.kind);
    let mut blamed = lock(&BLAMED);
    let (_, total) = blamed.entry(key).or_insert_with(|| (culprit.clone(), 0));
    *total += nanos;
}

/// A longer run would not lose this time again, so it has no say in the advice.
pub fn excuse(nanos: u64) {
    EXCUSED.fetch_add(nanos, Relaxed);
}

/// The one change that is most likely to help.
pub fn advice(counters: &Counters) -> String {
    let [lost, allocated, on_card, on_host] = [
        &counters.lost_nanoseconds,
        &counters.peak_allocated_bytes,
        &counters.peak_device_bytes,
        &counters.peak_host_bytes,
    ]
    .map(|it| it.load(Relaxed));
    let recurring = lost.saturating_sub(EXCUSED.load(Relaxed));
    // A signal handler may be exiting from under the holder of the lock.
    let blamed = try_lock(&BLAMED).map(|it| it.clone()).unwrap_or_default();
    for reason in 0..Reason::COUNT {
        let alike = blamed.range((reason, 0)..=(reason, u64::MAX));
        let alike = alike.map(|(_, it)| it);
        if alike.clone().map(|(_, nanos)| nanos).sum::<u64>() > recurring / 2
            && let Some((worst, _)) = alike.max_by_key(|(_, nanos)| nanos)
        {
            return worst.advice(on_card);
        }
    }
    // Partly used pages can make a job page although its allocations alone would fit.
    let lacking = allocated.checked_sub(on_card).filter(|&it| it > 0);
    format!(
        "with {} more GPU memory the job would fit, and `ulms report` prices the budgets in between",
        Size(lacking.unwrap_or(on_host))
    )
}
