//! The tensor map against a model that keeps one entry for each of several hundred units.

use arbitrary::{Arbitrary, Unstructured};
use std::ops::Range;
use ulms_core::{
    epoch::{Guard, Handle},
    tensor_map::{Phase, Tensor, TensorMap},
};

const UNITS: usize = 400;
/// The first address and the length of a unit. Some layouts reach the ends of the address space.
const LAYOUTS: [(u64, u64); 5] = [
    (0, 1),
    (u64::MAX - UNITS as u64, 1),
    ((1 << 40) - 100 * 512, 512),
    (12_345, 3 << 20),
    (0, u64::MAX / UNITS as u64),
];

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Call {
    Create,
    /// Many tensors side by side, which fill leaves.
    CreateEach,
    /// With the bounds of the tensor that is there.
    CreateAgain,
    Release,
    ReleaseEach,
    Claim,
    Clear,
}

#[derive(Clone, Copy, PartialEq)]
struct Unit {
    /// Tells a tensor from its neighbours.
    number: u64,
    phase: Phase,
    dropped_at: u64,
}

const GAP: Unit = Unit {
    number: 0,
    phase: Phase::Gap,
    dropped_at: 0,
};

struct Pair {
    map: TensorMap,
    guard: Guard,
    units: [Unit; UNITS],
    layout: (u64, u64),
    may_join: bool,
}

impl Pair {
    fn addresses(&self, units: &Range<usize>) -> Range<u64> {
        let address = |unit: usize| self.layout.0 + unit as u64 * self.layout.1;
        address(units.start)..address(units.end)
    }

    /// The units of the tensor or the gap around `unit`.
    fn run(&self, unit: usize) -> Range<usize> {
        let is_same = |other: &&Unit| **other == self.units[unit];
        let before = self.units[..unit].iter().rev().take_while(is_same).count();
        unit - before..unit + self.units[unit..].iter().take_while(is_same).count()
    }

    fn is_live(&self, unit: usize) -> bool {
        matches!(self.units[unit].phase, Phase::New | Phase::Claimed)
    }

    fn write(&mut self, range: Range<usize>, phase: Phase) {
        for unit in range.clone() {
            if self.is_live(unit) {
                let run = self.run(unit);
                self.units[run].fill(GAP);
            }
        }
        let addresses = self.addresses(&range);
        if phase == Phase::Gap {
            self.map.clear(addresses, &self.guard);
            self.units[range].fill(GAP);
        } else {
            self.map.create(addresses, &self.guard, |_| self.may_join);
            let number = self.map.tick();
            self.units[range].fill(Unit {
                number,
                phase,
                ..GAP
            });
        }
    }

    fn release(&mut self, unit: usize) {
        let (run, now) = (self.run(unit), self.map.tick());
        let expected = (self.is_live(unit) && run.start == unit).then(|| self.addresses(&run));
        let start = self.addresses(&(unit..unit)).start;
        assert_eq!(self.map.release(start, &self.guard), expected);
        for unit in self.units[run].iter_mut().filter(|_| expected.is_some()) {
            (unit.phase, unit.dropped_at) = (Phase::Dropped, now);
        }
    }

    fn apply(&mut self, call: Call, range: Range<usize>) {
        let run = self.run(range.start);
        match call {
            Call::Create => self.write(range, Phase::New),
            Call::CreateEach => range.for_each(|unit| self.write(unit..unit + 1, Phase::New)),
            Call::CreateAgain => self.write(run, Phase::New),
            Call::Release => self.release(run.start),
            Call::ReleaseEach => range.for_each(|unit| self.release(unit)),
            Call::Clear => self.write(range, Phase::Gap),
            Call::Claim => {
                let is_new = self.units[run.start].phase == Phase::New;
                assert_eq!(self.map.claim(self.addresses(&run), &self.guard), is_new);
                for unit in self.units[run].iter_mut().filter(|_| is_new) {
                    unit.phase = Phase::Claimed;
                }
            }
        }
    }

    fn scan(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut seen = Vec::new();
        self.map.scan(range, &self.guard, |tensor| {
            seen.push(tensor.range());
            None::<()>
        });
        seen
    }

    fn compare(&self, asked: &Range<usize>) {
        let (everything, mut all) = (self.addresses(&(0..UNITS)), Vec::new());
        let mut unit = 0;
        while unit < UNITS {
            let run = self.run(unit);
            let addresses = self.addresses(&run);
            let (first, last) = (addresses.start, addresses.end - 1);
            for address in [first, first.midpoint(last), last] {
                let Some(tensor) = self.map.get(address, &self.guard) else {
                    assert!(self.units[unit] == GAP);
                    let gap = self
                        .map
                        .gap_around(address, everything.clone(), &self.guard);
                    assert_eq!(gap, addresses);
                    continue;
                };
                self.compare_tensor(&tensor, address, &run);
                all.push(tensor.range());
            }
            unit = run.end;
        }
        all.dedup();
        assert_eq!(self.map.is_vacant(), all.is_empty());
        assert_eq!(self.scan(0..u64::MAX), all);
        let asked = self.addresses(asked);
        all.retain(|tensor| tensor.start.max(asked.start) < tensor.end.min(asked.end));
        assert_eq!(self.scan(asked), all);
    }

    fn compare_tensor(&self, tensor: &Tensor, address: u64, run: &Range<usize>) {
        let expected = self.units[run.start];
        assert_eq!(tensor.is_live(), self.is_live(run.start));
        assert!(address != tensor.start || tensor.phase == expected.phase);
        if tensor.is_live() || !self.may_join {
            assert_eq!(tensor.range(), self.addresses(run));
        }
        if let Some(time) = self.map.dropped_at(tensor) {
            let unit = |address| ((address - self.layout.0) / self.layout.1) as usize;
            let parts = &self.units[unit(tensor.start)..unit(tensor.end)];
            assert!(tensor.range().contains(&address));
            assert!(
                parts
                    .iter()
                    .all(|part| part.phase == Phase::Dropped && part.dropped_at <= time)
            );
            assert!(self.may_join || time == expected.dropped_at);
        }
    }
}

/// Replays `input` as calls on both, and compares every tensor and gap after each.
pub fn check(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let (layout, may_join) = input.arbitrary::<(u8, bool)>().unwrap_or_default();
    let mut pair = Pair {
        map: TensorMap::new(),
        guard: Handle::register().enter(),
        units: [GAP; UNITS],
        layout: LAYOUTS[usize::from(layout) % LAYOUTS.len()],
        may_join,
    };
    // The clock stays within the 16 bits in which dates are exact.
    for _ in 0..input.len().min(1600) / 8 {
        let Ok((call, start, length, scale)) = input.arbitrary::<(Call, u16, u8, u8)>() else {
            break;
        };
        let start = usize::from(start) % UNITS;
        let range = start..UNITS.min(start + usize::from(length >> (scale % 7)));
        pair.apply(call, range.clone());
        pair.compare(&range);
    }
    pair.write(0..UNITS, Phase::Gap);
    pair.compare(&(0..UNITS));
}
