//! What a call asks of the GPU, as plain data.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use ulms_core::small_list::SmallList;
use ulms_core::tables::{Habits, Position};

use crate::kernels::Kernel;

#[expect(
    clippy::large_enum_variant,
    reason = "it lives on the stack, so that a launch allocates nothing"
)]
pub enum Work {
    Launch(Launch),
    /// Copies and fills.
    Transfers(SmallList<Transfer, 1>),
    Graph(Arc<Graph>),
    /// Work whose memory cannot be told from the call.
    Opaque,
}

/// Kinds of operation that are not kernels.
const COPY: u64 = 1;
const FILL: u64 = 2;
pub const OTHER: u64 = 3;

impl Work {
    pub fn name(&self) -> &str {
        match self {
            Self::Launch(launch) => &launch.kernel.name,
            Self::Transfers(_) => "copy",
            Self::Graph(_) => "graph",
            Self::Opaque => "unknown",
        }
    }

    /// Tells like from unlike in the sequence of operations.
    pub fn kind(&self) -> u64 {
        let is_fill = |transfer: &Transfer| matches!(transfer.from, Source::Pattern);
        match self {
            Self::Launch(launch) => launch.kernel.kind,
            Self::Graph(graph) => graph.kind,
            Self::Transfers(transfers) if transfers.iter().all(is_fill) => FILL,
            Self::Transfers(_) => COPY,
            Self::Opaque => OTHER,
        }
    }
}

pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub words: SmallList<Word, 32>,
}

/// Eight bytes of a kernel's arguments that look like an address.
#[derive(Clone, Copy)]
pub struct Word {
    /// The word's index among the arguments.
    pub position: Position,
    pub address: u64,
}

#[derive(Clone)]
pub struct Transfer {
    /// Empty for an array, which has no address.
    pub to: Range<u64>,
    pub from: Source,
    /// False if the ranges span rows with gaps between them.
    pub is_dense: bool,
}

#[derive(Clone)]
pub enum Source {
    Memory(Range<u64>),
    /// A repeated value too short to be an address.
    Pattern,
    /// Something that we cannot read, such as an array.
    Unknown,
}

impl Transfer {
    pub fn copy(to: u64, from: u64, bytes: usize) -> Self {
        Self::new(to, bytes, Source::Memory(span(from, bytes)))
    }

    /// A transfer whose destination has no address.
    pub fn read(from: u64, bytes: usize) -> Self {
        Self::new(0, 0, Source::Memory(span(from, bytes)))
    }

    pub fn new(to: u64, bytes: usize, from: Source) -> Self {
        Self {
            to: span(to, bytes),
            from,
            is_dense: true,
        }
    }

    /// The ranges that it writes and reads.
    pub fn ranges(&self) -> impl Iterator<Item = &Range<u64>> {
        [&self.to]
            .into_iter()
            .filter(|to| !to.is_empty())
            .chain(self.source())
    }

    pub fn source(&self) -> Option<&Range<u64>> {
        match &self.from {
            Source::Memory(from) if !from.is_empty() => Some(from),
            _ => None,
        }
    }
}

pub fn span(start: u64, bytes: usize) -> Range<u64> {
    start..start.saturating_add(bytes as u64)
}

/// Everything that one replay of an executable graph names.
#[derive(Default)]
pub struct Graph {
    /// Tells this graph from others in the sequence of operations.
    pub kind: u64,
    pub nodes: Nodes,
    /// Shared with the graph's earlier and later versions.
    pub habits: Arc<Mutex<Habits>>,
}

/// What some nodes of a graph name.
#[derive(Clone, Default)]
pub struct Nodes {
    pub kernels: Vec<Arc<Kernel>>,
    /// From the kernels' arguments.
    pub addresses: Vec<u64>,
    pub transfers: Vec<Transfer>,
    pub is_opaque: bool,
}

impl Nodes {
    pub fn extend(&mut self, other: &Self) {
        self.kernels.extend_from_slice(&other.kernels);
        self.addresses.extend_from_slice(&other.addresses);
        self.transfers.extend_from_slice(&other.transfers);
        self.is_opaque |= other.is_opaque;
    }

    /// An address in each block that the nodes name.
    pub fn all_addresses(&self) -> impl Iterator<Item = u64> {
        let copied = self
            .transfers
            .iter()
            .flat_map(Transfer::ranges)
            .map(|range| range.start);
        self.addresses.iter().copied().chain(copied)
    }
}
