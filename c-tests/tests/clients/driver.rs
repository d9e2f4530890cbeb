//! The simulated driver itself: the other tests mean little unless it notices what is wrong.

use std::os::unix::process::ExitStatusExt;

use crate::harness::{check_all, plain};

#[test]
fn an_illegal_access_is_a_sticky_error_with_its_cause() {
    let causes = [
        ("driver/unmapped", "is not mapped"),
        ("driver/no_access", "has no access"),
        ("driver/not_a_peer", "has no access"),
        ("driver/remapped", "mapped after the work was queued"),
        ("driver/written_while_copied", "on an unordered stream"),
        ("driver/read_before_it_arrives", "on an unordered stream"),
        ("driver/moved_while_mapped", "still mapped"),
    ];
    check_all(causes, |(case, cause)| {
        let run = plain(case).driver("CHECK_MOVES", "true").finish();
        assert!(run.status.success() && run.stderr.contains(cause), "{run}");
    });
}

#[test]
fn the_host_cannot_read_device_memory() {
    const SIGSEGV: i32 = 11;
    assert_eq!(
        plain("driver/host_reads_device_memory")
            .finish()
            .status
            .signal(),
        Some(SIGSEGV)
    );
}

#[test]
fn it_keeps_the_documented_rules() {
    let cases = [
        "mapping_rules",
        "kinds_of_function_handle",
        "default_stream_rules",
        "capture_rules",
    ];
    check_all(cases, |case| _ = plain(&format!("driver/{case}")).succeed());
}

#[test]
fn managed_pages_fault_move_and_are_evicted() {
    let run = plain("driver/managed_memory")
        .driver("MEMORY", "16MiB")
        .succeed();
    assert!(run.log().contains("ran kernel=fill faults=12\n"));
}

#[test]
fn it_fails_the_call_that_it_is_told_to() {
    let run = plain("lookup/linked")
        .driver("FAIL", "cuMemAlloc:3")
        .finish();
    assert!(run.stderr.contains("status 2, not 0"), "{run}");
    assert_eq!(
        (run.counter("cuMemAlloc"), run.counter("live_device_bytes")),
        (3, 8 << 20)
    );
}

#[test]
fn a_bad_setting_is_named() {
    let run = plain("lookup/linked").driver("MEMORY", "plenty").finish();
    assert!(
        !run.status.success() && run.stderr.contains("\"plenty\" in SIMULATED_CUDA_MEMORY"),
        "{run}"
    );
}
