//! The tracker against a model that keeps one entry a byte.

use arbitrary::{Arbitrary, Unstructured};
use std::ops::Range;
use ulms_core::{
    epoch::{Guard, Handle},
    tracker::{Kind, Tracker},
};

const ADDRESSES: u64 = 160;

#[derive(Arbitrary, Debug)]
enum Call {
    Allocate,
    Free,
    Hold,
    Create,
    CreateShort,
    Drop,
    DropContaining,
}

#[derive(Clone, Default)]
struct Byte {
    allocation: Option<Range<u64>>,
    held: bool,
    tensor: Option<Range<u64>>,
    dropped: bool,
    dropped_at: u64,
}

struct Model(Vec<Byte>);

impl Model {
    fn bytes(&mut self, range: &Range<u64>) -> &mut [Byte] {
        &mut self.0[range.start as usize..range.end as usize]
    }

    fn forget_tensors(&mut self, range: &Range<u64>) {
        for address in range.clone() {
            if let Some(tensor) = self.0[address as usize].tensor.clone() {
                (self.bytes(&tensor).iter_mut()).for_each(|byte| byte.tensor = None);
            }
        }
        (self.bytes(range).iter_mut()).for_each(|byte| byte.dropped = false);
    }

    fn forget_allocation(&mut self, address: u64) {
        if let Some(allocation) = self.0[address as usize].allocation.clone() {
            for byte in self.bytes(&allocation) {
                (byte.allocation, byte.held) = (None, false);
            }
        }
    }

    fn is_held(&mut self, range: &Range<u64>) -> bool {
        self.bytes(range).iter().any(|byte| byte.held)
    }
}

/// Replays `input` as calls on both, and compares every address after each.
pub fn check(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let (tracker, guard) = (Tracker::default(), &Handle::register().enter());
    let mut model = Model(vec![Byte::default(); ADDRESSES as usize + 1]);
    for _ in 0..input.len().min(1200) / 6 {
        let Ok((call, start, length)) = input.arbitrary::<(Call, u8, u8)>() else {
            break;
        };
        let start = u64::from(start) % ADDRESSES;
        let longest = if let Call::CreateShort = call { 8 } else { 64 };
        let range = start..(start + u64::from(length) % longest).min(ADDRESSES);
        apply(&call, range, &tracker, &mut model, guard);
        compare(&tracker, &mut model, guard);
    }
}

fn apply(call: &Call, range: Range<u64>, tracker: &Tracker, model: &mut Model, guard: &Guard) {
    let now = tracker.tick();
    let is_valid = range.start != 0 && !range.is_empty();
    let first = model.0[range.start as usize].clone();
    match call {
        Call::Allocate => {
            if is_valid {
                model.forget_tensors(&range);
                range.clone().for_each(|at| model.forget_allocation(at));
                for byte in model.bytes(&range) {
                    byte.allocation = Some(range.clone());
                }
            }
            tracker.allocate(range, guard);
        }
        Call::Free => {
            let start = first.allocation.as_ref().map_or(range.start, |it| it.start);
            if let Some(allocation) = &first.allocation {
                model.forget_tensors(allocation);
                model.forget_allocation(start);
            }
            assert_eq!(tracker.free(start, guard), first.allocation);
        }
        Call::Hold => {
            tracker.hold(range.start, guard);
            let allocation = first.allocation.unwrap_or_default();
            (model.bytes(&allocation).iter_mut()).for_each(|byte| byte.held = true);
        }
        Call::Create | Call::CreateShort => {
            tracker.create_tensor(range.clone(), guard);
            if is_valid {
                model.forget_tensors(&range);
                for byte in model.bytes(&range) {
                    byte.tensor = Some(range.clone());
                }
            }
        }
        Call::Drop | Call::DropContaining => {
            let tensor = (first.tensor)
                .filter(|it| matches!(call, Call::DropContaining) || it.start == range.start);
            let start = tensor.as_ref().map_or(range.start, |tensor| tensor.start);
            for byte in model.bytes(&tensor.clone().unwrap_or_default()) {
                (byte.tensor, byte.dropped, byte.dropped_at) = (None, true, now);
            }
            let dead = tensor.filter(|tensor| !model.is_held(tensor));
            assert_eq!(tracker.drop_tensor(start, guard), dead);
        }
    }
}

fn compare(tracker: &Tracker, model: &mut Model, guard: &Guard) {
    let mut dead = Vec::new();
    tracker.for_each_dropped(0..ADDRESSES, guard, |range| dead.extend(range));
    for address in 0..ADDRESSES {
        let byte = model.0[address as usize].clone();
        assert_eq!(tracker.allocation_at(address, guard), byte.allocation);
        assert_eq!(tracker.is_held(address, guard), byte.held);
        let block = tracker.resolve(address, guard);
        let is_dead = block.as_ref().is_some_and(|it| it.kind == Kind::Dropped);
        assert_eq!(dead.contains(&address), is_dead);
        let stretch = address..(address + 3).min(ADDRESSES);
        let is_all_dead = model
            .bytes(&stretch)
            .iter()
            .all(|it| it.dropped && !it.held);
        assert_eq!(
            tracker.is_dead_since(stretch.clone(), u64::MAX, guard),
            is_all_dead
        );
        // A block is never dated before the drop of any of its bytes.
        let too_early = model.bytes(&stretch).iter().map(|it| it.dropped_at).max();
        let too_early = too_early.and_then(|latest| latest.checked_sub(1));
        assert!(too_early.is_none_or(|time| !tracker.is_dead_since(stretch, time, guard)));
        let Some(block) = block else {
            assert!(byte.allocation.is_none() && byte.tensor.is_none() && !byte.dropped);
            continue;
        };
        assert!(block.range.contains(&address));
        assert_eq!(block.held, byte.held);
        let own_bounds = block.range.clone();
        assert_eq!(
            block.allocation,
            byte.allocation.clone().unwrap_or(own_bounds)
        );
        if let Some(tensor) = byte.tensor {
            assert_eq!((block.range, block.kind), (tensor, Kind::Tensor));
        } else if byte.dropped {
            assert!(model.bytes(&block.range).iter().all(|byte| byte.dropped));
            assert_eq!(is_dead, !model.is_held(&block.range));
        } else {
            let is_bare = |at: &u64| {
                let other = &model.0[*at as usize];
                other.allocation == byte.allocation && other.tensor.is_none() && !other.dropped
            };
            let start = (0..=address).rev().take_while(is_bare).last().unwrap();
            let last = (address..ADDRESSES).take_while(is_bare).last().unwrap();
            assert_eq!(
                (block.range, block.kind),
                (start..last + 1, Kind::Untracked)
            );
        }
    }
}
