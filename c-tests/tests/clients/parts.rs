//! Very large blocks, of which only a part is brought to the card.

use ulms_c_tests::preload_library;

use crate::harness::{MIB, assert_tidy, library, paged_as_library};

#[test]
fn slices_of_one_array_run_on_the_card() {
    let run = paged_as_library("parts/slices_of_one_array").succeed();
    assert_tidy(&run);
    // Of 55 launches, those that do not are the first of each kernel, and the last.
    assert!(run.stat("in_place_launches") <= 10, "{run}");
}

#[test]
fn tables_that_are_hardly_used_stay_where_they_are() {
    let libraries = [preload_library(), library("slow_memory").build()];
    let tables = || paged_as_library("parts/sparse_tables");
    let timed = tables().env("LD_PRELOAD", std::env::join_paths(libraries).unwrap());
    let [timed, untimed] = [timed, tables()].map(|run| run.succeed());
    assert_tidy(&timed);
    assert!(untimed.stat("bytes_in") > 40 * 12 * MIB, "{untimed}");
    assert!(timed.stat("bytes_in") < 10 * 24 * MIB, "{timed}");
}
