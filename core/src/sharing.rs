//! How much of a card a job takes for its frames.
//!
//! Jobs that share a card each work out the same division from the same figures, so none is in charge.

use alloc::vec::Vec;

/// One part in this many of the card stays with an idle job, so that it has frames to wake up with.
const IDLE_DIVISOR: u64 = 32;

/// One job's part in a division.
#[derive(Clone, Copy, Debug)]
pub struct Stake {
    /// The bytes of its frames.
    pub held: u64,
    /// The bytes that it would have on an empty card.
    pub wanted: u64,
    /// Whether it is using the GPU.
    pub is_busy: bool,
}

/// What a job that pages leaves free of the `room` that it could have, for what the driver takes
/// later: code, stacks and libraries' state.
pub fn reserve(room: u64) -> u64 {
    (room / 32).max((room / 8).min(768 << 20))
}

/// What a job may take of `room`. It has the reserve too, as far as that makes all it `wanted` fit.
pub fn limit(room: u64, wanted: u64) -> u64 {
    let usual = room - reserve(room);
    if wanted <= room {
        usual.max(wanted)
    } else {
        usual
    }
}

/// Each job's share of what they hold and what is `free`. `None` if all that they want fits.
///
/// The busy jobs come first, in equal parts as far as they want them. The idle ones then keep what they
/// can of what they hold, before any gains.
pub fn divide(stakes: &[Stake], free: u64) -> Option<Vec<u64>> {
    let sum = |part: &dyn Fn(&Stake) -> u64| stakes.iter().map(part).fold(0, u64::saturating_add);
    let room = sum(&|it| it.held).saturating_add(free);
    if sum(&|it| it.wanted) <= room {
        return None;
    }
    let least = |it: &Stake| it.wanted.min(room / IDLE_DIVISOR);
    let urgent = |it: &Stake| if it.is_busy { it.wanted } else { least(it) };
    let kept = |it: &Stake| it.wanted.min(it.held);
    let (mut left, mut shares) = (limit(room, sum(&urgent)), alloc::vec![0; stakes.len()]);
    let rounds: [&dyn Fn(&Stake) -> u64; 4] = [&least, &urgent, &kept, &|it| it.wanted];
    for goal in rounds {
        let mut order = Vec::from_iter(stakes.iter().map(goal).zip(&mut shares));
        order.sort_unstable_by_key(|(goal, share)| goal.saturating_sub(**share));
        for (waiting, (goal, share)) in (1..=order.len() as u64).rev().zip(order) {
            let part = goal.saturating_sub(*share).min(left / waiting);
            (*share, left) = (*share + part, left - part);
        }
    }
    Some(shares)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// In MiB, of 8 GiB.
    fn shares<const N: usize>(jobs: [(u64, u64, bool); N]) -> Option<Vec<u64>> {
        let stakes = jobs.map(|(held, wanted, is_busy)| Stake {
            held: held * MIB,
            wanted: wanted * MIB,
            is_busy,
        });
        let free = 8192 * MIB - stakes.iter().map(|it| it.held).sum::<u64>();
        Some(divide(&stakes, free)?.iter().map(|it| it / MIB).collect())
    }

    #[test]
    fn jobs_that_fit_together_are_left_alone() {
        assert_eq!(shares([(6000, 6000, false), (0, 2192, true)]), None);
    }

    #[test]
    fn busy_jobs_get_equal_parts_as_far_as_they_want_them() {
        let workers = [3072, 3072, 2048, 0].map(|held| (held, 3072, true));
        assert_eq!(shares(workers).unwrap(), [1856; 4]);
        let mixed = [(7000, 9000, true), (0, 1024, true), (0, 5000, true)];
        assert_eq!(shares(mixed).unwrap(), [3200, 1024, 3200]);
    }

    #[test]
    fn idle_jobs_yield_what_busy_ones_want_and_take_nothing_from_each_other() {
        assert_eq!(
            shares([(7000, 7000, false), (0, 5000, true)]).unwrap(),
            [2424, 5000]
        );
        assert_eq!(
            shares([(7000, 7000, false), (0, 7900, true)]).unwrap(),
            [256, 7900]
        );
        assert_eq!(
            shares([(7000, 7000, false), (424, 7000, false)]).unwrap(),
            [7000, 424]
        );
    }

    #[test]
    fn the_reserve_is_kept_unless_it_makes_the_job_fit() {
        let limits = [100, 2300, 2400, 2401].map(|wanted| limit(2400 * MIB, wanted * MIB) / MIB);
        assert_eq!(limits, [2100, 2300, 2400, 2100]);
    }
}
