//! Loom models of the shipped concurrent code. They are in `tests/`; `scripts/loom` runs them.

#![cfg(loom)]

/// Runs `story` under every schedule that has at most `preemptions` forced thread switches.
/// `LOOM_MAX_PREEMPTIONS` overrides the bound.
pub fn explore(preemptions: usize, story: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 20_000;
    model.check(story);
}
