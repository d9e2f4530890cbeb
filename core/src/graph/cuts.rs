//! An order for a graph's nodes, and where to cut it.

use alloc::collections::BinaryHeap;
use alloc::vec;
use alloc::vec::Vec;
use core::cmp::Reverse;
use core::ops::Range;

use rangemap::RangeSet;

/// Nodes in an order that their edges allow. Every path between two nodes of a run stays inside
/// that run, so runs can be launched one after another.
pub struct Order {
    /// Each node by its number.
    pub nodes: Vec<usize>,
    /// For each of those, whether some other node may run at the same time.
    pub has_company: Vec<bool>,
}

impl Order {
    /// Of the nodes that are ready, the lowest rank goes first. `None` if the edges form a cycle.
    pub fn new(ranks: &[u64], edges: &[(usize, usize)]) -> Option<Self> {
        let count = ranks.len();
        let (mut successors, mut awaited) = (vec![Vec::new(); count], vec![0; count]);
        for &(from, to) in edges {
            successors[from].push(to);
            awaited[to] += 1;
        }
        let roots = Vec::from_iter((0..count).filter(|&node| awaited[node] == 0));
        let entry = |&node: &usize| Reverse((ranks[node], node));
        let mut ready = BinaryHeap::from_iter(roots.iter().map(entry));
        let (mut nodes, mut positions) = (Vec::new(), vec![0; count]);
        while let Some(Reverse((_, node))) = ready.pop() {
            positions[node] = nodes.len();
            nodes.push(node);
            for next in &successors[node] {
                awaited[*next] -= 1;
                ready.extend((awaited[*next] == 0).then(|| entry(next)));
            }
        }
        // A node runs alone if no edge passes it, counting one to each root and one from each leaf.
        let furthest = |nodes: &[usize]| nodes.iter().map(|&it| positions[it]).max();
        let mut reached = furthest(&roots).unwrap_or(0);
        let is_passed = |(position, &node): (usize, &usize)| {
            let is_passed = reached > position;
            reached = reached.max(furthest(&successors[node]).unwrap_or(count));
            is_passed
        };
        let has_company = nodes.iter().enumerate().map(is_passed).collect();
        (nodes.len() == count).then_some(Self { nodes, has_company })
    }
}

/// What matters of a node when cutting.
#[derive(Clone, Default)]
pub struct Step {
    /// The paged memory that it names.
    pub ranges: Vec<Range<u64>>,
    /// It may wait for a node that no edge puts before it.
    pub may_wait: bool,
    /// It needs all memory mapped.
    pub is_unbounded: bool,
    /// It is to be cut further, and so ends a segment that it begins.
    pub is_divisible: bool,
}

/// How many nodes each segment has. One takes nodes for as long as they add less than `most_bytes`
/// to what its first node names. `steps` goes by the nodes' numbers.
pub fn segment_sizes(order: &Order, steps: &[Step], most_bytes: u64) -> Vec<usize> {
    // Branches with a node that may wait for another branch must be launched together.
    let (mut is_tied, mut start) = (vec![false; steps.len()], 0);
    for run in order.has_company.chunk_by(|a, b| *a && *b) {
        let end = start + run.len();
        let may_wait = order.nodes[start..end].iter().any(|&it| steps[it].may_wait);
        is_tied[start + 1..end].fill(may_wait);
        start = end;
    }
    // Mapping everything again and again would cost more than it saves in between.
    let is_unbounded = |&node: &usize| steps[node].is_unbounded;
    let first = order.nodes.iter().position(is_unbounded);
    if let Some((first, last)) = first.zip(order.nodes.iter().rposition(is_unbounded)) {
        is_tied[first + 1..=last].fill(true);
    }
    let (mut sizes, mut named, mut added) = (Vec::new(), RangeSet::new(), 0_u64);
    for (&node, is_tied) in order.nodes.iter().zip(is_tied) {
        let step = &steps[node];
        for range in &step.ranges {
            let new = named.gaps(range).map(|gap| gap.end - gap.start);
            added = new.fold(added, u64::saturating_add);
            named.insert(range.clone());
        }
        match sizes.last_mut().filter(|_| is_tied || added < most_bytes) {
            Some(size) => *size += 1,
            None => {
                sizes.push(1);
                named = step.ranges.iter().cloned().collect();
                added = if step.is_divisible { most_bytes } else { 0 };
            }
        }
    }
    sizes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 0 forks into 1, 2 and 3, 4, which 5 joins; 6 follows.
    const DIAMOND: [(usize, usize); 7] = [(0, 1), (1, 2), (0, 3), (3, 4), (2, 5), (4, 5), (5, 6)];

    fn steps(blocks: &[u64]) -> Vec<Step> {
        let step = |block| Step {
            ranges: vec![block * 10..block * 10 + 10; 2],
            ..Step::default()
        };
        blocks.iter().map(step).collect()
    }

    #[test]
    fn ranks_decide_only_where_edges_leave_a_choice() {
        let order = Order::new(&[9, 2, 4, 1, 3, 0, 0], &DIAMOND).unwrap();
        assert_eq!(order.nodes, [0, 3, 1, 4, 2, 5, 6]);
        let alone = Vec::from_iter((0..7).filter(|&it| !order.has_company[it]));
        assert_eq!(alone, [0, 5, 6]);
        assert_eq!(Order::new(&[0; 2], &[]).unwrap().has_company, [true; 2]);
        assert!(Order::new(&[0; 3], &[(0, 1), (1, 2), (2, 1)]).is_none());
    }

    #[test]
    fn only_new_bytes_end_a_segment() {
        let order = &Order::new(&[0; 7], &DIAMOND).unwrap();
        let mut steps = steps(&[0, 1, 0, 1, 2, 3, 4]);
        assert_eq!(segment_sizes(order, &steps, 20), [4, 2, 1]);
        assert_eq!(segment_sizes(order, &steps, 0), [1; 7]);
        steps[0].is_divisible = true;
        assert_eq!(segment_sizes(order, &steps, 20), [1, 3, 2, 1]);
    }

    #[test]
    fn all_memory_is_mapped_for_one_segment_at_most() {
        let order = &Order::new(&[0; 7], &DIAMOND).unwrap();
        let mut steps = steps(&[0, 1, 2, 3, 4, 5, 6]);
        steps[6].is_unbounded = true;
        assert_eq!(segment_sizes(order, &steps, 1), [1; 7]);
        steps[2].is_unbounded = true;
        assert_eq!(segment_sizes(order, &steps, 1), [1, 1, 5]);
    }

    #[test]
    fn branches_stay_together_if_one_may_wait() {
        let order = &Order::new(&[0; 7], &DIAMOND).unwrap();
        let mut steps = steps(&[0, 1, 2, 3, 4, 5, 6]);
        steps[5].may_wait = true;
        assert_eq!(segment_sizes(order, &steps, 1), [1; 7]);
        steps[3].may_wait = true;
        assert_eq!(segment_sizes(order, &steps, 1), [1, 4, 1, 1]);
    }
}
