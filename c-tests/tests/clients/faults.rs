//! Fails the k-th call of each driver function, for every k in a short run.

use ulms_c_tests::Run;

use crate::harness::{MIB, check_all, paged};

const BUDGET: u64 = 16 * MIB;
/// How the client exits after a CUDA error that trying again did not cure.
const CUDA_ERROR: i32 = 3;

fn short_run() -> Run {
    paged("fault/short_run")
        .env("ULMS_GPU_MEMORY", BUDGET.to_string())
        .driver("KERNEL_US", "0")
        .driver("COPY_US", "0")
}

/// `suffix` is `+` for a failure that lasts.
fn fail_calls(short_run: fn() -> Run, suffix: &str, is_chosen: fn(&u64) -> bool) {
    let sound = short_run().succeed();
    assert!(sound.stat("bytes_out") > 0 && sound.stat("bytes_in") > 0);
    let functions = sound
        .counters()
        .into_iter()
        .filter(|(name, _)| name.starts_with("cu"));
    let calls = functions.flat_map(|(name, count)| {
        (1..=count)
            .filter(is_chosen)
            .map(move |call| format!("{name}:{call}{suffix}"))
    });
    check_all(calls, |failure| {
        let run = short_run().driver("FAIL", failure).finish();
        assert!(matches!(run.status.code(), Some(0 | CUDA_ERROR)), "{run}");
        assert!(
            !run.stderr.contains("illegal access") && !run.stderr.contains("panic"),
            "{run}"
        );
        // A run that never started CUDA has no report, and one without paging has no budget.
        if suffix.is_empty() && !run.files("stats").is_empty() && run.stat("budget_bytes") > 0 {
            assert!(
                run.counter("peak_device_bytes") <= BUDGET,
                "over the budget: {run}"
            );
            assert_eq!(run.stat("allocated_bytes"), 0, "a leak: {run}");
            assert_eq!(
                run.counter("live_device_bytes"),
                run.stat("device_bytes"),
                "a leak: {run}"
            );
        }
    });
}

#[test]
fn one_failed_call_gives_right_data_or_an_error() {
    fail_calls(short_run, "", |_| true);
}

#[test]
fn a_lasting_failure_gives_right_data_or_an_error() {
    fail_calls(short_run, "+", |call| call.is_power_of_two());
}

#[test]
fn a_failure_while_packing_gives_right_data_or_an_error() {
    let packed = || short_run().env("ULMS_PACKING", "always");
    assert!(packed().succeed().stat("bytes_saved_compressed") > 0);
    fail_calls(packed, "", |call| call % 7 == 2);
}
