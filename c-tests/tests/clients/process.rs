//! Life in someone else's process.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use tempfile::TempDir;
use ulms_c_tests::{Run, preload_library, simulated_driver};

use crate::harness::{assert_tidy, check_all, library, paged};

#[test]
fn a_program_without_cuda_is_unaffected() {
    let script = "echo text | /bin/cat; /bin/cat /proc/$$/maps | /bin/grep -c libcuda; exit 5";
    let run = Run::new(Path::new("/bin/bash"), &["-c", script])
        .preloaded()
        .finish();
    assert_eq!(
        (run.status.code(), &*run.stdout, &*run.stderr),
        (Some(5), "text\n0\n", "")
    );
    assert!(run.files("stats").is_empty());
}

#[test]
fn a_forked_worker_writes_no_statistics() {
    assert_eq!(
        paged("process/fork_while_paging")
            .succeed()
            .files("stats")
            .len(),
        1
    );
    assert_eq!(
        paged("process/fork_before_cuda")
            .succeed()
            .files("stats")
            .len(),
        2
    );
}

#[test]
fn another_preload_works_in_either_order() {
    let (ours, other) = (preload_library(), library("neighbour").build());
    check_all([[&ours, &other], [&other, &ours]], |order| {
        let list = std::env::join_paths(order).unwrap();
        let run = paged("lookup/linked").env("LD_PRELOAD", list).succeed();
        assert_tidy(&run);
        assert!(run.stderr.contains("the neighbour was called"), "{run}");
    });
}

#[test]
fn the_exit_status_survives_copies_in_flight() {
    let endings = [
        ("process/return_in_flight", Some(0), None),
        ("process/exit_from_another_thread", Some(42), None),
        ("process/interrupt_in_flight", None, Some(2)),
    ];
    check_all(endings, |&(case, code, signal)| {
        let run = paged(case).driver("COPY_US", "5000").finish();
        assert_eq!(
            (run.status.code(), run.status.signal(), &*run.stderr),
            (code, signal, ""),
            "{run}"
        );
    });
}

/// A copy of the driver from which `dlsym` cannot get the functions that describe parameters.
fn driver_before_12_4() -> TempDir {
    let mut library = fs::read(simulated_driver().join("libcuda.so.1")).unwrap();
    for start in 0..library.len() {
        if library[start..].starts_with(b"GetParamInfo") {
            library[start] = b'X';
        }
    }
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("libcuda.so.1"), library).unwrap();
    directory
}

#[test]
fn a_driver_that_lacks_something_essential_gets_one_warning_and_no_paging() {
    let old_driver = driver_before_12_4();
    let lacking = [
        ("SIMULATED_CUDA_MISSING", "virtual-memory".as_ref()),
        ("SIMULATED_CUDA_MISSING", "host-numa,plain-host".as_ref()),
        ("LD_LIBRARY_PATH", old_driver.path()),
    ];
    check_all(lacking, |&(name, value)| {
        let run = paged("hidden/uploaded_table")
            .env("ULMS_LOG_LEVEL", "warn")
            .env(name, value)
            .succeed();
        assert_eq!(run.stderr.lines().count(), 1, "{run}");
        assert_eq!(run.counter("peak_host_bytes"), 0, "{run}");
    });
}

#[test]
fn a_driver_that_lacks_something_else_still_pages() {
    let lacking = [("MISSING", "export"), ("VERSION", "12040")];
    let cases = [
        "hidden/library_variable_written_while_paging",
        "stream/thread_ends_with_work_queued",
    ];
    check_all(
        lacking
            .iter()
            .flat_map(|lack| cases.map(|case| (lack, case))),
        |((setting, value), case)| {
            let run = paged(case).driver(setting, value).succeed();
            assert_tidy(&run);
            assert!(run.stat("bytes_out") > 0, "{run}");
        },
    );
}
