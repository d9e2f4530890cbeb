//! The block map beside a locked `BTreeMap`. Each operation takes a guard or a lock for itself,
//! unless its row says otherwise.

use std::{collections::BTreeMap, hint::black_box, ops::Range, sync::Mutex};
use ulms_benches::{medians, nanoseconds_each, report};
use ulms_core::{block_map::BlockMap, epoch::enter, tracker::Tracker};

const BASE: u64 = 0x7f12_0000_0000;
const BLOCK: u64 = 8 << 10;
const OPERATIONS: usize = 200_000;
const ROUNDS: usize = 9;
const PEER: &str = "Mutex<BTreeMap>";

trait Map: Default + Sync {
    fn insert(&self, range: Range<u64>);
    fn remove(&self, start: u64) -> Option<u64>;
    /// Looks up `N` addresses under one guard or lock.
    fn find<const N: usize>(&self, addresses: [u64; N]) -> [Option<u64>; N];
}

impl Map for BlockMap<()> {
    fn insert(&self, range: Range<u64>) {
        self.insert(range, (), &enter());
    }

    fn remove(&self, start: u64) -> Option<u64> {
        Some(self.remove(start, &enter())?.end())
    }

    fn find<const N: usize>(&self, addresses: [u64; N]) -> [Option<u64>; N] {
        let guard = &enter();
        addresses.map(|address| Some(self.find(address, guard)?.start()))
    }
}

impl Map for Mutex<BTreeMap<u64, u64>> {
    fn insert(&self, range: Range<u64>) {
        self.lock().unwrap().insert(range.start, range.end);
    }

    fn remove(&self, start: u64) -> Option<u64> {
        self.lock().unwrap().remove(&start)
    }

    fn find<const N: usize>(&self, addresses: [u64; N]) -> [Option<u64>; N] {
        let map = self.lock().unwrap();
        addresses.map(|address| {
            let (&start, &end) = map.range(..=address).next_back()?;
            (address < end).then_some(start)
        })
    }
}

/// Blocks in the map, in random order, and the ranges between them that are not.
struct Layout {
    present: Vec<Range<u64>>,
    absent: Vec<Range<u64>>,
}

impl Layout {
    fn new(blocks: usize, mut size: impl FnMut(&mut fastrand::Rng) -> u64) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut end = BASE;
        let mut present: Vec<_> = (0..blocks + blocks / 8)
            .map(|_| {
                let start = end;
                end += size(&mut random);
                start..end
            })
            .collect();
        random.shuffle(&mut present);
        let absent = present.split_off(blocks);
        Self { present, absent }
    }

    fn fill<M: Map>(&self) -> M {
        let map = M::default();
        (self.present.iter()).for_each(|range| map.insert(range.clone()));
        map
    }

    fn addresses(&self) -> Vec<u64> {
        let mut random = fastrand::Rng::with_seed(2);
        let address = |_| {
            let block = random.choice(&self.present).unwrap();
            random.u64(block.clone())
        };
        (0..OPERATIONS).map(address).collect()
    }
}

fn look_up<const N: usize>(map: &impl Map, addresses: &[u64]) -> f64 {
    nanoseconds_each(addresses.len(), || {
        for &batch in addresses.as_chunks::<N>().0 {
            assert!(black_box(map.find(batch)).iter().all(Option::is_some));
        }
    })
}

fn look_up_on_two_threads(map: &impl Map, addresses: &[u64]) -> f64 {
    nanoseconds_each(addresses.len(), || {
        std::thread::scope(|scope| {
            for half in addresses.chunks(addresses.len() / 2) {
                scope.spawn(|| look_up::<1>(map, half));
            }
        });
    })
}

fn insert_and_remove(map: &impl Map, ranges: &[Range<u64>]) -> f64 {
    nanoseconds_each(ranges.len(), || {
        for range in ranges {
            map.insert(range.clone());
            assert_eq!(map.remove(range.start), Some(range.end));
        }
    })
}

fn compare(name: &str, layout: &Layout, has_targets: bool) {
    let ours: BlockMap<()> = layout.fill();
    let peer: Mutex<BTreeMap<u64, u64>> = layout.fill();
    macro_rules! row {
        ($case:literal, $work:expr, $input:expr, $target:expr) => {
            let [ours, peer] = medians(
                ROUNDS,
                [&mut || $work(&ours, $input), &mut || $work(&peer, $input)],
            );
            let target = $target.filter(|_| has_targets);
            report(&format!("{name}: {}", $case), ours, PEER, peer, target);
        };
    }
    let addresses = layout.addresses();
    row!("lookup", look_up::<1>, &addresses, Some(3.0));
    row!("lookup, 8 at a time", look_up::<8>, &addresses, None);
    row!(
        "lookup, 2 threads",
        look_up_on_two_threads,
        &addresses,
        None
    );

    let mut random = fastrand::Rng::with_seed(3);
    let ranges: Vec<_> = (0..OPERATIONS)
        .map(|_| random.choice(&layout.absent).unwrap().clone())
        .collect();
    row!("insert + remove", insert_and_remove, &ranges, Some(2.0));

    let huge: Vec<_> = (0..OPERATIONS)
        .map(|_| BASE + (1 << 36) + (random.u64(..1 << 16) << 21))
        .map(|start| start..start + (1 << 30))
        .collect();
    row!("1 GiB in and out", insert_and_remove, &huge, None);
}

/// What a launch pays for each pointer among its arguments; it takes one guard for all of them.
fn resolve(layout: &Layout) {
    let tracker = Tracker::new();
    let ends = (layout.present.iter()).map(|range| range.end);
    tracker.allocate(BASE..ends.max().unwrap(), &enter());
    (layout.present.iter()).for_each(|range| tracker.create_tensor(range.clone(), &enter()));
    let addresses = layout.addresses();
    let mut launches = || {
        nanoseconds_each(addresses.len(), || {
            for arguments in addresses.chunks(4) {
                let guard = &enter();
                for &address in arguments {
                    assert!(black_box(tracker.resolve(address, guard)).is_some());
                }
            }
        })
    };
    let [time] = medians(ROUNDS, [&mut launches]);
    println!("{:<40} ulms {time:>9.1} ns", "10k mixed: tracker resolve");
}

fn main() {
    compare("10k of 8 KiB", &Layout::new(10_000, |_| BLOCK), true);
    compare("1M of 8 KiB", &Layout::new(1_000_000, |_| BLOCK), true);
    // Multiples of 512 bytes up to 16 MiB, as PyTorch's allocator makes them.
    let mixed = Layout::new(10_000, |random| {
        let scale = random.u32(0..16);
        512 * random.u64(1..=1 << scale)
    });
    compare("10k mixed", &mixed, false);
    resolve(&mixed);
}
