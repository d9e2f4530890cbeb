//! Explaining an illegal address, which a pointer that we did not see may have caused.

use std::sync::Once;

use cuda_sys_shim::cuda::*;
use ulms_settings::variable::MAP_ALL_FOR;

use super::{contexts, lanes};
use crate::gate::GATE;

const MOST_NAMES: usize = 8;

/// The program may have learned of a fault from a call that we do not see, and be about to end.
pub fn explain_if_faulted() {
    // SAFETY: the legacy stream's handle is always valid.
    let query = || unsafe { cuStreamQuery(CU_STREAM_LEGACY) }.check();
    if GATE.is_paging() && !crate::captures::is_any_under_way() {
        let errors = contexts::all()
            .into_iter()
            .map(|it| it.context.within(query));
        errors.filter_map(Result::err).for_each(explain);
    }
}

/// Call with each error that the program is given, and before a broken context's fences are retired.
#[cold]
pub fn explain(error: CUresult) {
    static ONCE: Once = Once::new();
    if error != CUDA_ERROR_ILLEGAL_ADDRESS || !GATE.is_paging() {
        return;
    }
    ONCE.call_once(|| {
            let mut kernels = Vec::from_iter(lanes::all().iter().flat_map(|it| it.kernels_in_flight()));
            kernels.sort_by_cached_key(|kernel| (!kernel.is_custom, kernel.name.clone()));
            let mut names = Vec::from_iter(kernels.iter().map(|kernel| &*kernel.name));
            names.dedup();
            let more = match names.len().saturating_sub(MOST_NAMES) {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            names.truncate(MOST_NAMES);
            let in_flight = match names.join(", ") {
                none if none.is_empty() => "none that ulms saw".into(),
                some => some + &more,
            };
            log!(
                Error,
                "a kernel used an illegal address, and paging may be the cause: the kernel may reach \
                 memory by a disguised pointer.\n  Kernels in flight: {in_flight}\n  To run such a \
                 kernel with all memory mapped, set {MAP_ALL_FOR} to a part of its name, or to `all`."
            );
        });
}
