//! Every ordinary case, by topic. Each checks its own data.

use std::cell::Cell;

use crate::harness::{
    Case, assert_tidy, check_all, ordinary_cases, paged, paged_as_library, plain, seeds,
};

fn check(case: &Case) {
    let run = plain(&case.name).succeed();
    assert_eq!(
        run.counter("live_device_bytes"),
        0,
        "the case itself leaks: {run}"
    );

    let run = paged(&case.name).succeed();
    assert!(!run.stderr.contains("ulms"), "{run}");
    if case.is("pages") {
        assert_tidy(&run);
        assert!(run.stat("bytes_out") > 0, "nothing was paged out in {run}");
    }
}

macro_rules! topics {
    ($($topic:ident)*) => {
        $(#[test]
        fn $topic() {
            let prefix = concat!(stringify!($topic), "/");
            check_all(ordinary_cases().into_iter().filter(|case| case.name.starts_with(prefix)), check);
        })*

        #[test]
        fn no_topic_is_left_out() {
            for Case { name, .. } in ordinary_cases() {
                assert!([$(stringify!($topic)),*].contains(&name.split('/').next().unwrap()), "{name}");
            }
        }
    };
}

topics!(allocator copy device graph hidden launch lifetime lookup packing parts pointers process query random relay segments stream unseen);

/// Custom kernels are suspected of more, which would hide a gap in what is followed for the others.
#[test]
fn a_known_librarys_tables_are_followed() {
    let cases = ordinary_cases().into_iter();
    let is_chosen = |name: &str| name.starts_with("hidden/") || name.contains("carved_after");
    check_all(cases.filter(|case| is_chosen(&case.name)), |case| {
        assert_tidy(&paged_as_library(&case.name).succeed());
    });
}

/// Only debug builds can be told to go without.
#[cfg(debug_assertions)]
#[test]
fn stale_words_do_not_make_a_kernel_a_writer_of_tables() {
    let run = paged_as_library("lifetime/stale_words_beside_tables");
    let run = run.env("ULMS_LOG_LEVEL", "debug").succeed();
    let launches = (run.stderr.lines()).filter(|line| line.contains("mix_table reaches"));
    let targets = Vec::from_iter(launches.map(|line| line.matches("indirect").count()));
    assert_eq!(targets, [1; 10], "{run}");
}

#[test]
fn hidden_pointers_fail_without_their_protection() {
    check_all(
        ordinary_cases()
            .into_iter()
            .filter(|case| case.is("hidden")),
        |case| {
            let run = paged(&case.name)
                .env("ULMS_DEBUG_UNPROTECTED", "1")
                .finish();
            assert!(
                !run.status.success() && run.stderr.contains("illegal access"),
                "{run}"
            );
        },
    );
}

#[test]
fn random_programs_under_several_budgets() {
    check_all(seeds(6), |seed: &usize| {
        let budget = ["12MiB", "20MiB", "32MiB", "56MiB"][seed % 4];
        let run = paged("random/program")
            .env("CLIENT_SEED", seed.to_string())
            .env("ULMS_GPU_MEMORY", budget)
            .succeed();
        assert!(
            run.counter("peak_device_bytes") <= run.stat("budget_bytes")
                && run.stat("peak_host_bytes") > 0,
            "{run}"
        );
        assert_eq!(run.stat("allocated_bytes"), 0, "a leak in {run}");
    });
}

/// The simulated driver really loses what is discarded, so this checks the engine's idea of dead.
#[test]
fn the_unified_engine_keeps_the_data() {
    let topics = ["graph", "lifetime", "random"];
    let is_chosen = |case: &Case| topics.iter().any(|topic| case.name.starts_with(topic));
    let discarded = Cell::new(0);
    check_all(ordinary_cases().into_iter().filter(is_chosen), |case| {
        let run = paged(&case.name).env("ULMS_ENGINE", "unified").succeed();
        assert!(run.counter("cuMemAllocManaged") > 0, "{run}");
        discarded.set(discarded.get() + run.counter("managed_discarded_bytes"));
    });
    assert!(discarded.get() > 0, "nothing was discarded");
}
