//! Graphs. Nodes run one at a time in the order they were added, which respects their edges.

use std::mem::discriminant;

use cuda_sys_shim::cuda::*;

use crate::driver::{Call, Driver};
use crate::work::Work;
use crate::{Outcome, require, valid};

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<CUgraphNode>,
}

pub struct Node {
    graph: CUgraph,
    pub work: Work,
}

/// A copy of a graph's work, which outlives the graph.
pub struct Executable {
    steps: Vec<Step>,
}

struct Step {
    node: CUgraphNode,
    kind: CUgraphNodeType,
    /// Several for a child graph.
    work: Vec<Work>,
}

impl Driver {
    pub fn create_graph(&mut self) -> CUgraph {
        self.graphs.add(Graph::default())
    }

    pub fn add_node(
        &mut self,
        graph: CUgraph,
        after: &[CUgraphNode],
        work: Work,
    ) -> Outcome<CUgraphNode> {
        self.graphs.find(graph)?;
        for &node in after {
            valid(self.nodes.find(node)?.graph == graph)?;
        }
        let node = self.nodes.add(Node { graph, work });
        self.graphs.find_mut(graph)?.nodes.push(node);
        Ok(node)
    }

    pub fn clone_graph(&mut self, original: CUgraph) -> Outcome<CUgraph> {
        let nodes = self.graphs.find(original)?.nodes.clone();
        let clone = self.create_graph();
        for node in nodes {
            let work = match self.nodes[&node].work.clone() {
                Work::Child(child) => Work::Child(self.clone_graph(child)?),
                work => work,
            };
            self.add_node(clone, &[], work)?;
        }
        Ok(clone)
    }

    pub fn destroy_graph(&mut self, graph: CUgraph) -> Outcome {
        for node in self.graphs.take(graph)?.nodes {
            if let Work::Child(child) = self.nodes.take(node)?.work {
                self.destroy_graph(child)?;
            }
        }
        self.memory.free_unused_graph_memory();
        Ok(())
    }

    fn flatten(&self, work: &Work) -> Outcome<Vec<Work>> {
        Ok(match work {
            Work::Child(graph) => self
                .steps(*graph)?
                .into_iter()
                .flat_map(|it| it.work)
                .collect(),
            work => vec![work.clone()],
        })
    }

    fn steps(&self, graph: CUgraph) -> Outcome<Vec<Step>> {
        let step = |&node| {
            let work = &self.nodes.find(node)?.work;
            Ok(Step {
                node,
                kind: work.node_type(),
                work: self.flatten(work)?,
            })
        };
        self.graphs.find(graph)?.nodes.iter().map(step).collect()
    }

    pub fn instantiate(&mut self, graph: CUgraph) -> Outcome<CUgraphExec> {
        self.current()?;
        let steps = self.steps(graph)?;
        self.executables.recycle();
        Ok(self.executables.add(Executable { steps }))
    }

    pub fn destroy_executable(&mut self, executable: CUgraphExec) -> Outcome {
        self.executables.take(executable)?;
        self.memory.free_unused_graph_memory();
        Ok(())
    }

    /// The executable goes on knowing its nodes by their handles in the first graph.
    pub fn update_executable(
        &mut self,
        executable: CUgraphExec,
        graph: CUgraph,
    ) -> Outcome<CUgraphExecUpdateResult> {
        let new = self.steps(graph)?;
        let old = &mut self.executables.find_mut(executable)?.steps;
        if old.len() != new.len() {
            return Ok(CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
        }
        if old.iter().zip(&new).any(|(old, new)| old.kind != new.kind) {
            return Ok(CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED);
        }
        old.iter_mut()
            .zip(new)
            .for_each(|(old, new)| old.work = new.work);
        Ok(CU_GRAPH_EXEC_UPDATE_SUCCESS)
    }

    pub fn update_step(
        &mut self,
        executable: CUgraphExec,
        node: CUgraphNode,
        work: Work,
    ) -> Outcome {
        let flat = self.flatten(&work)?;
        let mut steps = self.executables.find_mut(executable)?.steps.iter_mut();
        let step = steps
            .find(|step| step.node == node)
            .ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let same_shape = step
            .work
            .iter()
            .map(discriminant)
            .eq(flat.iter().map(discriminant));
        require(
            step.kind == work.node_type() && same_shape,
            CUDA_ERROR_INVALID_VALUE,
        )?;
        step.work = flat;
        Ok(())
    }
}

impl Call {
    pub fn launch_graph(&mut self, executable: CUgraphExec, stream: CUstream) -> Outcome {
        let stream = self.uncaptured(stream)?;
        let steps = self.executables.find(executable)?.steps.iter();
        for work in steps.flat_map(|step| step.work.clone()).collect::<Vec<_>>() {
            self.enqueue(stream, work);
        }
        Ok(())
    }
}
