//! The `fromFramework*` hooks beside any other shared library with the same ABI.
//!
//! `cargo run --release -p ulms-benches --example hooks -- BASELINE.so`
//!
//! Each measurement is a fresh process with no CUDA in it, so no kernel ever drains the queue.

use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use ulms_benches::{medians, report};
use ulms_c_tests::{CProgram, preload_library, repository};

const ROUNDS: usize = 3;

fn main() -> Result<(), Box<dyn Error>> {
    let baseline = env::args().nth(1).ok_or("usage: hooks BASELINE.so")?;
    let baseline = fs::canonicalize(&baseline).map_err(|cause| format!("{baseline}: {cause}"))?;
    let [ours, baseline] = [preload_library(), baseline].map(|library| {
        let source = repository().join("benches/hooks/calls.c");
        CProgram::new(source).link(&library).build()
    });
    let cases = [
        ("1", "mean", 3.0),
        ("2", "mean", 10.0),
        ("1", "tail", 2.0),
        ("2", "tail", 2.0),
    ];
    for (blocks, (threads, figure, target)) in ["idle", "active"]
        .into_iter()
        .flat_map(|blocks| cases.map(|case| (blocks, case)))
    {
        let arguments = [threads, figure, blocks];
        let case = format!("{blocks}, {threads} thread(s), {figure}");
        let [paged, unified, baseline] = medians(
            ROUNDS,
            [
                &mut || measure(&ours, arguments, "paged"),
                &mut || measure(&ours, arguments, "unified"),
                &mut || measure(&baseline, arguments, "unified"),
            ],
        );
        for (engine, ours) in [("paged", paged), ("unified", unified)] {
            report(
                &format!("{engine}: {case}"),
                ours,
                "baseline",
                baseline,
                Some(target),
            );
        }
    }
    Ok(())
}

fn measure(program: &Path, arguments: [&str; 3], engine: &str) -> f64 {
    let mut command = Command::new(program);
    let output = command.args(arguments).env("ULMS_ENGINE", engine).output();
    let output = output.expect("the program was just built");
    let figure = String::from_utf8_lossy(&output.stdout).trim().parse();
    figure.unwrap_or_else(|_| panic!("{command:?} failed: {output:?}"))
}
