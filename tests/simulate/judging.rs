//! Which part of a trace a budget is judged by.

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;
use ulms_core::trace::Record;

use crate::jobs::{self, Job, MIB};
use crate::{results, simulate, steps};

const LAYERS: u64 = 16;

/// Weights of 64 MiB a layer: in an allocation each, or all in one.
fn weights(job: &mut Job, is_one_block: bool) -> Vec<u64> {
    let whole = is_one_block.then(|| job.alloc(LAYERS * 64 * MIB));
    let place = |layer| whole.map_or_else(|| job.alloc(64 * MIB), |it| it + layer * 64 * MIB);
    (0..LAYERS).map(place).collect()
}

/// A prompt has kernels of its own, which meet the same weights.
fn generate(job: &mut Job, weights: &[u64], tokens: usize) {
    for (kernel, micros) in [(1, 3000)].into_iter().chain(vec![(2, 100); tokens]) {
        (weights.iter()).for_each(|&weight| job.launch(kernel, micros, &[weight]));
        job.write(Record::Sync { stream: 0 });
    }
}

/// Launches that never repeat.
fn set_up(job: &mut Job, weights: &[u64], launches: u64) {
    (0..launches).for_each(|it| job.launch(100 + it, 50, &[weights[(it % LAYERS) as usize]]));
}

fn at_half(job: &Job) -> Value {
    results(job.text.as_bytes(), &["--gpu-memory", "50%"]).remove(0)
}

fn slowdown(result: &Value) -> f64 {
    result["slowdown"].as_f64().unwrap()
}

#[test]
fn tokens_are_steps_although_prompts_interrupt_them() {
    for is_one_block in [false, true] {
        let mut job = Job::new();
        let weights = weights(&mut job, is_one_block);
        (0..2).for_each(|_| generate(&mut job, &weights, 15));
        let result = at_half(&job);
        assert_eq!(steps(&result).len(), 30, "{result}");
        assert!(slowdown(&result) > 3.0, "{result}");
    }
}

#[test]
fn set_up_and_pauses_do_not_change_the_verdict() {
    let run = |launches, pause| {
        let mut job = Job::new();
        let weights = weights(&mut job, false);
        set_up(&mut job, &weights, launches);
        for _ in 0..8 {
            job.write(Record::Host { nanos: pause });
            generate(&mut job, &weights, 20);
        }
        at_half(&job)
    };
    let (plain, padded) = (run(0, 0), run(8000, 60_000_000_000));
    assert_eq!(steps(&padded).len(), steps(&plain).len());
    assert!(padded["total_seconds"].as_f64() > Some(480.0), "{padded}");
    let ratio = slowdown(&padded) / slowdown(&plain);
    assert!((0.9..1.1).contains(&ratio), "{padded} {plain}");
}

#[test]
fn steps_are_found_in_a_job_that_keeps_no_block() {
    let mut job = Job::new();
    for _ in 0..6 {
        let blocks = weights(&mut job, false);
        job.launch(0, 100, &blocks[..1]);
        blocks.iter().for_each(|&it| job.launch(1, 100, &[it]));
        job.launch(2, 100, &blocks[..1]);
        (blocks.into_iter()).for_each(|address| job.write(Record::Free { address }));
    }
    assert_eq!(steps(&at_half(&job)).len(), 6);
}

#[test]
fn a_few_costly_steps_count() {
    let job = jobs::training(&[16, 16, 16, 16, 96, 16, 16], false);
    let budget = format!("{}B", job.peak * 2 / 3);
    let result = &results(job.text.as_bytes(), &["--gpu-memory", &budget])[0];
    assert!(slowdown(result) > 1.1, "{result}");
}

#[test]
fn with_no_repeating_part_the_whole_is_judged_and_that_is_said() {
    let mut job = Job::new();
    let weights = weights(&mut job, false);
    set_up(&mut job, &weights, 200);
    (0..3).for_each(|_| job.launch(0, 1, &weights[..1]));
    let result = at_half(&job);
    assert_eq!(result["judged_steps"], 0);
    assert_eq!(result["mean_step_seconds"], result["total_seconds"]);
    let table = String::from_utf8(simulate(job.text.as_bytes(), &[]).stdout).unwrap();
    assert!(table.contains("no repeating part was found"), "{table}");
}

#[test]
fn a_pipe_gives_what_a_file_gives() {
    let job = jobs::training(&[16; 4], false).text.replace("step\n", "");
    let piped = |input: Stdio| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ulms"));
        command.args(["simulate", "/dev/stdin", "--gpu-memory", "50%"]);
        let command = command.stdin(input).stdout(Stdio::piped());
        command.stderr(Stdio::piped()).spawn().unwrap()
    };
    let mut child = piped(Stdio::piped());
    (child.stdin.take().unwrap().write_all(job.as_bytes())).unwrap();
    let expected = simulate(job.as_bytes(), &["--gpu-memory", "50%"]);
    assert_eq!(child.wait_with_output().unwrap(), expected);
    let endless = piped(File::open("/dev/zero").unwrap().into());
    let message = endless.wait_with_output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&message).contains("not a trace"));
}
