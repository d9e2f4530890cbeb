//! How many items a graph has been given, which is what its last-input buffers report.
//! `loom-tests/tests/hpvm_progress.rs` checks this file as it stands.
//!
//! Each stage reads a 0 for every item. Keeping one count, and not a ring of zeros for each stage,
//! leaves the host one cache line to write and one wake-up to make, however many stages there are.

use std::collections::VecDeque;

use crate::lock;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{Condvar, Mutex};

/// A stage is asleep. Set and cleared under the lock.
const WATCHED: u64 = 1;
/// The count is no longer the whole story, so a stage that has caught up must take the lock.
const IRREGULAR: u64 = 2;
const ONE_ITEM: u64 = 4;

#[derive(Default)]
pub(super) struct Progress {
    /// The count and both flags. A push and a stage going to sleep both change this one word, so
    /// one of them always sees the other.
    state: AtomicU64,
    irregular: Mutex<Irregular>,
    changed: Condvar,
}

#[derive(Default)]
struct Irregular {
    ended: bool,
    /// For each stage, what the program has itself pushed into its buffer.
    direct: Vec<VecDeque<u64>>,
}

/// One stage's place in the count. Only that stage uses it, so every access is Relaxed.
pub(super) struct Reader {
    stage: usize,
    taken: AtomicU64,
    /// The count when it was last read. Until it is reached, the shared word is left alone.
    known: AtomicU64,
}

impl Progress {
    pub(super) fn add_reader(&self) -> Reader {
        let direct = &mut lock(&self.irregular).direct;
        direct.push(VecDeque::new());
        Reader {
            stage: direct.len() - 1,
            taken: self.count().into(),
            known: self.count().into(),
        }
    }

    /// Gives every stage a 0.
    pub(super) fn add_item(&self) {
        // Release: pairs with `count`, so a stage sees what the host did before the push.
        if self.state.fetch_add(ONE_ITEM, Release) & WATCHED != 0 {
            self.wake(0, |_| ());
        }
    }

    /// Gives one stage `value`, after the zeros that it is owed.
    pub(super) fn push(&self, reader: &Reader, value: u64) {
        self.wake(IRREGULAR, |irregular| {
            irregular.direct[reader.stage].push_back(value)
        });
    }

    /// Gives every stage 1 for good, after all else.
    pub(super) fn end(&self) {
        self.wake(IRREGULAR, |irregular| irregular.ended = true);
    }

    /// Waits for a stage's next value. `linger` may poll its argument for a while first.
    #[inline]
    pub(super) fn pop(&self, reader: &Reader, linger: impl FnOnce(&dyn Fn() -> bool)) -> u64 {
        if self.take_item(reader) {
            return 0;
        }
        // Relaxed: only a hint.
        linger(&|| self.state.load(Relaxed) & !WATCHED != reader.taken.load(Relaxed) * ONE_ITEM);
        if self.take_item(reader) {
            return 0;
        }
        self.pop_asleep(reader)
    }

    #[cold]
    fn pop_asleep(&self, reader: &Reader) -> u64 {
        let mut irregular = lock(&self.irregular);
        loop {
            // Relaxed: the load in `take_item` cannot read an older count than this does.
            self.state.fetch_or(WATCHED, Relaxed);
            if self.take_item(reader) {
                return 0;
            }
            let direct = irregular.direct[reader.stage].pop_front();
            if let Some(value) = direct.or(irregular.ended.then_some(1)) {
                return value;
            }
            let woken = self.changed.wait(irregular);
            irregular = woken.unwrap_or_else(std::sync::PoisonError::into_inner);
        }
    }

    #[inline]
    fn take_item(&self, reader: &Reader) -> bool {
        let taken = reader.taken.load(Relaxed);
        if taken == reader.known.load(Relaxed) {
            reader.known.store(self.count(), Relaxed);
        }
        let available = taken < reader.known.load(Relaxed);
        reader.taken.store(taken + u64::from(available), Relaxed);
        available
    }

    #[inline]
    fn count(&self) -> u64 {
        // Acquire: pairs with `add_item`.
        self.state.load(Acquire) / ONE_ITEM
    }

    fn wake(&self, flag: u64, change: impl FnOnce(&mut Irregular)) {
        let mut irregular = lock(&self.irregular);
        change(&mut irregular);
        // Relaxed: the lock publishes the change.
        let before =
            (self.state).fetch_update(Relaxed, Relaxed, |state| Some(state & !WATCHED | flag));
        drop(irregular);
        // Notifying is a system call, even with nobody asleep.
        if before.is_ok_and(|state| state & WATCHED != 0) {
            self.changed.notify_all();
        }
    }
}
