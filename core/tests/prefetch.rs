//! The unified engine's decisions, against a device that only does as it is told.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use ulms_core::prefetch::{Move, Moves, Operation, Prefetcher};

const CHUNK: u64 = 2 << 20;

fn chunks(range: Range<u64>) -> Range<u64> {
    range.start * CHUNK..range.end * CHUNK
}

/// Holds the chunks from 100 on.
struct Device {
    prefetcher: Prefetcher,
    capacity: u64,
    resident: BTreeSet<u64>,
    in_flight: VecDeque<(u64, Vec<Range<u64>>)>,
    dead: Range<u64>,
    operations: u64,
    fetched: u64,
}

impl Device {
    fn new(capacity: u64, allocated: u64) -> Self {
        let mut prefetcher = Prefetcher::new(capacity * CHUNK);
        prefetcher.allocate(chunks(100..100 + allocated));
        Self {
            prefetcher,
            capacity,
            resident: BTreeSet::new(),
            in_flight: VecDeque::new(),
            dead: 0..0,
            operations: 0,
            fetched: 0,
        }
    }

    fn finish_oldest(&mut self) {
        self.prefetcher
            .finish(self.in_flight.pop_front().unwrap().0);
    }

    fn window(&self) -> BTreeSet<u64> {
        let blocks = self.in_flight.iter().flat_map(|(_, blocks)| blocks);
        blocks.cloned().flatten().collect()
    }

    /// Waits as the engine does, and returns the moves in chunks.
    fn launch(&mut self, blocks: &[Range<u64>], factor: u32) -> Moves {
        self.operations += 1;
        let wanted: Vec<_> = blocks.iter().cloned().map(chunks).collect();
        let operation = Operation {
            number: self.operations,
            kind: 1,
            wanted: &wanted,
            used: &wanted,
        };
        while self.prefetcher.must_wait(&operation, factor) {
            self.finish_oldest();
        }
        let (dead, mut moves) = (self.dead.clone(), Moves::new());
        let is_dead = |piece: &Range<u64>, _| dead.contains(&(piece.start / CHUNK));
        self.prefetcher.begin(&operation, &is_dead, &mut moves);
        self.prefetcher.make_room(&is_dead, &mut moves);
        self.in_flight.push_back((self.operations, blocks.to_vec()));
        for (kind, range) in &mut moves {
            *range = range.start / CHUNK..range.end / CHUNK;
            for chunk in range.clone() {
                if *kind == Move::Fetch {
                    self.fetched += 1;
                    self.resident.insert(chunk);
                } else {
                    assert!(self.resident.remove(&chunk));
                    assert_eq!(*kind == Move::Discard, dead.contains(&chunk));
                }
                assert!(self.resident.len() as u64 <= self.capacity);
            }
        }
        moves
    }
}

#[test]
fn random_programs_find_their_blocks_resident_within_the_window() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (factor, mut device) = (random.u32(50..=100), Device::new(32, 80));
        for _ in 0..200 {
            let mut block = |_| {
                let start = random.u64(100..176);
                start..start + random.u64(1..=4)
            };
            let blocks: Vec<_> = (0..3).map(&mut block).collect();
            let before = device.resident.clone();
            for (kind, range) in device.launch(&blocks, factor) {
                assert!(kind != Move::Fetch || before.range(range).next().is_none());
            }
            assert!(device.window().is_subset(&device.resident));
            assert!(device.window().len() as u32 * 100 <= 32 * factor);
            while !device.in_flight.is_empty() && random.u8(..4) == 0 {
                device.finish_oldest();
            }
        }
    }
}

#[test]
fn a_block_in_flight_counts_once() {
    let mut device = Device::new(10, 10);
    for _ in 0..20 {
        device.launch(&[100..105, 102..106], 60);
    }
    assert_eq!((device.in_flight.len(), device.fetched), (20, 6));
}

#[test]
fn a_block_larger_than_the_device_is_left_to_fault_and_casts_doubt_on_the_rest() {
    let mut device = Device::new(16, 40);
    assert_eq!(
        device.launch(&[100..117, 130..132], 100),
        [(Move::Fetch, 130..132)]
    );
    assert_eq!(
        device.launch(&[130..131, 131..132], 100),
        [(Move::Fetch, 130..132)]
    );
    assert_eq!(device.launch(&[130..131, 131..132], 100), []);
}

#[test]
fn dead_pieces_leave_first_and_ahead_of_need() {
    let mut device = Device::new(16, 40);
    device.launch(&[100..110, 110..115], 100);
    device.finish_oldest();
    device.dead = 107..108;
    let moves = device.launch(&[120..121, 120..121], 100);
    assert_eq!(moves, [(Move::Fetch, 120..121), (Move::Discard, 107..108)]);
}

#[test]
fn the_forecast_keeps_part_of_a_cycle_that_recency_would_lose() {
    let mut device = Device::new(32, 40);
    for chunk in (100..140).cycle().take(40 * 20) {
        device.launch(std::slice::from_ref(&(chunk..chunk + 1)), 100);
        device.finish_oldest();
    }
    // Evicting the least recently used would fetch all 800.
    assert!(device.fetched < 400, "{}", device.fetched);
}

#[test]
fn moves_stay_inside_one_allocation() {
    let mut prefetcher = Prefetcher::new(100 * CHUNK);
    prefetcher.allocate(4096..8192);
    prefetcher.allocate(8192..CHUNK + 512);
    let (wanted, mut moves) = (&[0..u64::MAX, 5000..5001], Moves::new());
    let operation = Operation {
        number: 1,
        kind: 1,
        wanted,
        used: wanted,
    };
    prefetcher.begin(&operation, &|_: &Range<u64>, _| false, &mut moves);
    assert_eq!(
        moves,
        [(Move::Fetch, 4096..8192), (Move::Fetch, 8192..CHUNK + 512)]
    );
    prefetcher.free(8192);
    assert_eq!(prefetcher.resident_bytes(), 4096);
}
