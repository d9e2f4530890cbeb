//! Streams and events, and the order that they put work in.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Instant;

use cuda_sys_shim::cuda::*;

use crate::capture::Position;
use crate::clock::Clock;
use crate::driver::{Call, Driver, thread_id};
use crate::memory::Owner;
use crate::work::Work;
use crate::{Outcome, require, valid};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Legacy,
    PerThread(u64),
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub owner: Owner,
    pub role: Role,
    pub queue: usize,
    pub capture: Option<Position>,
}

impl Stream {
    pub fn is_created(&self) -> bool {
        matches!(self.role, Role::Blocking | Role::NonBlocking)
    }
}

pub struct Event {
    pub context: CUcontext,
    timed: bool,
    work: Clock,
    reached: Option<Rc<OnceCell<Instant>>>,
    captured: Option<Position>,
}

impl Driver {
    fn add_stream(&mut self, owner: Owner, role: Role) -> CUstream {
        let queue = self.open_queue(owner, role);
        self.streams.add(Stream {
            owner,
            role,
            queue,
            capture: None,
        })
    }

    pub fn create_stream(&mut self, flags: u32) -> Outcome<CUstream> {
        valid(flags <= CU_STREAM_NON_BLOCKING.0)?;
        let owner = self.current()?;
        Ok(self.add_stream(
            owner,
            if flags == 0 {
                Role::Blocking
            } else {
                Role::NonBlocking
            },
        ))
    }

    pub fn destroy_stream(&mut self, stream: CUstream) -> Outcome {
        require(
            self.streams.find(stream)?.is_created(),
            CUDA_ERROR_INVALID_HANDLE,
        )?;
        self.remove_stream(stream)
    }

    /// Its queued work still runs.
    pub fn remove_stream(&mut self, stream: CUstream) -> Outcome {
        let removed = self.streams.take(stream)?;
        self.queues[removed.queue].open = false;
        self.captures.retain(|_, capture| capture.origin != stream);
        Ok(())
    }

    /// What the stream's next operation waits for, counting the rules of the legacy stream.
    pub fn stream_work(&self, stream: CUstream) -> Clock {
        let Stream {
            owner, role, queue, ..
        } = self.streams[&stream];
        let mut work = self.work_of_queues(|other| {
            let roles = [role, other.role];
            other.owner.context == owner.context
                && roles.contains(&Role::Legacy)
                && !roles.contains(&Role::NonBlocking)
        });
        work.join(&self.queues[queue].tail);
        work
    }

    pub fn create_event(&mut self, flags: u32) -> Outcome<CUevent> {
        valid(flags < 8)?;
        let context = self.current()?.context;
        let timed = flags & CU_EVENT_DISABLE_TIMING.0 == 0;
        let work = Clock::default();
        Ok(self.events.add(Event {
            context,
            timed,
            work,
            reached: None,
            captured: None,
        }))
    }

    pub fn record_context_event(&mut self, context: CUcontext, event: CUevent) -> Outcome {
        self.owner(context)?;
        self.healthy()?;
        require(
            self.events.find(event)?.context == context,
            CUDA_ERROR_INVALID_HANDLE,
        )?;
        self.forbid_captures_in(context)?;
        let work = self.context_work(context);
        let event = self.events.find_mut(event)?;
        (event.work, event.reached, event.captured) = (work, None, None);
        Ok(())
    }

    pub fn elapsed_milliseconds(&self, start: CUevent, end: CUevent) -> Outcome<f32> {
        let time = |event| {
            let reached = self.events.find(event)?.reached.as_ref();
            reached
                .ok_or(CUDA_ERROR_INVALID_HANDLE)?
                .get()
                .copied()
                .ok_or(CUDA_ERROR_NOT_READY)
        };
        let start = time(start)?;
        Ok(time(end)?.duration_since(start).as_secs_f32() * 1e3)
    }

    /// The work that a query of the event, or a wait for it, is about.
    pub fn event_work(&mut self, event: CUevent) -> Outcome<Clock> {
        if let Some(position) = &self.events.find(event)?.captured {
            return Err(self.spoil(position.graph, CUDA_ERROR_CAPTURED_EVENT));
        }
        self.unsafe_during_capture()?;
        Ok(self.events[&event].work.clone())
    }
}

impl Call {
    /// Turns the special handles into the streams that they stand for.
    pub fn resolve(&mut self, stream: CUstream) -> Outcome<CUstream> {
        let role = if stream == CU_STREAM_PER_THREAD || stream.is_null() && self.per_thread {
            Role::PerThread(thread_id())
        } else if stream == CU_STREAM_LEGACY || stream.is_null() {
            Role::Legacy
        } else {
            self.streams.find(stream)?;
            return self.healthy().map(|()| stream);
        };
        let owner = self.current()?;
        let found = self
            .streams
            .handle_where(|it| it.owner == owner && it.role == role);
        Ok(found.unwrap_or_else(|| self.add_stream(owner, role)))
    }

    /// Like `resolve`, for a call that orders or queues work.
    pub fn usable(&mut self, stream: CUstream) -> Outcome<CUstream> {
        let stream = self.resolve(stream)?;
        match self.capture_blocking(stream) {
            Some(graph) => Err(self.spoil(graph, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)),
            None => Ok(stream),
        }
    }

    /// Like `usable`, for a call that cannot be captured.
    pub fn uncaptured(&mut self, stream: CUstream) -> Outcome<CUstream> {
        let stream = self.usable(stream)?;
        match self.capture_of(stream) {
            Some(graph) => Err(self.spoil(graph, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)),
            None => Ok(stream),
        }
    }

    pub fn stream(&mut self, stream: CUstream) -> Outcome<&Stream> {
        let stream = self.resolve(stream)?;
        self.streams.find(stream)
    }

    /// The work that a query of the stream, or a wait for it, is about.
    pub fn awaited_work(&mut self, stream: CUstream) -> Outcome<Clock> {
        let stream = self.uncaptured(stream)?;
        self.unsafe_during_capture()?;
        Ok(self.stream_work(stream))
    }

    /// Queues the work, or adds it to the graph that the stream is capturing.
    pub fn submit(&mut self, stream: CUstream, work: Work) -> Outcome {
        let stream = self.usable(stream)?;
        if self.capture_of(stream).is_some() {
            return self.capture_work(stream, work);
        }
        self.enqueue(stream, work);
        Ok(())
    }

    pub fn record_event(&mut self, event: CUevent, stream: CUstream) -> Outcome {
        let stream = self.usable(stream)?;
        let Event { context, timed, .. } = *self.events.find(event)?;
        require(
            self.streams[&stream].owner.context == context,
            CUDA_ERROR_INVALID_HANDLE,
        )?;
        let captured = self
            .capture_of(stream)
            .and(self.streams[&stream].capture.clone());
        let reached = (timed && captured.is_none()).then(Rc::default);
        if let Some(reached) = &reached {
            self.enqueue(stream, Work::Stamp(Rc::clone(reached)));
        }
        let work = self.stream_work(stream);
        *self.events.find_mut(event)? = Event {
            context,
            timed,
            work,
            reached,
            captured,
        };
        Ok(())
    }

    pub fn wait_event(&mut self, stream: CUstream, event: CUevent) -> Outcome {
        let stream = self.usable(stream)?;
        let event = self.events.find(event)?;
        let work = event.work.clone();
        match (event.captured.clone(), self.capture_of(stream)) {
            (Some(position), _) => self.join_capture(stream, position),
            (None, Some(graph)) => Err(self.spoil(graph, CUDA_ERROR_STREAM_CAPTURE_ISOLATION)),
            (None, None) => {
                let queue = self.streams[&stream].queue;
                self.queues[queue].tail.join(&work);
                Ok(())
            }
        }
    }
}
