//! A framework's hints against a plain model of their rules.

use std::collections::{BTreeMap, BTreeSet};

use ulms_core::epoch::Handle;
use ulms_core::hints::{BestEvidence, Evidence, Hints};

#[test]
fn random_calls_leave_the_same_blocks_queued() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (hints, guard) = (Hints::new(), &Handle::register().pin());
        let (mut counts, mut queued) = (BTreeMap::new(), BTreeSet::new());
        // Some runs go long enough between kernels for the list of news to overflow.
        let (calls, kernel_odds) = if seed % 20 == 0 {
            (50_000, 2000)
        } else {
            (500, 1)
        };
        for _ in 0..calls {
            let start = random.u64(..6) * 512;
            let end = start + random.u64(..3) * 512;
            let (key, is_valid) = ((start, end), start != 0 && end != start);
            let count: &mut usize = counts.entry(key).or_default();
            match random.u8(..10) {
                0..3 => {
                    hints.activate(start..end, guard);
                    *count += usize::from(is_valid);
                    queued.extend((*count == 1).then_some(key));
                }
                3..7 => {
                    hints.deactivate(start..end, guard);
                    queued.retain(|block| *count != 1 || *block != key);
                    *count = count.saturating_sub(1);
                }
                7 => {
                    hints.created(start..end, guard);
                    queued.extend(is_valid.then_some(key));
                }
                8 => {
                    hints.freed(start..end, guard);
                    queued.retain(|block| block.0.max(start) >= block.1.min(end));
                }
                _ if random.u32(..kernel_odds) != 0 => {}
                _ => {
                    let limit = random.u64(2..8) * 512;
                    let mut taken = BTreeSet::new();
                    hints.take(
                        |block| block.start < limit,
                        guard,
                        |block, _| {
                            assert!(taken.insert((block.start, block.end)));
                        },
                    );
                    let left = queued.split_off(&(limit, 0));
                    assert_eq!(taken, std::mem::replace(&mut queued, left), "seed {seed}");
                }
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
