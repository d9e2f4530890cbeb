//! What we keep of one executable graph.

use std::sync::Arc;

use cuda_sys_shim::cuda::*;
use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use super::cutting::{self, Cutting};
use super::nodes::{Node, join};
use super::segment::Maker;
use crate::doubts::Doubt;
use crate::driver::{Context, RelaxedCapture, Result, output};
use crate::paged;
use crate::work::{Graph, Nodes};

const REFUSED: &str = "the driver would not copy or change it";

fn refusal(action: &str, CUresult(code): CUresult) -> &'static str {
    log!(
        Info,
        "the driver would not {action} a graph (CUDA error {code})"
    );
    REFUSED
}

pub struct Executable {
    nodes: Vec<Node>,
    /// The index of each, by the handle that the program changes it by.
    numbers: FxHashMap<usize, usize>,
    /// All of the nodes, as of the last time that they were asked for.
    whole: Arc<Graph>,
    is_stale: bool,
    /// Or why it can only be launched whole.
    pub cutting: std::result::Result<Cutting, &'static str>,
    /// The error that stopped a launch half way. A second try would repeat the first half.
    pub failure: Option<CUresult>,
    /// Set if a kernel can launch it, with no call that we see.
    _doubt: Option<Doubt>,
}

fn flags_of(executable: CUgraphExec) -> u64 {
    // SAFETY: the driver checks the handle, and `output` supplies the only pointer.
    output(|flags| unsafe { cuGraphExecGetFlags(executable, flags) }).unwrap_or(0)
}

pub fn can_be_launched_by_kernels(executable: CUgraphExec) -> bool {
    flags_of(executable) & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH.0) != 0
}

fn obstacle_in(uses: &Nodes) -> Option<&'static str> {
    let unseen = "it has conditional nodes, or others whose memory cannot be told";
    uses.obstacle.or(uses.is_unbounded.then_some(unseen))
}

impl Executable {
    /// `handle` has just been instantiated from `graph`, or else it was `old` and has been updated.
    pub fn new(handle: CUgraphExec, graph: CUgraph, nodes: Vec<Node>, old: Option<&Self>) -> Self {
        let mut new = Self {
            // An update does not say which of its nodes the program's handles now stand for.
            numbers: (nodes.iter().filter(|_| old.is_none()).enumerate())
                .map(|(number, node)| (node.handle, number))
                .collect(),
            nodes,
            whole: old.map(|it| it.whole.clone()).unwrap_or_default(),
            is_stale: true,
            cutting: Err(REFUSED),
            failure: old.and_then(|it| it.failure),
            _doubt: can_be_launched_by_kernels(handle)
                .then(|| Doubt::new("a kernel can launch a graph")),
        };
        let uses = &new.whole().nodes;
        new.cutting = if new._doubt.is_some() {
            Err("a kernel can launch it")
        } else if let Some(obstacle) = obstacle_in(uses) {
            Err(obstacle)
        } else if cutting::bytes_of(uses) <= cutting::segment_bytes() {
            Err("it was small when it was made")
        } else {
            copy(handle, graph, &new.nodes).map_err(|error| refusal("copy", error))
        };
        new
    }

    /// The program has changed a node, and `set` does the same to another.
    pub fn change(&mut self, node: Node, set: impl FnOnce(CUgraphNode) -> CUresult) {
        self.is_stale = true;
        let Some(&number) = self.numbers.get(&node.handle) else {
            // The node that it replaces stays in the list, which costs only time.
            self.numbers.insert(node.handle, self.nodes.len());
            self.nodes.push(node);
            return self.cutting =
                Err("a node was changed after the whole graph, or inside a child");
        };
        if let Some(obstacle) = obstacle_in(&node.uses) {
            self.cutting = Err(obstacle);
        } else if let Ok(cutting) = &mut self.cutting
            && let Err(error) = cutting.change(number, &node, set)
        {
            self.cutting = Err(refusal("change", error));
        }
        self.nodes[number] = node;
    }

    pub fn whole(&mut self) -> Arc<Graph> {
        if std::mem::take(&mut self.is_stale) {
            let mut uses = join(&self.nodes);
            uses.tensors = RangeSet::from_iter(uses.tensors).into_iter().collect();
            uses.addresses.sort_unstable();
            uses.addresses.dedup();
            self.whole = Graph::new(uses, usize::MAX, Some(&self.whole));
        }
        self.whole.clone()
    }

    /// `None` if it cannot be cut, now or later.
    pub fn cut(&mut self) -> Option<&Cutting> {
        let _relaxed = RelaxedCapture::begin();
        if let Err(error) = self.cutting.as_mut().ok()?.prepare(&self.nodes) {
            self.cutting = Err(refusal("cut", error));
        }
        self.cutting.as_ref().ok()
    }
}

fn copy(executable: CUgraphExec, graph: CUgraph, nodes: &[Node]) -> Result<Cutting> {
    let maker = Maker {
        context: paged::note_context(Context::current()?)?,
        flags: flags_of(executable) & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.0),
    };
    Cutting::new(graph, nodes, maker)
}
