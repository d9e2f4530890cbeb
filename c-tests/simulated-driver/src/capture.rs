//! Stream capture and its rules. A capture is known by the graph that it fills.

use std::collections::BTreeSet;

use cuda_sys_shim::cuda::*;

use crate::driver::{Call, Driver, thread_id};
use crate::stream::Role;
use crate::work::Work;
use crate::{Outcome, complain, require, valid};

pub struct Capture {
    pub origin: CUstream,
    thread: u64,
    mode: CUstreamCaptureMode,
    spoiled: bool,
    /// What the last query lent.
    pub lent: Vec<CUgraphNode>,
}

/// Where a stream or an event stands in a capture.
#[derive(Clone)]
pub struct Position {
    pub graph: CUgraph,
    /// Every node that comes before this point.
    after: BTreeSet<CUgraphNode>,
}

impl Driver {
    pub fn capture_of(&self, stream: CUstream) -> Option<CUgraph> {
        let graph = self.streams[&stream].capture.as_ref()?.graph;
        self.captures.contains_key(&graph).then_some(graph)
    }

    /// For the legacy stream: a capture on a stream that it would have to wait for.
    pub fn capture_blocking(&self, stream: CUstream) -> Option<CUgraph> {
        let legacy = Some(&self.streams[&stream]).filter(|it| it.role == Role::Legacy)?;
        let mut streams = self.streams.iter();
        streams.find_map(|(&handle, other)| {
            let blocks = other.owner == legacy.owner && other.role != Role::NonBlocking;
            self.capture_of(handle).filter(|_| blocks)
        })
    }

    /// Invalidates a capture, and returns `error` for the call that broke its rules.
    pub fn spoil(&mut self, graph: CUgraph, error: CUresult) -> CUresult {
        if let Some(capture) = self.captures.get_mut(&graph) {
            capture.spoiled = true;
            complain(format_args!(
                "a call spoiled a stream capture with error {}",
                error.0
            ));
        }
        error
    }

    fn forbid_captures(&mut self, conflicts: impl Fn(&Self, &Capture) -> bool) -> Outcome {
        let captures = self
            .captures
            .iter()
            .filter(|(_, capture)| conflicts(self, capture));
        let graphs: Vec<_> = captures.map(|(&graph, _)| graph).collect();
        let mut outcome = Ok(());
        for graph in graphs {
            outcome = Err(self.spoil(graph, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
        }
        outcome
    }

    /// For calls about a whole context, which no capture mode allows.
    pub fn forbid_captures_in(&mut self, context: CUcontext) -> Outcome {
        self.forbid_captures(|driver, it| driver.streams[&it.origin].owner.context == context)
    }

    /// For the calls that `cuThreadExchangeStreamCaptureMode` describes as potentially unsafe.
    pub fn unsafe_during_capture(&mut self) -> Outcome {
        let mode = self.thread().capture_mode;
        self.forbid_captures(|_, capture| {
            if capture.thread == thread_id() {
                ![mode, capture.mode].contains(&CU_STREAM_CAPTURE_MODE_RELAXED)
            } else {
                [mode, capture.mode] == [CU_STREAM_CAPTURE_MODE_GLOBAL; 2]
            }
        })
    }

    /// The nodes that a capturing stream's next one would follow directly.
    pub fn last_nodes(&self, stream: CUstream) -> Vec<CUgraphNode> {
        let all = self.streams[&stream]
            .capture
            .iter()
            .flat_map(|it| &it.after);
        let passed = BTreeSet::from_iter(all.clone().flat_map(|it| &self.nodes[it].after));
        all.filter(|it| !passed.contains(it)).copied().collect()
    }

    pub fn capture_work(&mut self, stream: CUstream, work: Work) -> Outcome {
        let graph = self.capture_of(stream).ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        require(
            !self.captures[&graph].spoiled,
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
        )?;
        let node = self.add_node(graph, &self.last_nodes(stream), work)?;
        self.join_capture(
            stream,
            Position {
                graph,
                after: [node].into(),
            },
        )
    }

    pub fn join_capture(&mut self, stream: CUstream, mut position: Position) -> Outcome {
        require(
            self.captures.contains_key(&position.graph),
            CUDA_ERROR_INVALID_VALUE,
        )?;
        if self.streams[&stream].role == Role::Legacy {
            return Err(self.spoil(position.graph, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT));
        }
        if let Some(other) = self
            .capture_of(stream)
            .filter(|&graph| graph != position.graph)
        {
            self.spoil(position.graph, CUDA_ERROR_STREAM_CAPTURE_MERGE);
            return Err(self.spoil(other, CUDA_ERROR_STREAM_CAPTURE_MERGE));
        }
        match &mut self.streams.find_mut(stream)?.capture {
            Some(own) if own.graph == position.graph => own.after.append(&mut position.after),
            own => *own = Some(position),
        }
        Ok(())
    }
}

impl Call {
    pub fn begin_capture(&mut self, stream: CUstream, mode: CUstreamCaptureMode) -> Outcome {
        valid(mode.0 <= CU_STREAM_CAPTURE_MODE_RELAXED.0)?;
        let origin = self.resolve(stream)?;
        require(
            self.streams[&origin].role != Role::Legacy,
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
        )?;
        require(self.capture_of(origin).is_none(), CUDA_ERROR_ILLEGAL_STATE)?;
        let graph = self.create_graph();
        self.captures.insert(
            graph,
            Capture {
                origin,
                thread: thread_id(),
                mode,
                spoiled: false,
                lent: Vec::new(),
            },
        );
        self.join_capture(
            origin,
            Position {
                graph,
                after: BTreeSet::new(),
            },
        )
    }

    pub fn end_capture(&mut self, stream: CUstream) -> Outcome<CUgraph> {
        let stream = self.resolve(stream)?;
        let graph = self.capture_of(stream).ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        let Capture {
            origin,
            thread,
            mode,
            spoiled,
            ..
        } = self.captures[&graph];
        if origin != stream {
            return Err(self.spoil(graph, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED));
        }
        let may_end = thread == thread_id() || mode == CU_STREAM_CAPTURE_MODE_RELAXED;
        require(may_end, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD)?;
        self.captures.remove(&graph);
        let position = self.streams.find_mut(stream)?.capture.take();
        let joined = position.map(|it| it.after.len()) == Some(self.graphs[&graph].nodes.len());
        let outcome = require(!spoiled, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
            .and(require(joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED));
        if outcome.is_err() {
            self.destroy_graph(graph)?;
        }
        outcome.map(|()| graph)
    }

    pub fn capture_status(&mut self, stream: CUstream) -> Outcome<CUstreamCaptureStatus> {
        let stream = self.resolve(stream)?;
        require(
            self.capture_blocking(stream).is_none(),
            CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
        )?;
        Ok(match self.capture_of(stream) {
            None => CU_STREAM_CAPTURE_STATUS_NONE,
            Some(graph) if self.captures[&graph].spoiled => CU_STREAM_CAPTURE_STATUS_INVALIDATED,
            Some(_) => CU_STREAM_CAPTURE_STATUS_ACTIVE,
        })
    }
}
