//! Learning whether a kernel writes addresses to memory, by watching a few of its launches.

use alloc::vec::Vec;

/// How a launch came by a block: the index of an argument word, or another small number that is the
/// same in every launch of that kernel.
pub type Position = u32;

/// Launches that are watched whatever their arguments.
const LAUNCHES_WATCHED: u8 = 2;

/// How many launches in a row may find no table where there once was one, before we stop looking.
const TABLES_EXPECTED: u8 = 3;

/// The same for clues, which no record follows from the kernel that writes them.
const CLUES_EXPECTED: u8 = 16;

/// What is known of one kernel, or one graph.
///
/// A kernel can only write addresses that it was given. So a launch is watched when it is given one
/// in a new way: in an argument that held none before (a range of integers that now starts at an
/// address), or inside a table (a copy whose source now holds addresses).
#[derive(Default)]
pub struct Habits {
    launches: u8,
    writes_everywhere: bool,
    /// By position, a bit for each way in which it has been seen.
    seen: Vec<u8>,
    /// Positions whose blocks the kernel writes addresses to: always, and only when given a table.
    written: [Vec<Position>; 2],
    /// Positions that have lately held a table, and how many more times each is worth searching.
    expected: Vec<(Position, u8)>,
    /// Positions whose contents have lately led to other blocks in a way that only a close reading
    /// shows, and how many more times each is worth one.
    with_clues: Vec<(Position, u8)>,
}

impl Habits {
    /// Notes a launch, given the position of each live block and whether that holds a table.
    /// True if its blocks must be searched for addresses, before it runs and after.
    pub fn must_watch(&mut self, blocks: impl Iterator<Item = (Position, bool)> + Clone) -> bool {
        let has_table = blocks.clone().any(|(_, is_table)| is_table);
        let mut is_new = self.launches < LAUNCHES_WATCHED;
        self.launches = self.launches.saturating_add(1);
        for (position, is_table) in blocks {
            let position = position as usize;
            if position >= self.seen.len() {
                self.seen.resize(position + 1, 0);
            }
            let way = 1 << (u8::from(has_table) + u8::from(is_table));
            is_new |= self.seen[position] & way == 0;
            self.seen[position] |= way;
        }
        is_new
    }

    /// Notes whether the block at `position` is known to hold a table. True if it is not, but should
    /// be searched before the launch because this kernel is usually given one there.
    pub fn misses_table(&mut self, position: Position, is_table: bool) -> bool {
        let known = self.expected.iter_mut().find(|(at, _)| *at == position);
        match (known, is_table) {
            (Some((_, searches)), true) => *searches = TABLES_EXPECTED,
            (None, true) => self.expected.push((position, TABLES_EXPECTED)),
            (Some((_, searches @ 1..)), false) => {
                *searches -= 1;
                return true;
            }
            _ => {}
        }
        false
    }

    /// Notes that the clues in the block at `position` led to another. True if that is news.
    pub fn expect_clues(&mut self, position: Position) -> bool {
        let known = self.with_clues.len();
        self.with_clues.retain(|(at, _)| *at != position);
        self.with_clues.push((position, CLUES_EXPECTED));
        self.with_clues.len() > known
    }

    /// The positions to read closely before a launch.
    pub fn take_expected_clues(&mut self) -> Vec<Position> {
        self.with_clues.retain(|(_, readings)| *readings > 0);
        let each = self.with_clues.iter_mut().map(|(position, readings)| {
            *readings -= 1;
            *position
        });
        each.collect()
    }

    /// A launch could not be watched, because queued work was waiting for the host. That would most
    /// likely happen again, so from now on the kernel is taken to write addresses to all its blocks.
    pub fn assume_the_worst(&mut self) {
        self.writes_everywhere = true;
    }

    /// Records that a watched launch wrote addresses to its block at `position`.
    pub fn learn(&mut self, position: Position, had_table: bool) {
        if !self.writes_addresses(position, had_table) {
            self.written[usize::from(had_table)].push(position);
        }
    }

    /// Whether nothing suggests that it writes addresses or is given tables.
    pub fn is_plain(&self) -> bool {
        !self.writes_everywhere
            && self.expected.is_empty()
            && self.written.iter().all(Vec::is_empty)
    }

    /// Whether a launch may write addresses to its block at `position`.
    pub fn writes_addresses(&self, position: Position, has_table: bool) -> bool {
        self.writes_everywhere
            || self.written[..=usize::from(has_table)]
                .iter()
                .any(|written| written.contains(&position))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_first_launches_and_new_ways_of_getting_an_address_are_watched() {
        let mut habits = Habits::default();
        let mut watched = |blocks: &[(Position, bool)]| habits.must_watch(blocks.iter().copied());
        let plain = [(0, false), (1, false)];
        assert_eq!(
            [watched(&plain), watched(&plain), watched(&plain)],
            [true, true, false]
        );
        for new in [
            &[(0, false), (2, false)],
            &[(0, false), (1, true)],
            &[(0, true), (1, false)],
        ] {
            assert_eq!(
                [watched(new), watched(new), watched(&plain)],
                [true, false, false]
            );
        }
    }

    #[test]
    fn a_table_is_expected_for_a_few_launches_after_the_last_one() {
        let mut habits = Habits::default();
        let given = [false, true, false, false, false, false, true, false];
        let searched = given.map(|is_table| habits.misses_table(5, is_table));
        assert_eq!(
            searched,
            [false, false, true, true, true, false, false, true]
        );
    }

    #[test]
    fn a_kernel_that_copies_tables_is_not_suspected_without_one() {
        let mut habits = Habits::default();
        habits.learn(0, true);
        habits.learn(1, false);
        assert!(habits.writes_addresses(0, true) && !habits.writes_addresses(0, false));
        assert!(habits.writes_addresses(1, true) && habits.writes_addresses(1, false));
        habits.assume_the_worst();
        assert!(habits.writes_addresses(2, false));
    }
}
