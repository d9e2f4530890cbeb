//! The flag that XLA is given, and the heaps that it then has.

use std::{env, fs};

use ulms_c_tests::preload_library;

use crate::harness::{library, paged};

const OURS: &str = "--xla_multiheap_size_constraint_per_heap=268435456";

fn flags_read(is_known: bool, theirs: Option<&str>) -> String {
    let define = if is_known {
        "-DKNOWS_THE_FLAG"
    } else {
        "-DOLD"
    };
    let xla = library("xla").arg(define).build();
    // Constructors run from the last library to the first, so ours has yet to run in one of these.
    let [early, late] = [[preload_library(), xla.clone()], [xla, preload_library()]].map(|order| {
        let run = paged("--list").env("LD_PRELOAD", env::join_paths(order).unwrap());
        let run = theirs.iter().fold(run, |run, it| run.env("XLA_FLAGS", it));
        let output = run.succeed().stdout;
        output["flags: ".len()..output.find(".\n").unwrap()].to_owned()
    });
    assert_eq!(early, late);
    late
}

#[test]
fn our_flag_comes_before_the_users() {
    assert_eq!(flags_read(true, None).trim(), OURS);
    assert_eq!(flags_read(true, Some("")).trim(), OURS);
    assert_eq!(flags_read(true, Some("\t--a=1")), format!("{OURS} \t--a=1"));
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "--a=1\r\n--b").unwrap();
    let read = flags_read(true, file.path().to_str());
    assert_eq!(read, format!("{OURS} --a=1\r\n--b"));
}

#[test]
fn its_heaps_keep_their_addresses() {
    let run = paged("allocator/large_blocks_keep_their_addresses").succeed();
    assert_eq!(run.stat("allocated_bytes"), 0, "{run}");
}

#[test]
fn what_xla_would_refuse_is_left_for_it_to_explain() {
    assert_eq!(flags_read(true, Some("no/such/file")), "no/such/file");
}

#[test]
fn an_xla_without_the_flag_does_not_get_it() {
    assert_eq!(flags_read(false, None), "none");
    assert_eq!(flags_read(false, Some("--a=1")), "--a=1");
}
