//! The count behind HPVM's last-input buffers, on the runtime's own source file. A lost wake-up
//! shows as a deadlock.

#![cfg(loom)]

use loom::cell::Cell;
use loom::sync::{self, Arc};
use loom::thread::JoinHandle;
use ulms_loom_tests::{explore, lock, spawn_with};

#[path = "../../ffi/hpvm/src/stream/progress.rs"]
mod progress;
use progress::Progress;

fn stage<const N: usize>(progress: &Arc<Progress>) -> JoinHandle<[u64; N]> {
    let reader = progress.add_reader();
    spawn_with(progress, move |progress| {
        [(); N].map(|()| progress.pop(&reader, |_| ()))
    })
}

#[test]
fn every_stage_is_woken_for_every_item() {
    explore(2, || {
        let progress = Arc::new(Progress::default());
        let stages = [stage(&progress), stage(&progress)];
        progress.add_item();
        progress.add_item();
        assert_eq!(stages.map(|stage| stage.join().unwrap()), [[0, 0]; 2]);
    });
}

#[test]
fn the_end_comes_after_the_last_item() {
    explore(3, || {
        let progress = Arc::new(Progress::default());
        let stage = stage(&progress);
        progress.add_item();
        progress.end();
        assert_eq!(stage.join().unwrap(), [0, 1, 1]);
    });
}

#[test]
fn a_direct_push_follows_the_item_and_both_follow_the_hosts_writes() {
    explore(3, || {
        let progress = Progress::default();
        let shared = Arc::new((progress.add_reader(), progress, Cell::new(0)));
        let stage = spawn_with(&shared, |(reader, progress, data)| {
            [
                progress.pop(reader, |_| ()),
                data.get(),
                progress.pop(reader, |_| ()),
            ]
        });
        let (reader, progress, data) = &*shared;
        data.set(5);
        progress.add_item();
        progress.push(reader, 7);
        assert_eq!(stage.join().unwrap(), [0, 5, 7]);
    });
}
