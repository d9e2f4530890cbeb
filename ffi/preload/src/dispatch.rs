//! The path of every call that queues work: straight to the driver while the job fits, and
//! otherwise through the engine.

use cuda_sys_shim::cuda::CUresult;
use ulms_core::gate::Pass;

use crate::driver::{Result, Stream};
use crate::work::Work;
use crate::{captures, gate, paged, recorder, unified};

/// Makes the call, once the memory that `describe` names is in place.
#[inline]
pub fn submit(
    stream: Stream,
    call: impl Fn() -> CUresult,
    describe: impl FnOnce() -> Work,
) -> Result {
    let pass = gate::enter();
    let is_observed = pass.is_tracked() || recorder::is_on() || unified::is_chosen();
    if is_observed {
        submit_observed(&pass, stream, &call, describe)
    } else {
        call()
    }
    .check()
}

#[cold]
fn submit_observed(
    pass: &Pass<'_>,
    stream: Stream,
    call: &dyn Fn() -> CUresult,
    describe: impl FnOnce() -> Work,
) -> CUresult {
    recorder::in_driver(|| submit_work(pass, stream, call, &describe()))
}

fn submit_work(
    pass: &Pass<'_>,
    stream: Stream,
    call: &dyn Fn() -> CUresult,
    work: &Work,
) -> CUresult {
    match (captures::include(stream), work) {
        (Ok(false), _) => {}
        // Nothing runs now, and the graph is read when it is instantiated.
        (Ok(true), Work::Transfers(transfers)) if pass.is_tracked() => {
            return paged::while_mapped(transfers, call);
        }
        (Ok(true), _) => return call(),
        (Err(error), _) => return error,
    }
    let recorded = || recorder::time(stream, work, call);
    if pass.is_tracked() {
        paged::run(Some(pass), stream, work, &recorded)
    } else if unified::is_chosen() {
        unified::run(stream, work, &recorded)
    } else {
        recorded()
    }
}
