//! The framework's hooks, the unified engine and the cuBLAS table, on the simulated driver.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use ulms_c_tests::unified::{Replay, blas, run_script};
use ulms_c_tests::{CProgram, Finished, Run, preload_library};

const MIB: u64 = 1 << 20;

/// Runs a script on a device of 100 MiB. Commands are parted by `;`, and `4M` means 4 MiB.
fn run(script: &str, variables: &[(&str, &str)]) -> Finished {
    let expand = |word: &str| match word.strip_suffix('M').map(str::parse::<u64>) {
        Some(Ok(count)) => (count * MIB).to_string(),
        _ => word.to_owned(),
    };
    let line = |command: &str| {
        command
            .split_whitespace()
            .map(expand)
            .collect::<Vec<_>>()
            .join(" ")
    };
    let lines: Vec<_> = script.split(';').map(line).collect();
    run_script(&lines.join("\n"), |run| {
        let run = run.preloaded().driver("MEMORY", "100MiB");
        let defaults = [("ULMS_ENGINE", "unified")].iter();
        (defaults.chain(variables)).fold(run, |run, (name, value)| run.env(name, value))
    })
}

/// The driver's log in short: `fetch 1 4..8` is MiB 4 to 8 of allocation 1, and `wait` is a wait
/// of a stream that the program launches on.
fn calls(run: &Finished) -> Vec<String> {
    let hex = |text: &str| u64::from_str_radix(text, 16).unwrap();
    let allocations: BTreeMap<_, _> = (run.stdout.lines())
        .map(|line| line.split(' ').collect::<Vec<_>>())
        .map(|words| (hex(words[1]), words[0].to_owned()))
        .collect();
    let place = |start: &str, bytes: &str| {
        let (base, index) = allocations.range(..=hex(start)).next_back().unwrap();
        let offset = hex(start) - base;
        format!("{index} {}..{}", offset / MIB, (offset + hex(bytes)) / MIB)
    };
    let log = run.log();
    let launches = log
        .lines()
        .filter(|line| line.starts_with("cuLaunchKernel "));
    let own: BTreeSet<_> = launches.map(|line| field(line, "hStream")).collect();
    let describe = |line: &str| match line.split(' ').next()? {
        "cuLaunchKernel" => Some("launch".to_owned()),
        "cuEventQuery" => Some("query".to_owned()),
        "cuStreamWaitEvent" if own.contains(field(line, "hStream")) => Some("wait".to_owned()),
        "cuMemPrefetchAsync" => {
            assert!(!own.contains(field(line, "hStream")), "{line}");
            let is_fetch = ["0", "1"].contains(&field(line, "dstDevice"));
            let place = place(field(line, "devPtr"), field(line, "count"));
            Some(format!(
                "{} {place}",
                if is_fetch { "fetch" } else { "evict" }
            ))
        }
        "cuMemDiscardBatchAsync" => {
            let (start, bytes) = field(line, "range").split_once('+')?;
            Some(format!("discard {}", place(start, bytes)))
        }
        _ => None,
    };
    log.lines().filter_map(describe).collect()
}

fn field<'a>(line: &'a str, name: &str) -> &'a str {
    let value = |word: &'a str| word.strip_prefix(name)?.strip_prefix('=');
    line.split(' ').find_map(value).unwrap_or_default()
}

fn story(run: &Finished) -> String {
    let mut calls = calls(run);
    calls.retain(|call| call != "query");
    // Whether a later kernel also waits for the same fetch is a matter of timing.
    calls.join("; ").replace("launch; wait", "launch")
}

fn factors(run: &Finished) -> Vec<&str> {
    let announced = run.stderr.lines();
    announced
        .filter_map(|line| line.strip_prefix("ulms: GPU memory factor is set to "))
        .collect()
}

#[test]
fn a_kernel_waits_for_its_prefetches_and_nothing_resident_is_fetched_again() {
    let script = "alloc 1 4M; alloc 2 8M; launch 1 0 4M; sync; launch 1 0 4M; launch 1 0 4M 2 0 8M";
    let run = run(script, &[]);
    assert_eq!(
        story(&run),
        "fetch 1 0..4; wait; launch; launch; fetch 2 0..8; wait; launch"
    );
    assert_eq!(run.counter("managed_faults"), 0);
    assert_eq!(run.counter("cuMemAlloc"), 0);
    assert_eq!(run.stat("bytes_in"), 12 * MIB);
}

#[test]
fn the_engine_runs_only_when_named() {
    let run = run("alloc 1 4M; launch 1 0 4M", &[("ULMS_ENGINE", "")]);
    assert_eq!(
        run.counter("cuMemAllocManaged") + run.counter("cuMemPrefetchAsync"),
        0
    );
}

#[test]
fn the_window_admits_the_factors_share_and_a_stuck_kernel_causes_no_hang() {
    let case = |factor: &str, prelude: &str, admitted: usize| {
        let mut script = format!("{prelude}; block;");
        for index in 1..=admitted + 1 {
            // The first block is in every kernel, and counts once.
            write!(script, "alloc {index} 10M; launch 1 0 10M {index} 0 10M;").unwrap();
        }
        let run = run(&(script + "unblock"), &[("ULMS_GPU_MEMORY_FACTOR", factor)]);
        let calls = calls(&run);
        let polls = |calls: &[String]| calls.iter().filter(|call| *call == "query").count();
        let stalled = calls
            .split(|call| call == "launch")
            .position(|calls| polls(calls) > 8);
        assert_eq!(stalled, Some(admitted), "{run}");
        let last_fetch = calls.iter().rposition(|call| call.starts_with("fetch"));
        assert!(polls(&calls[last_fetch.unwrap()..]) < 8);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| case("", "", 6));
        scope.spawn(|| case("", "tensor 0 4096 1", 8));
        scope.spawn(|| case("35", "cudnn", 3));
    });
}

#[test]
fn each_change_of_the_factor_is_logged_once() {
    let info = ("ULMS_LOG_LEVEL", "Info");
    let rising = "cudnn; cudnn; tensor 0 4096 1; tensor 0 8192 1; activate 0 4096 1; cudnn";
    for engine in ["paged", "unified"] {
        let run = run(rising, &[info, ("ULMS_ENGINE", engine)]);
        assert_eq!(factors(&run), ["100%", "80%", "100%"]);
    }
    assert_eq!(factors(&run("tensor 0 4096 1; cudnn", &[info])), ["80%"]);
    assert!(factors(&run("tensor 0 0 1; activate 0 4096 0", &[info])).is_empty());
    assert!(factors(&run(rising, &[])).is_empty());
    assert_eq!(
        factors(&run(rising, &[info, ("ULMS_GPU_MEMORY_FACTOR", "45")])),
        ["45%"]
    );

    let bad = run(rising, &[info, ("ULMS_GPU_MEMORY_FACTOR", "lots")]);
    assert_eq!(
        bad.stderr
            .matches("ULMS_GPU_MEMORY_FACTOR=\"lots\"")
            .count(),
        1
    );
    assert_eq!(factors(&bad), ["100%", "80%", "100%"]);
}

#[test]
fn each_analysis_mode_heeds_its_hints_and_records_all_of_them() {
    let script = "alloc 1 16M; tensor 1 0 2M; activate 1 4M 2M; cudnn; launch 1 8M 2M; \
                  deactivate 1 4M 2M; drop 1 0";
    for (mode, fetches) in [
        ("1", "fetch 1 0..16"),
        ("2", "fetch 1 2..16; fetch 1 0..2"),
        ("3", "fetch 1 0..2; fetch 1 4..6"),
    ] {
        let run = run(
            script,
            &[("ULMS_ANALYSIS", mode), ("ULMS_TRACE", "trace.%p")],
        );
        assert_eq!(story(&run), format!("{fetches}; wait; launch"));
        let trace = run.files("trace").concat();
        let kinds: Vec<_> = trace
            .lines()
            .filter_map(|line| line.split(' ').next())
            .filter(|&kind| kind != "host")
            .collect();
        let expected = "ulms-trace alloc tensor activate call name launch deactivate drop sync";
        assert_eq!(kinds.join(" "), expected);
        assert!(
            trace.contains("\ncall cudnnCreate\n") && trace.contains("\nname 0 touch\n"),
            "{trace}"
        );
    }
}

#[test]
fn random_hook_calls_queue_what_a_plain_model_does() {
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut script, mut expected) = (String::new(), Vec::new());
        // A new allocation for each kernel, so that everything queued is also fetched.
        for index in 1..=40 {
            write!(script, "alloc {index} 16M;").unwrap();
            let (mut counts, mut queued) = (BTreeMap::new(), BTreeSet::new());
            let (mut tensors, mut new) = (BTreeSet::new(), BTreeSet::new());
            for _ in 0..random.usize(..24) {
                let start = 2 * random.u64(..5);
                let block = (start, start + 2 * random.u64(..3));
                let overlaps = |(a, b): (u64, u64), (c, d): (u64, u64)| a.max(c) < b.min(d);
                let hook =
                    random.choice(["tensor", "drop", "activate", "deactivate", "deactivate"]);
                write!(
                    script,
                    "{} {index} {start}M {}M;",
                    hook.unwrap(),
                    block.1 - start
                )
                .unwrap();
                let count: &mut u32 = counts.entry(block).or_default();
                match hook.unwrap() {
                    "drop" => {
                        if let Some(&freed) = tensors.range((start, 0)..(start + 1, 0)).next() {
                            tensors.remove(&freed);
                            queued.retain(|&other| !overlaps(other, freed));
                        }
                    }
                    _ if block.1 == start => {}
                    "tensor" => {
                        tensors.retain(|&other| !overlaps(other, block));
                        tensors.insert(block);
                        new.insert(block);
                    }
                    "activate" => {
                        *count += 1;
                        queued.extend((*count == 1).then_some(block));
                    }
                    _ => {
                        for queue in [&mut queued, &mut new] {
                            queue.retain(|&other| *count != 1 || other != block);
                        }
                        *count = count.saturating_sub(1);
                    }
                }
            }
            script += "launch;";
            expected.push(
                (queued.iter().chain(new.intersection(&tensors)))
                    .flat_map(|&(a, b)| a..b)
                    .collect::<BTreeSet<_>>(),
            );
        }
        let calls = calls(&run(&script, &[("SIMULATED_CUDA_MEMORY", "1GiB")]));
        let mibs = |call: &String| {
            let (start, end) = call
                .strip_prefix("fetch ")?
                .split_once(' ')?
                .1
                .split_once("..")?;
            Some(start.parse::<u64>().ok()?..end.parse().ok()?)
        };
        let fetched: Vec<BTreeSet<_>> = (calls.split(|call| call == "launch").take(40))
            .map(|calls| calls.iter().filter_map(mibs).flatten().collect())
            .collect();
        assert_eq!(fetched, expected, "seed {seed}");
    }
}

#[test]
fn a_gemm_gives_exact_operands_in_an_allocation_too_large_to_prefetch() {
    let plain = "gemm 1 1024 2048 512 1 0 1 20M 1 40M";
    let batched = "batched-gemm 0 1024 1024 1024 1 64M 1 80M 1 90M -1048576 3";
    let script = format!("alloc 1 200M; {plain}; sync; {batched}; sync; launch 1 150M 2M");
    let run = run(&script, &[("ULMS_LOG_LEVEL", "debug")]);
    let expected = "fetch 1 0..2; fetch 1 20..24; fetch 1 40..48; wait; launch; launch; \
                    fetch 1 60..66; fetch 1 80..82; fetch 1 90..102; wait; launch; launch; launch";
    assert_eq!(story(&run), expected);
    assert!(
        run.stderr
            .contains("ulms: call cublasGemmStridedBatchedEx\n")
    );
}

/// Fills three tensors, releases two as told, lets `operations` pass, and crowds the device.
fn crowd(release: &str, operations: usize, variables: &[(&str, &str)]) -> Finished {
    let mut script = "alloc 1 12M; alloc 2 2M;".to_owned();
    for offset in [0, 4, 8] {
        write!(script, "tensor 1 {offset}M 4M; fill 1 {offset}M 4M 7;").unwrap();
    }
    script += &format!("{release}; {}", "launch 2 0 2M;".repeat(operations));
    for index in 3..15 {
        write!(script, "sync; alloc {index} 20M; launch {index} 0 20M;").unwrap();
    }
    run(&(script + "expect 1 8M 4M 7"), variables)
}

#[test]
fn only_what_has_long_been_dead_is_discarded() {
    let dropped = crowd("drop 1 0; drop 1 4M; tensor 1 7M 1M", 70, &[]);
    assert!(
        story(&dropped).contains("discard 1 0..6"),
        "{}",
        story(&dropped)
    );
    assert_eq!(dropped.counter("managed_discarded_bytes"), 6 * MIB);
    assert_eq!(
        dropped.counter("managed_evicted_bytes"),
        0,
        "the driver chose a victim"
    );

    let deactivated = "activate 1 8M 4M; deactivate 1 8M 4M";
    for kept in [
        crowd("drop 1 0", 0, &[]),
        crowd(deactivated, 70, &[]),
        crowd("drop 1 0", 70, &[("ULMS_ANALYSIS", "1")]),
        crowd(
            "drop 1 0",
            70,
            &[("SIMULATED_CUDA_MISSING", "cuMemDiscardBatchAsync")],
        ),
    ] {
        assert_eq!(kept.counter("managed_discarded_bytes"), 0);
        assert_eq!(kept.stderr, "");
    }
}

#[test]
fn each_device_prefetches_its_own_blocks() {
    let script = "alloc 1 4M; stream 2; alloc 2 4M; activate 1 0 4M; activate 2 0 4M; launch 2 0 4M; \
                  sync; stream 0; launch 1 0 4M";
    let run = run(script, &[("SIMULATED_CUDA_DEVICES", "2")]);
    assert_eq!(
        story(&run),
        "fetch 2 0..4; wait; launch; fetch 1 0..4; wait; launch"
    );
    assert_eq!(run.counter("managed_faults"), 0);
}

#[test]
fn memory_and_events_are_given_back() {
    let step =
        "alloc-async 1 8M; launch 1 0 8M; free-async 1; sync; alloc 2 8M; launch 2 0 8M; free 2;";
    let script = format!("alloc 3 4M; launch 3 0 4M; reset; {}", step.repeat(30));
    let run = run(&script, &[]);
    assert_eq!(run.counter("live_managed_bytes"), 0);
    assert_eq!(run.counter("managed_faults"), 0);
    assert!(run.counter("cuEventCreate") < 12);
    assert_eq!(run.stat("allocated_bytes"), 0);
}

#[test]
fn a_failed_call_of_the_engine_costs_only_faults() {
    let functions = [
        "cuMemPrefetchAsync",
        "cuEventCreate",
        "cuEventRecord",
        "cuEventQuery",
    ];
    for function in functions
        .into_iter()
        .chain(["cuStreamWaitEvent", "cuMemDiscardBatchAsync"])
    {
        for which in ["1", "2+"] {
            let failure = format!("{function}:{which}");
            let reuse = "drop 1 0; drop 1 4M";
            let run = crowd(reuse, 70, &[("SIMULATED_CUDA_FAIL", &failure)]);
            assert_eq!(run.counter("cuLaunchKernel"), 82, "{run}");
        }
    }
}

#[test]
fn the_paged_engine_brings_in_an_activated_block_with_the_next_kernel() {
    let bytes_in = |hint: &str| {
        let mut script = "alloc 1 8M; fill 1 0 8M 7;".to_owned();
        for index in 2..12 {
            write!(script, "alloc {index} 24M; launch {index} 0 24M; sync;").unwrap();
        }
        let script = format!("{script} {hint}; launch; sync");
        run(
            &script,
            &[("ULMS_ENGINE", "paged"), ("ULMS_GPU_MEMORY_FACTOR", "32")],
        )
        .stat("bytes_in")
    };
    assert_eq!(bytes_in("activate 1 0 8M; deactivate 1 0 8M"), 0);
    assert!(bytes_in("activate 1 0 8M") >= 8 * MIB);
}

#[test]
fn a_training_loop_at_half_its_peak_hardly_faults() {
    let mut trace = format!("ulms-trace 1\nalloc 10000000 {}\n", 400 * MIB);
    let (weight, output) = (
        |layer: u64| (256 + 4 * layer) * MIB,
        |layer: u64| (400 + 8 * layer) * MIB,
    );
    for layer in 0..24 {
        writeln!(trace, "tensor {:x} {}", weight(layer), 4 * MIB).unwrap();
    }
    for _ in 0..4 {
        for layer in 0..24 {
            let (weight, output) = (weight(layer), output(layer));
            writeln!(
                trace,
                "tensor {output:x} {}\nlaunch 0 0 1 {weight:x} {output:x}",
                8 * MIB
            )
            .unwrap();
        }
        for (weight, output) in (0..24).rev().map(|layer| (weight(layer), output(layer))) {
            writeln!(trace, "launch 1 0 1 {weight:x} {output:x}\ndrop {output:x}").unwrap();
        }
    }
    let runs = Replay::of(&trace).unwrap().run_at_half_its_peak();
    let [alone, ours] = runs.map(|run| run.counter("managed_faults"));
    assert!(alone > 400 && ours * 20 <= alone, "{ours} of {alone}");
}

#[test]
fn hooks_need_no_cuda_and_each_caller_reaches_its_own_library() {
    let plugins = [8, 9].map(|version| {
        let plugin = CProgram::new("unified/plugin.c")
            .shared()
            .link(&blas(version));
        plugin.build().display().to_string()
    });
    let program = CProgram::new("unified/no_cuda.c")
        .link(&preload_library())
        .build();
    for engine in ["paged", "unified"] {
        let run = Run::new(&program, &[&plugins[0], &plugins[1]]).env("LD_LIBRARY_PATH", "");
        let run = run.env("ULMS_ENGINE", engine).succeed();
        assert_eq!((&*run.stdout, &*run.stderr), ("8\n9\n", ""));
    }
}
