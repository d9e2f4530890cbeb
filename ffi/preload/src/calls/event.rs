//! Events, which order streams and so take their turn among relayed launches.

use cuda_sys_shim::cuda::*;

use super::call::{Call, Real};
use crate::driver::{Event, Result, Stream};
use crate::{recorder, relay};

/// Flags are for captures, so a call that has any is left for the driver to judge.
fn use_in_turn(
    call: &Call<impl Real>,
    (event, stream, flags): (CUevent, CUstream, u32),
    use_event: fn(Event, Stream) -> Result,
) -> Result {
    let (event, stream) = (Event(event), call.stream(stream));
    if flags == 0 && !event.0.is_null() && relay::is_open_to(stream) {
        relay::call_with_event(move || use_event(event, stream));
        return Ok(());
    }
    relay::catch_up().and_then(|()| call.forward())
}

pub fn record(call: &Call<impl Real>, event: CUevent, stream: CUstream, flags: u32) -> Result {
    use_in_turn(call, (event, stream, flags), Event::record)
}

pub fn wait(call: &Call<impl Real>, stream: CUstream, event: CUevent, flags: u32) -> Result {
    // SAFETY: the driver checks both handles.
    let wait = |event: Event, on: Stream| unsafe { cuStreamWaitEvent(on.0, event.0, 0) }.check();
    use_in_turn(call, (event, stream, flags), wait)
}

/// A call that reads an event.
pub fn after_uses(call: &Call<impl Real>) -> Result {
    relay::catch_up_with_events().and_then(|()| call.forward())
}

/// One stream waits for another through an event that is destroyed straight away.
pub fn destroy(call: &Call<impl Real>, event: CUevent) -> Result {
    if event.is_null() || !relay::is_behind_with_events() {
        return after_uses(call);
    }
    let event = Event(event);
    relay::call(move || {
        event.destroy();
        Ok(())
    });
    Ok(())
}

pub fn synchronize(call: &Call<impl Real>) -> Result {
    recorder::in_driver(|| after_uses(call))
}

/// Another process can see that an event is yet to be recorded.
pub fn share(call: &Call<impl Real>) -> Result {
    relay::forbid(format_args!("an event is shared with another process"));
    relay::catch_up().and_then(|()| call.forward())
}
