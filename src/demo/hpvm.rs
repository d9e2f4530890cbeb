//! `ulms demo hpvm`: compiles the edge-detection example against the runtime, and runs it.

use std::fs;
use std::io::{Write, stdout};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::carried;

const PROGRAM: &str = include_str!("../../examples/hpvm/edge_detection.c");
const KERNELS: &str = include_str!("../../examples/hpvm/edge_detection.cl");

pub fn run() -> Result<()> {
    let library = carried::path(carried::HPVM)?;
    // Beside the library, because that folder is known to allow programs to run.
    let folder = tempfile::tempdir_in(library.with_file_name(""))?;
    let [source, kernels, program] =
        ["edges.c", "edges.cl", "edges"].map(|name| folder.path().join(name));
    fs::write(&source, PROGRAM)?;
    fs::write(&kernels, KERNELS)?;

    let mut compiler = Command::new("cc");
    compiler
        .args(["-O2", "-I"])
        .arg(carried::path(carried::INCLUDE)?);
    compiler.args([&source, &library]).arg("-o").arg(&program);
    let status = compiler.status();
    let status = status.context("this demo needs a C compiler, and `cc` did not start")?;
    ensure!(status.success(), "`cc` could not build the demo");

    writeln!(
        stdout(),
        "Finding edges with a streaming graph of four OpenCL stages and two CPU stages."
    )?;
    let output = Command::new(&program)
        .arg(&kernels)
        .stderr(Stdio::inherit())
        .output()?;
    let printed = String::from_utf8_lossy(&output.stdout);
    // The picture follows the last of the runtime's timer reports.
    let last_report = printed.rsplit_once("Timer Wall Time");
    let picture = last_report.and_then(|(_, rest)| rest.split_once('\n'));
    write!(
        stdout(),
        "{}",
        picture.map_or(&*printed, |(_, picture)| picture)
    )?;
    ensure!(
        output.status.success(),
        "the demo failed ({}). It needs an OpenCL driver: your GPU's, or PoCL (Debian: pocl-opencl-icd)",
        output.status
    );
    Ok(())
}
