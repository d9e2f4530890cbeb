//! What the summary says that paging cost, and what it advises.

use ulms_c_tests::{Finished, Run};

use crate::harness::{paged, paged_as_library};

fn summarized(case: &str, kernel_micros: &str, copy_micros: &str) -> Run {
    (paged_as_library(case).env("ULMS_LOG_LEVEL", "warn"))
        .driver("KERNEL_US", kernel_micros)
        .driver("COPY_US", copy_micros)
}

fn seconds(run: &Finished, name: &str) -> f64 {
    let stats: serde_json::Value = serde_json::from_str(&run.files("stats")[0]).unwrap();
    stats[format!("{name}_seconds")].as_f64().unwrap()
}

#[track_caller]
fn assert_says(run: &Finished, parts: &[&str]) {
    let line = run.stderr.lines().last().unwrap();
    assert!(line.starts_with("ulms: paging cost about"), "{run}");
    assert!(parts.iter().all(|part| line.contains(part)), "{run}");
}

#[test]
fn a_wait_is_lost_only_while_the_gpu_has_no_work() {
    let lost_of_stalled = |kernel_micros, copy_micros| {
        let run = summarized("packing/frozen_weights", kernel_micros, copy_micros).succeed();
        let [lost, paging, whole] = ["lost", "paging", "run"].map(|it| seconds(&run, it));
        assert!(lost <= paging && paging <= whole, "{run}");
        let lacking = run.stat("peak_allocated_bytes") - run.stat("peak_device_bytes");
        assert_says(&run, &[&format!("with {}.0 MiB more", lacking >> 20)]);
        lost / seconds(&run, "stall")
    };
    let (exposed, hidden) = (lost_of_stalled("0", "5000"), lost_of_stalled("20000", "0"));
    assert!(exposed > 0.6 && hidden < 0.4, "{exposed} {hidden}");
}

#[test]
fn a_kernel_that_works_across_the_link_counts_although_nothing_waits() {
    for (case, advice) in [
        ("losses/tensor_over_the_budget", "is larger than the budget"),
        ("losses/operands_over_the_budget", "MiB at once"),
    ] {
        let run = summarized(case, "50000", "0").succeed();
        assert_says(&run, &["the chief cause is kernel mix", advice]);
        // Its forty kernels take two seconds, most of which the card would have saved.
        assert!(run.stat("in_place_launches") >= 40, "{run}");
        assert!(seconds(&run, "lost") > 1.6, "{run}");
    }
}

#[test]
fn a_kernel_that_must_have_everything_mapped_is_named() {
    let run = summarized("packing/frozen_weights", "0", "5000").env("ULMS_MAP_ALL_FOR", "mix");
    assert_says(&run.succeed(), &["kernel mix", "all memory mapped"]);
}

#[test]
fn a_kernel_whose_blocks_must_be_searched_is_named() {
    let run = paged("packing/frozen_weights").env("ULMS_LOG_LEVEL", "warn");
    let run = run.driver("KERNEL_US", "3000").succeed();
    assert_says(&run, &["kernel mix", "searched for pointers"]);
}

#[test]
fn a_job_that_fits_loses_nothing() {
    let run = summarized("packing/frozen_weights", "0", "0").env("ULMS_GPU_MEMORY", "512MiB");
    let run = run.succeed();
    assert_eq!(run.stderr, "");
    assert_eq!(["lost", "paging"].map(|it| seconds(&run, it)), [0.0; 2]);
}
