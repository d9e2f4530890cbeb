//! The graph captures under way. While there is one, some calls of ours would spoil it.

use std::cell::RefCell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::driver::{Context, Result, Stream};
use crate::runtime::lock;

/// It changes rarely, so it takes the strongest ordering: a capture is counted before it begins, and
/// no thread may miss that.
static COUNT: AtomicUsize = AtomicUsize::new(0);
/// By the stream that each began in.
static ON_SHARED_STREAMS: Mutex<Vec<(Stream, Capture)>> = Mutex::new(Vec::new());
thread_local!(static ON_OWN_STREAM: RefCell<Option<Capture>> = const { RefCell::new(None) });

/// Counted for as long as it lives.
pub struct Capture(Option<Context>);

impl Capture {
    /// Call before the driver begins it.
    pub fn announce(stream: Stream) -> Self {
        COUNT.fetch_add(1, SeqCst);
        Self(stream.context().ok())
    }

    /// It lasts until [`end`], or until its stream goes with its thread or its context.
    pub fn has_begun_in(self, stream: Stream) {
        match stream {
            Stream::PER_THREAD => drop(ON_OWN_STREAM.try_with(|own| own.replace(Some(self)))),
            _ => lock(&ON_SHARED_STREAMS).push((stream, self)),
        }
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, SeqCst);
    }
}

/// Takes the capture that began in `stream`, if there is one.
pub fn end(stream: Stream) -> Option<Capture> {
    if stream == Stream::PER_THREAD {
        return ON_OWN_STREAM.try_with(RefCell::take).ok()?;
    }
    let mut captures = lock(&ON_SHARED_STREAMS);
    let index = captures.iter().position(|(origin, _)| *origin == stream)?;
    Some(captures.swap_remove(index).1)
}

pub fn forget_context(context: Context) {
    lock(&ON_SHARED_STREAMS).retain(|(_, capture)| capture.0 != Some(context));
    let _ = ON_OWN_STREAM.try_with(|own| own.borrow_mut().take_if(|it| it.0 == Some(context)));
}

#[inline]
pub fn count() -> usize {
    COUNT.load(SeqCst)
}

#[inline]
pub fn is_any_under_way() -> bool {
    count() > 0
}

/// Whether work for `stream` goes into a graph.
#[inline]
pub fn include(stream: Stream) -> Result<bool> {
    Ok(is_any_under_way() && stream.is_capturing()?)
}
