//! Jobs that come and go on one card.

use tempfile::TempDir;
use ulms_c_tests::{Finished, Run};

use crate::harness::paged_as_library;

fn run_with(case: &str, change: impl FnOnce(Run) -> Run) -> Finished {
    let cards = TempDir::new().unwrap();
    let run = paged_as_library(&format!("sharing/{case}"))
        .env("ULMS_GPU_MEMORY", "")
        .driver("MEMORY", "128MiB")
        .driver("CARDS", cards.path());
    change(run).succeed()
}

macro_rules! cases {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            let run = run_with(stringify!($name), |run| run);
            assert!(run.stat("bytes_out") > 0 && run.stderr.is_empty(), "{run}");
        }
    )*};
}

cases! {
    busy_when_a_stranger_leaves idle_when_a_stranger_leaves a_stranger_takes_the_rest
}
