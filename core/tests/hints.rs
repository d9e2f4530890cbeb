//! A framework's hints against a plain model of their rules.

use std::collections::{BTreeMap, BTreeSet};

use ulms_core::epoch::Handle;
use ulms_core::hints::{BestEvidence, Evidence, Hints, Reason};
use ulms_core::tracker::Tracker;

#[test]
fn random_calls_leave_the_same_blocks_queued() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let tracker: &Tracker = Box::leak(Box::default());
        let (hints, guard) = (Hints::new(tracker), &Handle::register().enter());
        let (mut counts, mut tensors) = (BTreeMap::new(), BTreeSet::new());
        let (mut activated, mut created) = (BTreeSet::new(), BTreeSet::new());
        // Blocks within one of the activations' regions, across two, and longer than one.
        let unit = [512, 5 << 20, 13 << 20][seed as usize % 3];
        // Some runs go long enough between kernels for the list of news to overflow.
        let (calls, kernel_odds) = if seed % 20 == 0 {
            (100_000, 2000)
        } else {
            (500, 1)
        };
        for _ in 0..calls {
            let start = random.u64(..6) * unit;
            let end = start + random.u64(..3) * unit;
            let (key, is_valid) = ((start, end), start != 0 && end != start);
            let is_apart = |block: &(u64, u64)| block.0.max(start) >= block.1.min(end);
            let count: &mut usize = counts.entry(key).or_default();
            match random.u8(..10) {
                0..3 => {
                    hints.activate(start..end, guard);
                    *count += usize::from(is_valid);
                    activated.extend((*count == 1).then_some(key));
                }
                3..7 => {
                    hints.deactivate(start..end, guard);
                    if *count == 1 {
                        activated.remove(&key);
                        created.remove(&key);
                    }
                    *count = count.saturating_sub(1);
                }
                7 if is_valid => {
                    tracker.create_tensor(start..end, guard);
                    hints.created(start..end);
                    for blocks in [&mut tensors, &mut created] {
                        blocks.retain(is_apart);
                        blocks.insert(key);
                    }
                }
                8 if tensors.remove(&key) => {
                    hints.freed(tracker.release_tensor(start, guard).unwrap(), guard);
                    activated.retain(is_apart);
                    created.retain(is_apart);
                }
                9 if random.u32(..kernel_odds) == 0 => {
                    let limit = random.u64(2..8) * unit;
                    let mut taken = Vec::new();
                    hints.take(
                        |block| block.start < limit,
                        guard,
                        |block, reason| taken.push(((block.start, block.end), reason)),
                    );
                    let mut expected = BTreeMap::new();
                    for (blocks, reason) in [
                        (&mut activated, Reason::Activated),
                        (&mut created, Reason::Created),
                    ] {
                        let left = blocks.split_off(&(limit, 0));
                        let wanted = std::mem::replace(blocks, left);
                        expected.extend(wanted.into_iter().map(|block| (block, reason)));
                    }
                    assert_eq!(taken, Vec::from_iter(expected), "seed {seed}");
                }
                _ => {}
            }
        }
    }
}

#[test]
fn better_evidence_wins_whenever_it_comes() {
    use Evidence::{Activation, Cudnn, Malloc};
    let changes = |order: [Evidence; 3]| {
        let best = BestEvidence::new();
        assert_eq!(best.get().factor(), 60);
        order.map(|evidence| best.note(evidence))
    };
    assert_eq!(
        changes([Cudnn, Malloc, Activation]),
        [Some(100), Some(80), Some(100)]
    );
    assert_eq!(changes([Malloc, Cudnn, Malloc]), [Some(80), None, None]);
    assert_eq!(
        changes([Cudnn, Activation, Malloc]),
        [Some(100), None, None]
    );
}
