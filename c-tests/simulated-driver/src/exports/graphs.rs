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
        let work = Work::Child(c.clone_graph(child)?);
        give(output, || c.add_node(graph, list(after, count)?, work))
    };
    cuGraphAddEmptyNode 10000 => |c, output, graph, after, count| {
        give(output, || c.add_node(graph, list(after, count)?, Work::Empty))
    };

    cuGraphGetNodes 10000 => |c, graph, outputs, count| {
        let nodes = &c.graphs.find(graph)?.nodes;
        if outputs.is_null() {
            return give(count, || Ok(nodes.len()));
        }
        let room = take(count)?;
        for index in 0..room {
            offer(outputs.add(index), nodes.get(index).copied().unwrap_or(ptr::null_mut()))?;
        }
        offer(count, room.min(nodes.len()))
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
