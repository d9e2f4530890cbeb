//! Keeps the cursor on the earlier operation that corresponds to the present one.
//!
//! While the repetition holds, the cursor *follows*: it steps over added, missing and replaced
//! kernels, guided by where the operands' twins were used next. When it keeps disagreeing, it
//! *relocates*: of the earlier uses of the same blocks by the same kernel, it goes to the one whose
//! past agrees longest. Layers look alike, so it is their weights that tell them apart.

use alloc::vec::Vec;

use super::history::{History, Position, UseId};
use crate::tuning::TUNING;

#[derive(Default)]
pub(super) struct Alignment {
    /// The latest operation that has been aligned, and its counterpart.
    aligned: Position,
    cursor: Option<Position>,
    /// A bit for each recent operation that disagreed with its counterpart; bit 0 is the latest.
    disagreements: u32,
    /// Operations in a row whose landmarks their counterparts lacked.
    missed_landmarks: u64,
    credit: i64,
    /// Decaying sums of the sizes of new blocks, of their twins, and of those that are not where
    /// their twins were.
    new_bytes: f64,
    twin_bytes: f64,
    displaced_bytes: f64,
    candidates: Vec<Position>,
    taken: Vec<bool>,
}

impl Alignment {
    /// The cursor, unless the recent past mostly contradicts it.
    pub fn cursor(&self, history: &History) -> Option<Position> {
        self.cursor
            .filter(|&cursor| cursor >= history.oldest() && self.disagreements.count_ones() < 24)
    }

    /// How large new blocks are this time round, against their twins.
    pub fn scale(&self) -> f64 {
        (self.new_bytes + 1.0) / (self.twin_bytes + 1.0)
    }

    /// Whether most new memory is where its twins were.
    pub fn do_addresses_repeat(&self) -> bool {
        2.0 * self.displaced_bytes <= self.new_bytes
    }

    pub fn catch_up(&mut self, history: &mut History) {
        for at in (self.aligned + 1).max(history.oldest())..=history.now() {
            self.credit = (self.credit + TUNING.credit_per_operation).min(TUNING.most_credit);
            if self.repeat(history, at) {
                continue;
            }
            let followed = self
                .cursor
                .and_then(|cursor| self.follow(history, at, cursor));
            self.cursor = followed
                .or(self.cursor)
                .filter(|&cursor| cursor >= history.oldest());
            self.pair(history, at, followed);
            let agrees = followed.is_some_and(|then| are_alike(history, at, then));
            self.disagreements = self.disagreements << 1 | u32::from(!agrees);
            let has_missed = count_landmarks(history, at, followed, &mut self.missed_landmarks);
            // Searches in vain may have spent the credit, and this is the best place for one.
            let least_credit = -TUNING.most_credit / 2 * i64::from(has_missed);
            let is_lost = self.missed_landmarks >= TUNING.lost_landmarks
                || u64::from((self.disagreements as u16).count_ones()) >= TUNING.lost_disagreements;
            if !agrees && (is_lost || self.cursor.is_none()) && self.credit > least_credit {
                self.relocate(history, at);
            }
        }
        self.aligned = history.now();
    }

    /// The usual case, cheaply: the same kernel as after the cursor, and each block where its twin was.
    fn repeat(&mut self, history: &mut History, at: Position) -> bool {
        let Some(then) = self
            .cursor
            .map(|cursor| cursor + 1)
            .filter(|&then| then >= history.oldest())
        else {
            return false;
        };
        let (uses, others) = (history.uses_of(at), history.uses_of(then));
        let is_like_twin = |(id, other): (UseId, UseId)| {
            let (used, twin) = (&history[id], &history[other]);
            match history.previous(id) {
                None => used.bytes == twin.bytes && twin.born() == then,
                Some(_) if used.born() < then => used.is_same_block(twin),
                Some(previous) => history
                    .twin(previous)
                    .is_some_and(|twin| history.next(twin) == Some(other)),
            }
        };
        if history.kind(at) != history.kind(then)
            || uses.end - uses.start != others.end - others.start
            || !uses.clone().zip(others.clone()).all(is_like_twin)
        {
            return false;
        }
        for (id, twin) in uses.zip(others) {
            self.set_twin(history, id, twin, at - then);
            let used = &history[id];
            if used.born() < then && is_landmark(history, id) {
                self.missed_landmarks = 0;
            }
        }
        self.cursor = Some(then);
        self.disagreements <<= 1;
        true
    }

    fn set_twin(&mut self, history: &mut History, id: UseId, twin: UseId, lag: u64) {
        history.set_twin(id, twin, lag);
        if history[id].born() == history[id].at {
            const DECAY: f64 = 63.0 / 64.0;
            let (new, twin) = (&history[id], &history[twin]);
            let displaced = new.bytes * u64::from(new.start != twin.start);
            self.new_bytes = self.new_bytes * DECAY + new.bytes as f64;
            self.twin_bytes = self.twin_bytes * DECAY + twin.bytes as f64;
            self.displaced_bytes = self.displaced_bytes * DECAY + displaced as f64;
        }
    }

    /// The counterpart of `at` near the cursor, or `None` if it looks like an added operation.
    fn follow(&mut self, history: &History, at: Position, cursor: Position) -> Option<Position> {
        let expected = cursor + 1;
        let votes = history.uses_of(at).take(TUNING.voters).filter_map(|id| {
            let twin = history.twin(history.previous(id)?)?;
            Some(history[history.next(twin)?].at)
        });
        let votes: heapless::Vec<Position, { TUNING.voters }> = votes.collect();
        let mut best = (0, None);
        for then in (expected..=expected + TUNING.cursor_lookahead).chain(votes.iter().copied()) {
            if then.abs_diff(expected) > TUNING.cursor_step
                || !(history.oldest()..at).contains(&then)
            {
                continue;
            }
            let same_kernel = history.kind(then) == history.kind(at);
            let support = 3 * usize::from(same_kernel)
                + 2 * votes.iter().filter(|&&vote| vote == then).count();
            // One block's word is too little for a leap: arguments hold stale pointers.
            let is_credible = support > 2
                || (support > 0 && (expected..=expected + TUNING.cursor_lookahead).contains(&then));
            let score = 2 * support + 3 * usize::from(then == expected);
            if is_credible && score > best.0 {
                best = (score, Some(then));
            }
        }
        best.1
    }

    fn relocate(&mut self, history: &mut History, at: Position) {
        self.candidates.clear();
        for id in history.uses_of(at).take(TUNING.voters) {
            let earlier = history
                .earlier(id)
                .skip(1)
                .take(TUNING.candidates_per_block)
                .map(|id| history[id].at);
            let earlier = earlier.inspect(|_| self.credit -= 1);
            self.candidates
                .extend(earlier.filter(|&then| are_alike(history, at, then)));
            // An inner loop may have used the block too often for its first use to be among those.
            if is_landmark(history, id) {
                let mut earlier = history.earlier(id).skip(1).inspect(|_| self.credit -= 1);
                let is_first =
                    |&id: &UseId| history.previous(id).is_none() || is_landmark(history, id);
                let first = earlier.find(is_first).map(|id| history[id].at);
                (self.candidates).extend(first.filter(|&then| are_alike(history, at, then)));
            }
        }
        self.candidates.sort_unstable_by(|a, b| b.cmp(a));
        self.candidates.dedup();
        if self.candidates.is_empty() {
            return;
        }
        let present = self.cursor.map_or(0, |cursor| {
            common_past(history, at, cursor, &mut self.credit).0
        });
        let mut best = (present + TUNING.relocation_margin - 1, 0, None);
        for &then in &self.candidates {
            let (score, length) = common_past(history, at, then, &mut self.credit);
            if score > best.0 {
                best = (score, length, Some(then));
            }
            if self.credit < -TUNING.most_credit {
                break;
            }
        }
        if let (_, length, Some(then)) = best {
            (self.cursor, self.disagreements) = (Some(then), 0);
            self.missed_landmarks = 0;
            for back in (0..length.min(at - then)).rev() {
                self.pair(history, at - back, Some(then - back));
            }
        }
    }

    /// Gives each block that `at` uses a twin among those of its counterpart, where one fits.
    /// The others keep the twins that they had.
    fn pair(&mut self, history: &mut History, at: Position, then: Option<Position>) {
        for id in history.uses_of(at) {
            if let Some(previous) = history.previous(id)
                && let Some(twin) = history.twin(previous)
            {
                history.set_twin(id, twin, history[previous].lag());
            }
        }
        let Some(then) = then else {
            return;
        };
        let (uses, others) = (history.uses_of(at), history.uses_of(then));
        let (count, other_count) = (uses.clone().count(), others.clone().count());
        let mut flags = core::mem::take(&mut self.taken);
        flags.clear();
        flags.resize(count + other_count, false);
        let (paired, taken) = flags.split_at_mut(count);
        for evidence in [
            Evidence::Identity,
            Evidence::Twins,
            Evidence::Size,
            Evidence::Order,
        ] {
            for (index, id) in uses.clone().enumerate() {
                if paired[index] {
                    continue;
                }
                let nearby = if evidence == Evidence::Order {
                    0
                } else {
                    index.min(other_count)
                };
                let found = (nearby..other_count)
                    .chain((0..nearby).rev())
                    .take(
                        2 * TUNING.voters
                            + if evidence == Evidence::Order {
                                index
                            } else {
                                0
                            },
                    )
                    .find(|&other| {
                        !taken[other] && evidence.holds(history, id, others.start + other as u64)
                    });
                if let Some(other) = found {
                    (paired[index], taken[other]) = (true, true);
                    self.set_twin(history, id, others.start + other as u64, at - then);
                }
            }
        }
        self.taken = flags;
    }
}

/// Reasons to take two uses for counterparts, strongest first.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Evidence {
    Identity,
    Twins,
    Size,
    Order,
}

impl Evidence {
    fn holds(self, history: &History, id: UseId, other: UseId) -> bool {
        let (used, candidate) = (&history[id], &history[other]);
        let similar_age = || {
            let (age, other_age) = (used.at - used.born(), candidate.at - candidate.born());
            (age == 0) == (other_age == 0) && age.abs_diff(other_age) <= 8 + age.max(other_age) / 4
        };
        match self {
            Self::Identity => used.is_same_block(candidate),
            Self::Twins => history
                .twin(id)
                .is_some_and(|twin| history[twin].is_same_block(candidate)),
            Self::Size => used.bytes == candidate.bytes && similar_age(),
            Self::Order => {
                used.bytes.max(candidate.bytes) / 64 <= used.bytes.min(candidate.bytes)
                    && similar_age()
            }
        }
    }
}

/// Whether the operation at `then` uses the same block as use `id`.
fn shares_block(history: &History, id: UseId, then: Position) -> bool {
    let mut others = history.uses_of(then).take(2 * TUNING.voters);
    others.any(|other| history[other].is_same_block(&history[id]))
}

pub(super) fn is_landmark(history: &History, id: UseId) -> bool {
    history
        .previous(id)
        .is_some_and(|previous| history[id].at - history[previous].at >= TUNING.landmark_idleness)
}

/// Keeps count of the operations in a row whose counterparts share none of their landmarks that are
/// old enough. True if `at` is one.
fn count_landmarks(
    history: &History,
    at: Position,
    then: Option<Position>,
    missed: &mut u64,
) -> bool {
    let counts =
        |&id: &UseId| is_landmark(history, id) && then.is_none_or(|then| history[id].born() < then);
    let landmarks = history.uses_of(at).take(TUNING.voters).filter(counts);
    let is_shared = landmarks
        .map(|id| then.is_some_and(|then| shares_block(history, id, then)))
        .max();
    *missed = is_shared.map_or(*missed, |it| if it { 0 } else { *missed + 1 });
    is_shared == Some(false)
}

/// Whether two operations could be counterparts. A block older than both should be used by both.
fn are_alike(history: &History, at: Position, then: Position) -> bool {
    let is_missing = |id: UseId| history[id].born() < then && !shares_block(history, id, then);
    history.kind(at) == history.kind(then)
        && !history.uses_of(at).take(TUNING.voters).any(is_missing)
}

/// The best score of a stretch that ends at both positions, and its length.
fn common_past(history: &History, at: Position, then: Position, credit: &mut i64) -> (i64, u64) {
    let (mut score, mut best, mut missed_landmarks) = (0, (0, 0), 0);
    for back in 0..=then - history.oldest() {
        *credit -= 1;
        // An inner loop agrees with itself nearly everywhere, except where its blocks change.
        count_landmarks(history, at - back, Some(then - back), &mut missed_landmarks);
        if missed_landmarks >= TUNING.lost_landmarks {
            break;
        }
        score += if are_alike(history, at - back, then - back) {
            1
        } else {
            TUNING.unlike_score
        };
        if score > best.0 {
            best = (score, back + 1);
        } else if score < best.0 - TUNING.give_up_score {
            break;
        }
    }
    best
}
