//! Graphs.

use std::ptr;
use std::rc::Rc;

use cuda_sys_shim::cuda::*;

use super::kernels::pack;
use super::{give, list, offer, offer_both, take};
use crate::copy::Fill;
use crate::driver::Call;
use crate::work::Work;
use crate::{Outcome, require, valid};

exports! {
    cuGraphCreate 10000 => |c, output, flags| give(output, || valid(flags == 0).map(|()| c.create_graph()));
    cuGraphDestroy 10000 => |c, graph| c.destroy_graph(graph);
    cuGraphClone 10000 => |c, output, graph| give(output, || c.clone_graph(graph));
    cuGraphNodeFindInClone 10000 => |c, output, node, clone| give(output, || c.find_in_clone(node, clone));
    cuGraphDestroyNode 10000 => |c, node| c.destroy_node(node);

    cuGraphAddKernelNode_v2 12000 => |c, output, graph, after, count, it| {
        let work = kernel(c, take(it)?)?;
        give(output, || c.add_node(graph, list(after, count)?, work))
    };
    cuGraphAddMemcpyNode 10000 => |c, output, graph, after, count, it, _| {
        let work = Work::Copy(Rc::new(c.transfer(take(it)?)?));
        give(output, || c.add_node(graph, list(after, count)?, work))
    };
    cuGraphAddMemsetNode 10000 => |c, output, graph, after, count, it, _| {
        let work = c.fill_work(Fill(take(it)?))?;
        give(output, || c.add_node(graph, list(after, count)?, work))
    };
    cuGraphAddChildGraphNode 10000 => |c, output, graph, after, count, child| {
        let work = c.own_copy(Work::Child(child))?;
        give(output, || c.add_node(graph, list(after, count)?, work))
    };
    cuGraphAddEmptyNode 10000 => |c, output, graph, after, count| {
        give(output, || c.add_node(graph, list(after, count)?, Work::Empty))
    };
    cuGraphAddHostNode 10000 => |c, output, graph, after, count, it| {
        give(output, || c.add_node(graph, list(after, count)?, host(take(it)?)?))
    };
    cuGraphAddEventRecordNode 11010 => |c, output, graph, after, count, event| {
        give(output, || c.add_node(graph, list(after, count)?, Work::RecordEvent(event)))
    };
    cuGraphAddEventWaitNode 11010 => |c, output, graph, after, count, event| {
        give(output, || c.add_node(graph, list(after, count)?, Work::WaitEvent(event)))
    };

    cuGraphKernelNodeSetParams_v2 12000 => |c, node, it| kernel(c, take(it)?).and_then(|it| c.set_node(node, it));
    cuGraphMemcpyNodeSetParams 10000 => |c, node, it| {
        c.transfer(take(it)?).and_then(|it| c.set_node(node, Work::Copy(Rc::new(it))))
    };
    cuGraphMemsetNodeSetParams 10000 => |c, node, it| c.fill_work(Fill(take(it)?)).and_then(|it| c.set_node(node, it));
    cuGraphHostNodeSetParams 10000 => |c, node, it| c.set_node(node, host(take(it)?)?);
    cuGraphEventRecordNodeSetEvent 11010 => |c, node, event| c.set_node(node, Work::RecordEvent(event));
    cuGraphEventWaitNodeSetEvent 11010 => |c, node, event| c.set_node(node, Work::WaitEvent(event));

    cuStreamGetCaptureInfo_v3 | cuStreamGetCaptureInfo_v3_ptsz 12030 => |c, stream, status, _, graph, nodes, _, count| {
        give(status, || c.capture_status(stream))?;
        let stream = c.resolve(stream)?;
        let (Some(own), last) = (c.capture_of(stream), c.last_nodes(stream)) else { return Ok(()) };
        let lent = &mut c.captures.get_mut(&own).ok_or(CUDA_ERROR_ILLEGAL_STATE)?.lent;
        *lent = last;
        offer(graph, own).and(offer_both(nodes, count, (lent.as_ptr(), lent.len())))
    };
    // The order of both lists is not promised, so it is not that of adding.
    cuGraphGetNodes 10000 => |c, graph, outputs, count| {
        offer_list(c.graphs.find(graph)?.nodes.iter().rev().copied().collect(), outputs, count)
    };
    cuGraphGetEdges_v2 12030 => |c, graph, from, to, _, count| {
        let nodes = c.graphs.find(graph)?.nodes.iter().rev();
        let (sources, targets) = nodes.flat_map(|to| c.nodes[to].after.iter().map(move |from| (*from, *to))).unzip();
        offer_list(sources, from, count).and(offer_list(targets, to, count))
    };
    cuGraphNodeGetType 10000 => |c, it, output| give(output, || Ok(c.nodes.find(it)?.work.node_type()));
    cuGraphKernelNodeGetParams_v2 12000 => |c, node, output| give(output, || kernel_of(c, node));
    cuGraphKernelNodeGetAttribute 11000 => |c, node, _, output| {
        give(output, || kernel_of(c, node).map(|_| Default::default()))
    };
    cuGraphMemcpyNodeGetParams 10000 => |c, node, output| match &c.nodes.find(node)?.work {
        Work::Copy(transfer) => give(output, || Ok(transfer.description)),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    };
    cuGraphMemsetNodeGetParams 10000 => |c, node, output| match c.nodes.find(node)?.work {
        Work::Fill(fill) => give(output, || Ok(fill.0)),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    };
    cuGraphChildGraphNodeGetGraph 10000 => |c, node, output| match c.nodes.find(node)?.work {
        Work::Child(graph) => give(output, || Ok(graph)),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    };

    cuGraphInstantiate 10000 => |c, output, graph, _, _, _| give(output, || c.instantiate(graph));
    cuGraphInstantiate_v2 11000 => |c, output, graph, _, _, _| give(output, || c.instantiate(graph));
    cuGraphInstantiateWithFlags 11040 => |c, output, graph, _| give(output, || c.instantiate(graph));
    cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz 12000 => |c, output, graph, it| {
        take(it)?;
        give(output, || c.instantiate(graph))?;
        offer(&raw mut (*it).result_out, CUDA_GRAPH_INSTANTIATE_SUCCESS)
    };
    cuGraphLaunch | cuGraphLaunch_ptsz 10000 => |c, it, stream| c.launch_graph(it, stream);
    cuGraphExecDestroy 10000 => |c, executable| c.destroy_executable(executable);

    cuGraphExecUpdate 10020 => |c, executable, graph, node, output| {
        let result = c.update_executable(executable, graph)?;
        offer_both(node, output, (ptr::null_mut(), result)).and(updated(result))
    };
    cuGraphExecUpdate_v2 12000 => |c, executable, graph, output| {
        let result = c.update_executable(executable, graph)?;
        offer(output, CUgraphExecUpdateResultInfo { result, ..Default::default() }).and(updated(result))
    };
    cuGraphExecKernelNodeSetParams_v2 12000 => |c, executable, node, it| {
        let work = kernel(c, take(it)?)?;
        c.update_step(executable, node, work)
    };
    cuGraphExecMemcpyNodeSetParams 10020 => |c, executable, node, it, _| {
        let work = Work::Copy(Rc::new(c.transfer(take(it)?)?));
        c.update_step(executable, node, work)
    };
    cuGraphExecMemsetNodeSetParams 10020 => |c, executable, node, it, _| {
        let work = c.fill_work(Fill(take(it)?))?;
        c.update_step(executable, node, work)
    };
    cuGraphExecChildGraphNodeSetParams 11010 => |c, executable, node, child| {
        c.update_step(executable, node, Work::Child(child))
    };
    cuGraphExecHostNodeSetParams 10020 => |c, executable, node, it| c.update_step(executable, node, host(take(it)?)?);
    cuGraphExecEventRecordNodeSetEvent 11010 => |c, executable, node, it| c.update_step(executable, node, Work::RecordEvent(it));
    cuGraphExecEventWaitNodeSetEvent 11010 => |c, executable, node, it| c.update_step(executable, node, Work::WaitEvent(it));
    cuGraphNodeSetEnabled 11060 => |c, executable, node, is_enabled| c.enable_step(executable, node, is_enabled != 0);
}

/// With no `outputs`, only counts. Otherwise `count` says how much room they have.
unsafe fn offer_list(
    nodes: Vec<CUgraphNode>,
    outputs: *mut CUgraphNode,
    count: *mut usize,
) -> Outcome {
    // SAFETY: the caller passed these as a list and its length.
    unsafe {
        if outputs.is_null() {
            return give(count, || Ok(nodes.len()));
        }
        let room = take(count)?;
        for index in 0..room {
            offer(
                outputs.add(index),
                nodes.get(index).copied().unwrap_or(ptr::null_mut()),
            )?;
        }
        offer(count, room.min(nodes.len()))
    }
}

fn host(node: CUDA_HOST_NODE_PARAMS) -> Outcome<Work> {
    let function = node.fn_.ok_or(CUDA_ERROR_INVALID_VALUE)?;
    Ok(Work::HostFunction(function, node.userData))
}

fn updated(result: CUgraphExecUpdateResult) -> Outcome {
    require(
        result == CU_GRAPH_EXEC_UPDATE_SUCCESS,
        CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE,
    )
}

unsafe fn kernel(call: &mut Call, node: CUDA_KERNEL_NODE_PARAMS) -> Outcome<Work> {
    let function = if node.func.is_null() {
        node.kern.cast()
    } else {
        node.func
    };
    let owner = match call.functions.get(&function) {
        Some(function) => call.modules.find(function.module)?.owner,
        None if node.ctx.is_null() => call.current()?,
        None => call.owner(node.ctx)?,
    };
    // SAFETY: the caller passed these as the function's arguments.
    let arguments = |entry: &_| unsafe { pack(entry, [node.kernelParams, node.extra]) };
    Ok(Work::Kernel(Rc::new(call.prepare_launch(
        function,
        owner,
        shape_of!(node),
        arguments,
    )?)))
}

fn kernel_of(call: &Call, node: CUgraphNode) -> Outcome<CUDA_KERNEL_NODE_PARAMS> {
    let Work::Kernel(launch) = &call.nodes.find(node)?.work else {
        return Err(CUDA_ERROR_INVALID_VALUE);
    };
    let (grid, block, shared) = launch.shape;
    let mut node = CUDA_KERNEL_NODE_PARAMS {
        func: launch.function,
        sharedMemBytes: shared,
        kernelParams: launch.parameters.as_ptr().cast_mut(),
        ..Default::default()
    };
    [node.gridDimX, node.gridDimY, node.gridDimZ] = grid;
    [node.blockDimX, node.blockDimY, node.blockDimZ] = block;
    Ok(node)
}
