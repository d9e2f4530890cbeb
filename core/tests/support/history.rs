//! Records what real threads did, and searches for an order that explains it (Wing and Gong's
//! method, with states already visited skipped).

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

/// The plain, sequential structure that a concurrent one must imitate.
pub trait Model: Clone + Eq + Hash {
    type Call;
    type Answer: PartialEq;

    fn apply(&mut self, call: &Self::Call) -> Self::Answer;
}

/// One call, with the ticks of a shared clock before and after it.
pub struct Event<M: Model> {
    pub call: M::Call,
    pub answer: M::Answer,
    pub began: u64,
    pub ended: u64,
}

/// Each thread's events, in its own order.
pub type History<M> = Vec<Vec<Event<M>>>;

/// Runs each script on a thread of its own.
pub fn record<M: Model<Call: Send, Answer: Send>>(
    scripts: Vec<Vec<M::Call>>,
    perform: impl Fn(&M::Call) -> M::Answer + Sync,
) -> History<M> {
    let clock = AtomicU64::new(0);
    let start = Barrier::new(scripts.len());
    let event = |call| {
        let began = clock.fetch_add(1, SeqCst);
        let answer = perform(&call);
        let ended = clock.fetch_add(1, SeqCst);
        Event {
            call,
            answer,
            began,
            ended,
        }
    };
    let run = |script: Vec<M::Call>| {
        start.wait();
        script.into_iter().map(event).collect()
    };
    thread::scope(|scope| {
        let threads: Vec<_> = scripts
            .into_iter()
            .map(|script| scope.spawn(|| run(script)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

/// The number of calls during which another began or ended. A history with none shows little.
pub fn overlaps<M: Model>(history: &History<M>) -> usize {
    history
        .iter()
        .flatten()
        .filter(|event| event.ended > event.began + 1)
        .count()
}

/// Whether the calls can be put in one order that keeps each after those that ended before it
/// began, and in which `initial` gives the recorded answers.
pub fn is_linearizable<M: Model>(initial: M, history: &History<M>) -> bool {
    let mut visited = HashSet::new();
    let mut pending = vec![(initial, vec![0; history.len()])];
    while let Some((model, done)) = pending.pop() {
        let next = |thread: usize| history[thread].get(done[thread]);
        let first_end = (0..history.len())
            .filter_map(next)
            .map(|event| event.ended)
            .min();
        let Some(first_end) = first_end else {
            return true;
        };
        for thread in 0..history.len() {
            let Some(event) = next(thread).filter(|event| event.began < first_end) else {
                continue;
            };
            let mut state = (model.clone(), done.clone());
            state.1[thread] += 1;
            if state.0.apply(&event.call) == event.answer && visited.insert(state.clone()) {
                pending.push(state);
            }
        }
    }
    false
}
