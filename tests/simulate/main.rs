//! `ulms simulate`, and through it the paging policy. Every time here is simulated, so it repeats exactly.

mod conditions;
mod jobs;
mod judging;
mod large_blocks;

use std::io::{BufRead, Write};
use std::process::{Command, Output};

use flate2::{Compression, write::GzEncoder};
use jobs::{Job, MIB};
use serde_json::Value;
use ulms_core::trace::Record;

fn simulate(trace: &[u8], arguments: &[&str]) -> Output {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(trace).unwrap();
    Command::new(env!("CARGO_BIN_EXE_ulms"))
        .arg("simulate")
        .arg(file.path())
        .args(arguments)
        .output()
        .unwrap()
}

fn results(trace: &[u8], arguments: &[&str]) -> Vec<Value> {
    let output = simulate(trace, &[&["--json"], arguments].concat());
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    output
        .stdout
        .lines()
        .map(|line| serde_json::from_str(&line.unwrap()).unwrap())
        .collect()
}

fn error(trace: &[u8], arguments: &[&str]) -> String {
    let output = simulate(trace, arguments);
    assert!(!output.status.success() && output.stdout.is_empty());
    String::from_utf8(output.stderr).unwrap()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn steps(result: &Value) -> Vec<f64> {
    serde_json::from_value(result["step_seconds"].clone()).unwrap()
}

/// How many times slower each step is under a budget than with all the memory it wants.
fn slowdowns(job: &Job, budget: u64) -> Vec<f64> {
    let results = results(
        job.text.as_bytes(),
        &[
            "--no-packing",
            "--gpu-memory",
            &format!("{budget}B"),
            "1TiB",
        ],
    );
    let bytes = |name: &str| results[0][name].as_u64().unwrap();
    assert!(bytes("peak_device_bytes") <= budget);
    assert!(bytes("bytes_in") <= bytes("bytes_out"));
    assert_eq!(results[1]["bytes_out"], 0);
    steps(&results[0])
        .iter()
        .zip(steps(&results[1]))
        .map(|(paged, alone)| paged / alone)
        .collect()
}

#[track_caller]
fn assert_below(slowdowns: &[f64], limit: f64) {
    assert!(
        slowdowns
            .iter()
            .all(|slowdown| (0.999..limit).contains(slowdown)),
        "{slowdowns:.2?} against {limit}"
    );
}

#[test]
fn the_hosts_own_time_counts_only_where_the_gpu_runs_dry() {
    let total = |records: &str| {
        let trace = format!("ulms-trace 1\n{records}");
        results(trace.as_bytes(), &["--gpu-memory", "1GiB"])[0]["total_seconds"]
            .as_f64()
            .unwrap()
            .round()
    };
    let (kernel, host) = ("launch 0 0 3000000000\n", "host 2000000000\n");
    assert_eq!(total(&[kernel, host, kernel].concat()), 6.0);
    assert_eq!(total(&[kernel, "sync 0\n", host, kernel].concat()), 8.0);
}

#[test]
fn a_job_that_waits_for_its_python_runs_on_while_pages_move() {
    let slowdown = |waits: bool| {
        let job = jobs::inner_loops(|job, array, _| {
            job.write(Record::Host { nanos: 20_000 });
            job.launch(0, 2, &[array]);
            if waits {
                job.write(Record::Sync { stream: 0 });
            }
        });
        let result = &results(job.text.as_bytes(), &["--gpu-memory", "90%"])[0];
        assert!(result["bytes_in"].as_u64().unwrap() > 0);
        result["slowdown"].as_f64().unwrap()
    };
    let (relayed, waiting) = (slowdown(false), slowdown(true));
    assert!(relayed < 1.02 && waiting > 1.1, "{relayed} and {waiting}");
}

#[test]
fn a_long_loop_on_each_array_does_not_hide_the_loop_over_them() {
    for kernels in [1, 3, 1000] {
        let job = jobs::inner_loops(|job, array, turn| job.launch(turn % kernels, 30, &[array]));
        assert_below(&slowdowns(&job, job.peak * 9 / 10)[3..], 1.05);
    }
}

#[test]
fn training_is_foreseen_from_the_third_step() {
    // The second step, with no forecast yet, is over twice as slow at half the peak.
    let job = jobs::training(&[64; 6], false);
    assert_below(&slowdowns(&job, job.peak * 4 / 5)[2..], 1.2);
    assert_below(&slowdowns(&job, job.peak / 2)[2..], 1.85);
}

#[test]
fn varying_sizes_kernels_and_stale_pointers_do_not_confuse_the_forecast() {
    let job = jobs::training(&[64, 48, 57, 40, 62, 51, 63, 45], true);
    assert_below(&slowdowns(&job, job.peak * 4 / 5)[2..], 1.5);
    assert_below(&slowdowns(&job, job.peak / 2)[2..], 2.3);
}

#[test]
fn accumulated_batches_are_told_apart() {
    let job = jobs::accumulation(false);
    assert_below(&slowdowns(&job, job.peak / 2)[2..], 1.4);
    let job = jobs::accumulation(true);
    assert_below(&slowdowns(&job, job.peak / 2)[2..], 2.2);
}

#[test]
fn training_picks_up_again_after_evaluation() {
    let job = jobs::evaluation();
    assert_below(&slowdowns(&job, job.peak / 2)[2..], 2.2);
}

#[test]
fn one_oversized_batch_slows_no_later_one() {
    let job = jobs::training(&[32, 32, 32, 96, 32, 32, 32], false);
    assert_below(&slowdowns(&job, job.peak * 2 / 3)[4..], 1.05);
}

#[test]
fn a_cyclic_sweep_moves_only_what_does_not_fit() {
    let (job, budget) = (jobs::sweeps(40, false), 3072 * MIB);
    let result = &results(job.text.as_bytes(), &["--gpu-memory", "3GiB"])[0];
    // Evicting the least recently used would move everything, each time round.
    assert!(
        result["bytes_in"].as_u64().unwrap() < 40 * (job.peak - budget) * 3 / 2,
        "{result}"
    );
}

#[test]
fn no_pattern_costs_no_more_than_fetching_on_demand() {
    let job = jobs::sweeps(8, true);
    // Each array's copies, one after the other, and its mappings take 3.3 times as long as its kernel.
    let slowdowns = slowdowns(&job, job.peak / 2);
    let mean = slowdowns.iter().sum::<f64>() / slowdowns.len() as f64;
    assert_below(&[mean], 1.0 + 3.3 / 2.0);
}

#[test]
fn a_launch_larger_than_the_budget_runs_at_the_links_speed() {
    let mut job = Job::new();
    let array = job.alloc(1024 * MIB);
    for _ in 0..4 {
        job.step();
        job.launch(0, 0, &[array]);
    }
    job.step();
    let result = &results(
        job.text.as_bytes(),
        &["--gpu-memory", "256MiB", "--link-in", "10 GB/s"],
    )[0];
    let expected = (768 * MIB) as f64 / 10e9;
    assert!((steps(result)[3] / expected - 1.0).abs() < 0.01, "{result}");
    assert_eq!(result["bytes_out"], 0);
    assert_eq!(result["in_place_launches"], 4);
}

#[test]
fn packing_saves_the_shares_that_it_is_given() {
    let text = jobs::training(&[16; 3], false).text;
    let run = |options: &[&str]| {
        let arguments = [
            &["--gpu-memory", "2GiB", "--link-in", "5", "--link-out", "5"],
            options,
        ]
        .concat();
        let result = results(text.as_bytes(), &arguments).remove(0);
        ["bytes_in", "bytes_out", "total_seconds"].map(|key| result[key].as_f64().unwrap())
    };
    let (plain, packed) = (
        run(&["--no-packing"]),
        run(&["--compressed-to", "0.5", "--unchanged", "50%"]),
    );
    let [inward, outward, time] = [0, 1, 2].map(|index| packed[index] / plain[index]);
    assert!(
        (0.45..0.6).contains(&inward) && (0.2..0.3).contains(&outward) && time < 0.8,
        "{packed:?} {plain:?}"
    );
    assert!(
        error(
            text.as_bytes(),
            &["--gpu-memory", "2GiB", "--unchanged", "7"]
        )
        .contains("between 0 and 1")
    );
}

#[test]
fn the_way_a_trace_is_saved_does_not_matter() {
    let text = jobs::training(&[16; 2], false).text;
    let run = |trace: &[u8]| results(trace, &["--gpu-memory", "2GiB"]);
    let expected = run(text.as_bytes());
    let (first, second) = text.split_at(text.len() / 2);
    let utf16: Vec<_> = format!("\u{feff}{text}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for variant in [
        gzip(&text),
        [gzip(first), gzip(second)].concat(),
        format!("\u{feff}\r\n{}", text.replace('\n', " \r\n\r\n")).into(),
        text.to_uppercase().replace(' ', "\t").into(),
        text.trim_end().into(),
        text.replace('\n', "\r").into(),
        utf16,
    ] {
        assert_eq!(run(&variant), expected);
    }
}

#[test]
fn a_trace_cut_short_is_read_up_to_the_cut() {
    let text = jobs::training(&[16; 4], false).text;
    let run = |trace: &[u8]| steps(&results(trace, &["--gpu-memory", "2GiB"])[0]);
    let whole = run(text.as_bytes());
    let in_last_step = text.rfind("launch").unwrap() + "lau".len();
    assert_eq!(run(&text.as_bytes()[..in_last_step]), whole[..3]);
    let packed = gzip(&text);
    let part = run(&packed[..packed.len() * 2 / 3]);
    assert!((1..4).contains(&part.len()) && whole.starts_with(&part));
}

#[test]
fn errors_name_the_cause() {
    let budget = ["--gpu-memory", "1GiB"];
    for (trace, cause) in [
        ("", "not a trace"),
        ("ulms-trace 4\n", "line 1: trace version \"4\""),
        ("ulms-trace 2\nlink 55 0 29\n", "line 2: a link's speeds"),
        ("ulms-trace 2\nlink 55.3 50 29\n", "valid speed in MB/s"),
        ("ulms-trace 2\nsample 10 16 5000 1\n", "at most 4096"),
        (
            "ulms-trace 1\n\nstep\nalloc 10 many\nstep\n",
            "line 4: \"many\" is not a valid size",
        ),
        (
            "ulms-trace 1\r\nstep\r\rfree\rstep\r",
            "line 4: the hexadecimal address is missing",
        ),
        (
            "ulms-trace 1\nalloc 1000 9000000000000000\n",
            "line 2: the allocations add up to more than",
        ),
        (
            &format!("ulms-trace 1\nname 0 {}\n", "x".repeat(2 << 20)),
            "line 2 is longer than",
        ),
    ] {
        let message = error(trace.as_bytes(), &budget);
        assert!(message.contains(cause), "{message}");
    }
    assert!(error(b"ulms-trace 1\n", &["--gpu-memory", "50%"]).contains("no GPU work"));
    assert!(
        error(
            b"ulms-trace 1\n",
            &["--gpu-memory", "1GiB", "--link-in", "0"]
        )
        .contains("GB/s")
    );
}

#[test]
fn the_table_has_a_row_for_each_budget() {
    let output = simulate(
        jobs::sweeps(2, false).text.as_bytes(),
        &["--gpu-memory", "8GiB", "2GiB"],
    );
    let table = String::from_utf8(output.stdout).unwrap();
    let rows: Vec<_> = table.lines().collect();
    assert!(
        rows[0].contains("a step") && rows[1].contains("64.0 ms") && rows[3].is_empty(),
        "{table}"
    );
}

#[test]
fn budgets_may_be_shares_of_the_peak_or_be_left_out() {
    let text = jobs::sweeps(3, false).text;
    let budgets = |arguments| {
        let results = results(text.as_bytes(), arguments);
        assert!((results.iter()).all(|it| it["peak_allocated_bytes"] == 4096 * MIB));
        Vec::from_iter(
            results
                .iter()
                .map(|it| it["gpu_memory"].as_u64().unwrap() / MIB),
        )
    };
    assert_eq!(budgets(&["--gpu-memory", "75 %", "1g"]), [3072, 1024]);
    let usual = budgets(&[]);
    assert!(usual.is_sorted(), "{usual:?}");
    assert_eq!((usual.len(), usual[3], usual[8]), (9, 2048, 4096));
}

#[test]
fn steps_are_found_where_none_are_marked() {
    for job in [
        jobs::accumulation(true),
        jobs::training(&[64, 48, 57, 40, 62], true),
        jobs::sweeps(5, false),
    ] {
        let run = |text: &str| steps(&results(text.as_bytes(), &["--gpu-memory", "3GiB"])[0]);
        let (marked, found) = (run(&job.text), run(&job.text.replace("step\n", "")));
        assert_eq!(found[1..], marked[1..]);
    }
}
