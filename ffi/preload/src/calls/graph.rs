//! CUDA graphs. A replay makes no call for each node, so the nodes are read beforehand.

use std::ffi::c_void;
use std::hash::BuildHasher;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, Mutex};

use cuda_sys_shim::cuda::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::call::{Call, Real};
use super::graph_memory::{self, Holder};
use super::transfer::{self, Shape};
use crate::doubts::Doubt;
use crate::driver::{Result, output};
use crate::paged::{self, Anchor};
use crate::runtime::lock;
use crate::work::{Graph, Nodes, Transfer, Work};
use crate::{arguments, batches, gate};

static EXECUTABLES: LazyLock<Mutex<FxHashMap<usize, Executable>>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Executable {
    /// As instantiated or last updated as a whole.
    base: Nodes,
    /// Single nodes set since. Their old memory stays in `base`, which costs only time.
    changed: FxHashMap<usize, Nodes>,
    /// The two together, as of the last launch.
    joined: Arc<Graph>,
    is_stale: bool,
    /// Set if a kernel can launch it, with no call that we see.
    doubt: Option<Doubt>,
}

impl Executable {
    fn graph(&mut self) -> Arc<Graph> {
        if std::mem::take(&mut self.is_stale) {
            let mut nodes = self.base.clone();
            self.changed
                .values()
                .for_each(|changed| nodes.extend(changed));
            nodes.kernels.sort_unstable_by_key(Arc::as_ptr);
            nodes.kernels.dedup_by_key(|kernel| Arc::as_ptr(kernel));
            let kind = FxBuildHasher.hash_one(
                nodes
                    .kernels
                    .iter()
                    .map(|kernel| kernel.kind)
                    .collect::<Vec<_>>(),
            );
            let habits = if kind == self.joined.kind {
                self.joined.habits.clone()
            } else {
                Arc::default()
            };
            self.joined = Arc::new(Graph {
                kind,
                nodes,
                habits,
            });
        }
        self.joined.clone()
    }
}

/// The parameters of a node, or a whole graph.
pub trait Part: Copy {
    /// # Safety
    /// `self` is null, or valid for the driver call that it was given to.
    unsafe fn add_to(self, nodes: &mut Nodes) -> Result;

    /// # Safety
    /// As for [`Part::add_to`].
    unsafe fn read(self) -> Nodes {
        let mut nodes = Nodes::default();
        // SAFETY: the caller's.
        let outcome = unsafe { self.add_to(&mut nodes) };
        nodes.is_unbounded = outcome.is_err() || batches::was_one_captured();
        nodes
    }
}

macro_rules! parts {
    ($($structure:ty: |$part:ident, $nodes:ident| $add:expr;)*) => {$(
        impl Part for *const $structure {
            #[allow(unused_unsafe)]
            unsafe fn add_to(self, $nodes: &mut Nodes) -> Result {
                // SAFETY: the caller's; the pointers inside are as valid as the structure.
                unsafe {
                    let $part = self.as_ref().ok_or(CUDA_ERROR_INVALID_VALUE)?;
                    $add
                }
            }
        }
    )*};
}

parts! {
    CUDA_KERNEL_NODE_PARAMS_v1: |node, nodes| add_kernel(nodes, node.func, null_mut(), node.kernelParams, node.extra);
    CUDA_KERNEL_NODE_PARAMS: |node, nodes| add_kernel(nodes, node.func, node.kern, node.kernelParams, node.extra);
    CUDA_MEMCPY3D: |node, nodes| add_transfers(nodes, [node.transfer()]);
    CUDA_MEMSET_NODE_PARAMS: |node, nodes| add_transfers(nodes, [node.transfer()]);
    CUDA_BATCH_MEM_OP_NODE_PARAMS: |node, nodes| add_values(nodes, node.paramArray, node.count);
    CUgraphNodeParams: |node, nodes| add_any(nodes, node);
}

impl Part for *mut CUgraphNodeParams {
    unsafe fn add_to(self, nodes: &mut Nodes) -> Result {
        // SAFETY: the caller's.
        unsafe { self.cast_const().add_to(nodes) }
    }
}

impl Part for CUgraph {
    unsafe fn add_to(self, nodes: &mut Nodes) -> Result {
        // SAFETY: the driver checks the handles, fills no more than `count` entries, and keeps the
        // parameters that it lends for as long as their node.
        unsafe {
            let mut count = output(|count| cuGraphGetNodes(self, null_mut(), count))?;
            let mut handles = vec![null_mut(); count];
            if count > 0 {
                cuGraphGetNodes(self, handles.as_mut_ptr(), &mut count).check()?;
            }
            handles.into_iter().try_for_each(|node| {
                match output(|kind| cuGraphNodeGetType(node, kind))? {
                    CU_GRAPH_NODE_TYPE_KERNEL => {
                        add_lent(nodes, |lent| cuGraphKernelNodeGetParams_v2(node, lent))?;
                        check_not_updatable(node)
                    }
                    CU_GRAPH_NODE_TYPE_MEMCPY => {
                        add_lent(nodes, |lent| cuGraphMemcpyNodeGetParams(node, lent))
                    }
                    CU_GRAPH_NODE_TYPE_MEMSET => {
                        add_lent(nodes, |lent| cuGraphMemsetNodeGetParams(node, lent))
                    }
                    CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => {
                        add_lent(nodes, |lent| cuGraphBatchMemOpNodeGetParams(node, lent))
                    }
                    CU_GRAPH_NODE_TYPE_GRAPH => {
                        output(|child| cuGraphChildGraphNodeGetGraph(node, child))?.add_to(nodes)
                    }
                    other => add_without_parameters(other),
                }
            })
        }
    }
}

/// Fails for a node whose arguments a kernel can change.
fn check_not_updatable(node: CUgraphNode) -> Result {
    let attribute = CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE;
    // SAFETY: the driver checks the handle, and writes the member that the attribute names.
    let is_updatable = unsafe {
        let value = output(|value| cuGraphKernelNodeGetAttribute(node, attribute, value))?;
        value.deviceUpdatableKernelNode.deviceUpdatable != 0
    };
    (!is_updatable)
        .then_some(())
        .ok_or(CUDA_ERROR_NOT_SUPPORTED)
}

unsafe fn add_lent<T>(nodes: &mut Nodes, get: impl FnOnce(*mut T) -> CUresult) -> Result
where
    *const T: Part,
{
    let parameters = output(get)?;
    // SAFETY: the driver has filled them in.
    unsafe { std::ptr::from_ref(&parameters).add_to(nodes) }
}

unsafe fn add_any(nodes: &mut Nodes, node: &CUgraphNodeParams) -> Result {
    let any = &node.__bindgen_anon_1;
    // SAFETY: the type names the member of the union that is in use.
    unsafe {
        match node.type_ {
            CU_GRAPH_NODE_TYPE_KERNEL => add_kernel(
                nodes,
                any.kernel.func,
                any.kernel.kern,
                any.kernel.kernelParams,
                any.kernel.extra,
            ),
            CU_GRAPH_NODE_TYPE_MEMCPY => add_transfers(nodes, [any.memcpy.copyParams.transfer()]),
            CU_GRAPH_NODE_TYPE_MEMSET => {
                let set = &any.memset;
                add_transfers(
                    nodes,
                    [transfer::fill(
                        set.dst,
                        set.pitch,
                        set.elementSize as usize,
                        set.width,
                        set.height,
                    )],
                )
            }
            CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => {
                add_values(nodes, any.memOp.paramArray, any.memOp.count)
            }
            CU_GRAPH_NODE_TYPE_GRAPH => any.graph.graph.add_to(nodes),
            other => add_without_parameters(other),
        }
    }
}

/// Fails for a node that may use memory which we cannot see, such as the body of a conditional.
fn add_without_parameters(kind: CUgraphNodeType) -> Result {
    match kind {
        CU_GRAPH_NODE_TYPE_HOST | CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT => {
            paged::expect_late_host_writes()
        }
        CU_GRAPH_NODE_TYPE_EMPTY
        | CU_GRAPH_NODE_TYPE_WAIT_EVENT
        | CU_GRAPH_NODE_TYPE_EVENT_RECORD
        | CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL
        | CU_GRAPH_NODE_TYPE_MEM_ALLOC
        | CU_GRAPH_NODE_TYPE_MEM_FREE => {}
        _ => return Err(CUDA_ERROR_NOT_SUPPORTED),
    }
    Ok(())
}

unsafe fn add_kernel(
    nodes: &mut Nodes,
    function: CUfunction,
    kernel: CUkernel,
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Result {
    let handle = if function.is_null() {
        kernel.cast()
    } else {
        function
    };
    // SAFETY: a node's arguments have the form of a launch's.
    let launch = unsafe { arguments::read_launch(handle, parameters, extra) }
        .ok_or(CUDA_ERROR_INVALID_HANDLE)?;
    let words = || launch.words.iter().map(|word| word.address);
    nodes.addresses.extend(words());
    launch.for_each_implied(true, |_, address| nodes.addresses.push(address));
    if launch.kernel.is_custom {
        nodes.custom.push((words().collect(), launch.pointers));
    }
    nodes.kernels.push(launch.kernel);
    Ok(())
}

fn add_transfers(nodes: &mut Nodes, transfers: impl IntoIterator<Item = Transfer>) -> Result {
    nodes.transfers.extend(transfers);
    Ok(())
}

unsafe fn add_values(
    nodes: &mut Nodes,
    operations: *const CUstreamBatchMemOpParams,
    count: u32,
) -> Result {
    paged::expect_late_host_writes();
    // SAFETY: the node's array.
    add_transfers(
        nodes,
        unsafe { super::listed(operations, count as usize) }
            .iter()
            .map(Shape::transfer),
    )
}

/// The driver looks at the addresses in a copy when it is described, though nothing runs.
fn forward_mapped(call: &Call<impl Real>, nodes: &Nodes) -> Result {
    let pass = gate::enter();
    if pass.is_tracked() {
        paged::while_mapped(&nodes.transfers, call.real()).check()
    } else {
        call.forward()
    }
}

pub unsafe fn describe_node(call: &Call<impl Real>, node: impl Part) -> Result {
    // SAFETY: the program's structure.
    forward_mapped(call, &unsafe { node.read() })
}

/// Forwards a call that gives an executable graph new nodes, and then has `store` keep them. They
/// come from the graph `source`, whose blocks also stay for as long as it can be instantiated.
unsafe fn change(
    call: &Call<impl Real>,
    part: impl Part,
    source: usize,
    executable: impl FnOnce() -> CUgraphExec,
    store: impl FnOnce(&mut Executable, Nodes),
) -> Result {
    // SAFETY: the program's structure.
    let nodes = unsafe { part.read() };
    paged::hold_for_graph(Anchor::Graph(source), &nodes)?;
    if nodes.is_unbounded {
        crate::unified::stop_discarding();
    }
    forward_mapped(call, &nodes)?;
    let handle = executable();
    let (anchor, is_for_kernels) = (
        Anchor::Graph(handle as usize),
        can_be_launched_by_kernels(handle),
    );
    let kept = match is_for_kernels {
        true => paged::anchor_for_graph(anchor, &nodes),
        false => paged::hold_for_graph(anchor, &nodes),
    };
    let mut executables = lock(&EXECUTABLES);
    let executable = executables.entry(handle as usize).or_default();
    store(executable, nodes);
    executable.is_stale = true;
    executable.doubt = is_for_kernels.then(|| Doubt::new("a kernel can launch a graph"));
    kept
}

fn can_be_launched_by_kernels(executable: CUgraphExec) -> bool {
    // SAFETY: the driver checks the handle, and `output` supplies the only pointer.
    output(|flags| unsafe { cuGraphExecGetFlags(executable, flags) })
        .is_ok_and(|flags| flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH.0) != 0)
}

pub unsafe fn instantiate(
    call: &Call<impl Real>,
    executable: *mut CUgraphExec,
    graph: CUgraph,
) -> Result {
    // SAFETY: the handle is read once the driver has written it.
    unsafe {
        change(
            call,
            graph,
            graph as usize,
            || *executable,
            |new, base| {
                *new = Executable {
                    base,
                    ..Executable::default()
                }
            },
        )
        .map(|()| share_memory(graph, *executable))
    }
}

pub unsafe fn update(call: &Call<impl Real>, executable: CUgraphExec, graph: CUgraph) -> Result {
    let store =
        |old: &mut Executable, nodes| (old.base, old.changed) = (nodes, FxHashMap::default());
    // SAFETY: the program's graph.
    unsafe { change(call, graph, graph as usize, || executable, store) }
        .map(|()| share_memory(graph, executable))
}

pub unsafe fn set_node(
    call: &Call<impl Real>,
    executable: CUgraphExec,
    node: CUgraphNode,
    to: impl Part,
) -> Result {
    // SAFETY: the program's structure.
    unsafe {
        change(
            call,
            to,
            executable as usize,
            || executable,
            |old, nodes| drop(old.changed.insert(node as usize, nodes)),
        )
    }
}

pub fn launch(call: &Call<impl Real>, executable: CUgraphExec, stream: CUstream) -> Result {
    super::launch::submit(call, stream, || {
        lock(&EXECUTABLES)
            .get_mut(&(executable as usize))
            .map_or(Work::Unbounded, |known| Work::Graph(known.graph()))
    })
}

pub fn destroy(call: &Call<impl Real>, graph: CUgraph) -> Result {
    // First, since another thread may be given the handle once it is free.
    graph_memory::release(Holder::Graph(graph as usize));
    paged::unanchor(Anchor::Graph(graph as usize));
    call.forward()
}

pub fn destroy_executable(call: &Call<impl Real>, executable: CUgraphExec) -> Result {
    lock(&EXECUTABLES).remove(&(executable as usize));
    graph_memory::release(Holder::Executable(executable as usize));
    paged::unanchor(Anchor::Graph(executable as usize));
    call.forward()
}

fn share_memory(graph: CUgraph, executable: CUgraphExec) {
    graph_memory::share(
        Holder::Graph(graph as usize),
        Holder::Executable(executable as usize),
    );
}
