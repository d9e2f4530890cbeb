//! Every ordinary case, by topic. Each checks its own data.

use ulms_c_tests::shared_library_with_feature;

use crate::harness::{Case, assert_tidy, check_all, ordinary_cases, paged, plain};

fn check(case: &Case) {
    let run = plain(&case.name).succeed();
    assert_eq!(run.counter("live_device_bytes"), 0, "the case itself leaks: {run}");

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

topics!(allocator copy device graph hidden launch lifetime lookup process query stream);

#[test]
fn hidden_pointers_fail_without_their_protection() {
    let library = shared_library_with_feature("ulms-preload", "libulms_preload.so", "unprotected");
    check_all(ordinary_cases().into_iter().filter(|case| case.is("hidden")), |case| {
        let run = paged(&case.name).env("LD_PRELOAD", &library).finish();
        assert!(!run.status.success() && run.stderr.contains("illegal access"), "{run}");
    });
}
