//! Slots, in pinned host memory.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use cuda_sys_shim::cuda::*;
use ulms_core::paging::Tier;
use ulms_platform::Kind;
use ulms_settings::Claim;

use super::source::{Aliases, Owned, Source};
use crate::driver::{Context, RelaxedCapture};
use crate::paged::neighbours::pinned_by_others;
use crate::runtime::settings;
use crate::statistics::counters;

/// Pinning is mostly the kernel zeroing pages, which goes faster on several threads.
const PINNING_THREADS: usize = 8;
/// Less than this is not worth a thread.
const LEAST_BYTES_FOR_A_THREAD: u64 = 8 << 20;

/// What this process may pin now, on all of its devices.
pub fn host_limit() -> u64 {
    Limit::now().beside_others()
}

/// How much more that leaves.
pub fn host_room() -> u64 {
    host_limit().saturating_sub(counters().host_bytes.load(Relaxed))
}

struct Limit {
    own: u64,
    /// That of all the user's jobs together, if this one shares it.
    shared: Option<u64>,
    /// Its own counts on memory that others had pinned, and may never have been ours to have.
    counts_on_others: bool,
}

impl Limit {
    fn now() -> Self {
        // Read when paging is first near, so that it reflects what the program has taken for itself.
        static OWN: OnceLock<(u64, bool)> = OnceLock::new();
        let others = pinned_by_others();
        let &(own, counts_on_others) =
            OWN.get_or_init(|| (settings().host_limit_after(others), others > 0));
        let shared = settings().shared_host_limit(others + counters().host_bytes.load(Relaxed));
        Self {
            own,
            shared,
            counts_on_others,
        }
    }

    fn beside_others(&self) -> u64 {
        match self.shared.map(|all| (all, pinned_by_others())) {
            Some((all, others)) if others > 0 || self.counts_on_others => {
                self.own.min(all.saturating_sub(others))
            }
            _ => self.own,
        }
    }
}

pub fn source(
    device: CUdevice,
    kind: Kind,
    aliases: Aliases,
    claim: &'static Claim,
) -> Arc<Source> {
    Arc::new(Source {
        device,
        tier: Tier::Host,
        kind,
        aliases,
        statistics: [&counters().host_bytes, &counters().peak_host_bytes],
        claimed: &claim.pinned,
    })
}

/// As many of `count` slots as the driver and the limit give, with their aliases mapped. Each
/// source gives what those before it could not.
pub fn create(
    sources: &[Arc<Source>],
    count: usize,
    page_bytes: u64,
    context: Context,
) -> Vec<Owned> {
    let mut slots = Vec::new();
    for source in sources {
        if slots.len() < count {
            slots.extend(create_from(
                source,
                count - slots.len(),
                page_bytes,
                context,
            ));
        }
    }
    slots
}

fn create_from(
    source: &Arc<Source>,
    count: usize,
    page_bytes: u64,
    context: Context,
) -> Vec<Owned> {
    // Another job may be pinning too, so each slot is checked against what that has by then.
    let (begun, limit) = (AtomicUsize::new(0), Limit::now());
    let pin_one = |_| {
        let mut slot = source.create(page_bytes, limit.beside_others()).ok()?;
        slot.map_alias().ok().map(|()| slot)
    };
    let pin_some = || {
        let _relaxed = RelaxedCapture::begin();
        // Relaxed: the counter only shares out the work.
        let share = (0..).take_while(|_| begun.fetch_add(1, Relaxed) < count);
        // A full node is slow to refuse, so each thread asks it only once.
        let slots = context.within(|| Ok(Vec::from_iter(share.map_while(pin_one))));
        slots.unwrap_or_default()
    };
    let threads = (count as u64 * page_bytes / LEAST_BYTES_FOR_A_THREAD) as usize;
    std::thread::scope(|scope| {
        let spawn = |_| {
            std::thread::Builder::new()
                .spawn_scoped(scope, pin_some)
                .ok()
        };
        let helpers = (1..threads.min(PINNING_THREADS)).filter_map(spawn);
        let helpers: Vec<_> = crate::signals::without_signals(|| helpers.collect());
        let mut slots = pin_some();
        slots.extend(
            helpers
                .into_iter()
                .filter_map(|it| it.join().ok())
                .flatten(),
        );
        slots
    })
}
