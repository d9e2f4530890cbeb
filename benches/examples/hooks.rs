//! The `fromFramework*` hooks beside any other shared library with the same ABI.
//!
//! `cargo run --release -p ulms-benches --example hooks -- BASELINE.so [PATTERN...]`
//!
//! Each measurement is a fresh process with no CUDA in it, so no kernel ever drains the queue.

use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use ulms_benches::{medians, report};
use ulms_c_tests::{CProgram, preload_library, repository};

const ROUNDS: usize = 5;
const USAGE: &str = "usage: hooks BASELINE.so [PATTERN...]";

/// A program in `benches/hooks`, and its last arguments.
const PATTERNS: [(&str, &[&str]); 6] = [
    ("moving.c", &["packed"]),
    ("moving.c", &["scattered"]),
    ("moving.c", &["fresh"]),
    ("moving.c", &["packed", "used"]),
    ("calls.c", &["idle"]),
    ("calls.c", &["active"]),
];

/// The threads, the figure, and the speed-up that is the target.
const FIGURES: [(&str, &str, f64); 4] = [
    ("1", "mean", 3.0),
    ("2", "mean", 10.0),
    ("1", "tail", 2.0),
    ("2", "tail", 2.0),
];

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let (baseline, wanted) = arguments.split_first().ok_or(USAGE)?;
    let baseline = fs::canonicalize(baseline).map_err(|cause| format!("{baseline}: {cause}"))?;
    let libraries = [preload_library(), baseline];
    for (source, pattern) in PATTERNS {
        if wanted.is_empty() || wanted.iter().any(|it| pattern.contains(&it.as_str())) {
            let source = repository().join("benches/hooks").join(source);
            let build = |library| CProgram::new(&source).link(library).build();
            compare(&build(&libraries[0]), &build(&libraries[1]), pattern);
        }
    }
    Ok(())
}

fn compare(ours: &Path, baseline: &Path, pattern: &[&str]) {
    for (threads, figure, target) in FIGURES {
        let arguments = [&[threads, figure], pattern].concat();
        let [paged, unified, baseline] = medians(
            ROUNDS,
            [
                &mut || measure(ours, &arguments, "paged"),
                &mut || measure(ours, &arguments, "unified"),
                &mut || measure(baseline, &arguments, "unified"),
            ],
        );
        for (engine, ours) in [("paged", paged), ("unified", unified)] {
            let case = format!(
                "{engine}: {}, {threads} thread(s), {figure}",
                pattern.join(" ")
            );
            report(&case, ours, "baseline", baseline, Some(target));
        }
    }
}

fn measure(program: &Path, arguments: &[&str], engine: &str) -> f64 {
    let mut command = Command::new(program);
    let output = command.args(arguments).env("ULMS_ENGINE", engine).output();
    let output = output.expect("the program was just built");
    let figure = String::from_utf8_lossy(&output.stdout).trim().parse();
    figure.unwrap_or_else(|_| panic!("{command:?} failed: {output:?}"))
}
