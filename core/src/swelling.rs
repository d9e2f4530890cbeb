//! When a framework's cache of freed blocks should be emptied.
//!
//! A framework empties it only when the card is full, which under paging it never is. So a job whose
//! live data fits is held to the card's size, and any other to twice its live data: emptying at each
//! step would cost more than it saves, and give the blocks other addresses than the forecast has.

/// The history of one device's cache.
#[derive(Default)]
pub struct Swelling {
    /// The most that has been needed with the cache empty.
    most_live: u64,
    /// The last allocation did not fit.
    was_over: bool,
}

impl Swelling {
    /// Whether to empty the cache before an allocation that brings the job to `needed` bytes.
    pub fn is_swollen(&mut self, needed: u64, room: u64) -> bool {
        let was_over = core::mem::replace(&mut self.was_over, needed > room);
        if was_over && !self.was_over {
            // The program has shrunk by itself, and may be doing something else now.
            self.most_live = 0;
        }
        match self.most_live > room {
            true => needed > self.most_live.saturating_mul(2),
            false => needed > room,
        }
    }

    /// With the cache emptied, the same allocation brings the job to `needed` bytes.
    pub fn note_emptied(&mut self, needed: u64, room: u64) {
        self.was_over = needed > room;
        self.most_live = self.most_live.max(needed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_pages_keeps_its_allowance_until_it_shrinks_by_itself() {
        let mut cache = Swelling::default();
        assert!(!cache.is_swollen(10, 10) && cache.is_swollen(11, 10));
        cache.note_emptied(11, 10);
        assert!(!cache.is_swollen(22, 10) && cache.is_swollen(23, 10));
        assert!(
            cache.is_swollen(16, 15),
            "on a larger card its live data fits"
        );
        cache.note_emptied(4, 10);
        assert!(!cache.is_swollen(5, 10) && !cache.is_swollen(22, 10));
        assert!(!cache.is_swollen(5, 10) && cache.is_swollen(11, 10));
    }
}
