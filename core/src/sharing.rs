//! How much of a card a job takes for its frames.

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

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn the_reserve_is_kept_unless_it_makes_the_job_fit() {
        let limits = [100, 2300, 2400, 2401].map(|wanted| limit(2400 * MIB, wanted * MIB) / MIB);
        assert_eq!(limits, [2100, 2300, 2400, 2100]);
    }
}
