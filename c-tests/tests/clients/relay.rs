//! The cases of `relay.c`, and the processes whose launches must not be relayed.

use ulms_c_tests::Run;

use crate::harness::{assert_tidy, check_all, paged, with_preloaded};

fn relayed_calls(run: Run) -> u64 {
    let run = run.succeed();
    assert_tidy(&run);
    run.stat("relayed_calls")
}

#[test]
fn the_program_runs_ahead_of_a_launch_that_is_held_up() {
    assert!(relayed_calls(paged("relay/runs_ahead")) > 80);
}

#[test]
fn every_way_of_waiting_includes_the_relay() {
    assert!(relayed_calls(paged("relay/is_waited_for")) >= 15);
}

#[test]
fn a_call_that_fails_later_is_made_once_it_can_be() {
    let run = paged("relay/a_failed_call_is_kept").driver("FAIL", "cuLaunchKernel:2000+");
    let run = run.env("ULMS_LOG_LEVEL", "warn").succeed();
    assert_eq!(run.stderr.matches("ULMS_RELAY=never").count(), 1, "{run}");
    assert_tidy(&run);
}

#[test]
fn pending_launches_hold_up_neither_a_child_nor_the_exit() {
    let run = paged("relay/fork_and_exit_with_launches_pending").finish();
    assert_eq!(run.status.code(), Some(42), "{run}");
}

#[test]
fn nothing_is_relayed_where_the_order_could_not_be_kept() {
    let job = || paged("relay/refusals_come_at_once");
    let runs: [&dyn Fn() -> Run; 6] = [
        &|| job().env("ULMS_RELAY", "Never"),
        &|| job().env("CUDA_LAUNCH_BLOCKING", "1"),
        &|| job().driver("VERSION", "99000"),
        &|| with_preloaded(job(), "slow_memory"),
        &|| paged("relay/a_second_context"),
        &|| paged("relay/a_private_table"),
    ];
    check_all(runs, |run| assert_eq!(relayed_calls(run()), 0));
    let forced = [
        job().driver("VERSION", "99000"),
        paged("relay/a_private_table"),
    ];
    for run in forced {
        assert!(relayed_calls(run.env("ULMS_RELAY", "always")) > 0);
    }
}
