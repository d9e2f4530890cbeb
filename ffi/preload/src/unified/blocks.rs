//! The blocks of an operation: the framework's hints, and guesses from its arguments.

use std::ops::Range;

use ulms_core::epoch::{Guard, enter};
use ulms_core::hints::Reason;
use ulms_core::prefetch::Operation;
use ulms_core::tracker::Kind;
use ulms_settings::Analysis;

use crate::blocks::TRACKER;
use crate::hints::{self, HINTS};
use crate::work::Work;
use crate::{current_gemm, factor};

#[derive(Default)]
pub struct Blocks {
    wanted: Vec<Range<u64>>,
    used: Vec<Range<u64>>,
    /// Those of `wanted` that the framework has just allocated.
    pub created: Vec<Range<u64>>,
}

impl Blocks {
    /// Queued blocks that are `elsewhere` stay queued, for the next kernel on their own device.
    pub fn of(work: &Work, is_elsewhere: impl Fn(&Range<u64>) -> bool) -> Self {
        let (mut blocks, guard) = (Self::default(), &enter());
        match work {
            Work::Launch(launch) => {
                log!(Debug, "kernel {}", launch.kernel.name);
                blocks.add_arguments(launch.words.iter().map(|word| word.address), guard);
            }
            // The tensors of the time of capture are long gone, so a graph uses whole allocations.
            Work::Graph(graph) => (graph.nodes.all_addresses())
                .filter_map(|address| TRACKER.allocation_at(address, guard))
                .for_each(|allocation| blocks.used.push(allocation)),
            Work::Transfers(transfers) => {
                // A copy reads its source wherever that is. It is no kernel, so the queue stays.
                blocks.used = (transfers.iter().map(|transfer| transfer.to.clone()))
                    .filter(|to| TRACKER.allocation_at(to.start, guard).is_some())
                    .collect();
                blocks.wanted.clone_from(&blocks.used);
                return blocks;
            }
            Work::Unbounded => {}
        }
        let mut seen = rustc_hash::FxHashSet::default();
        blocks.used.retain(|block| seen.insert(block.clone()));
        // A replay runs none of the framework's code, so it activates nothing.
        if !factor::framework_activates() || matches!(work, Work::Graph(_)) {
            blocks.wanted.clone_from(&blocks.used);
        }
        HINTS.take(
            |block| !is_elsewhere(block),
            guard,
            |block, reason| {
                if reason == Reason::Created {
                    blocks.created.push(block.clone());
                }
                blocks.wanted.push(block);
            },
        );
        blocks
    }

    /// Each address stands for its tensor, or else for its operand of the GEMM under way, or else
    /// for all that is untracked around it.
    fn add_arguments(&mut self, addresses: impl Iterator<Item = u64>, guard: &Guard) {
        let operands = current_gemm::operands();
        let starts = operands.iter().map(|operand| operand.start);
        for address in starts.chain(addresses) {
            let Some(block) = TRACKER.resolve(address, guard) else {
                continue;
            };
            let operand = operands.iter().filter(|it| it.contains(&address));
            let operand = operand.max_by_key(|it| it.end).cloned();
            self.used.push(match block.kind {
                _ if !hints::heeds(Analysis::Allocations) => operand.unwrap_or(block.allocation),
                Kind::Untracked => operand.unwrap_or(block.range),
                Kind::Tensor | Kind::Dropped => block.range,
            });
        }
    }

    /// It has no number yet.
    pub fn operation(&self, kind: u64) -> Operation<'_> {
        Operation {
            number: u64::MAX,
            kind,
            wanted: &self.wanted,
            used: &self.used,
        }
    }
}
