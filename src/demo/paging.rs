//! `ulms demo`: this program again, under `ulms run`, with a workload three times its budget.

use std::io::{Write, stdout};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use ulms_settings::{Engine, Size, anchor_path, expand_path};

use super::workload;
use crate::{carried, gpu};

const OVERSUBSCRIPTION: u64 = 3;
const BUFFER_BYTES_ON_A_GPU: u64 = 16 << 20;
/// The simulated driver runs kernels on the CPU.
const BUFFER_BYTES_SIMULATED: u64 = 4 << 20;

pub fn run(simulated: bool) -> Result<()> {
    let reason_to_simulate = match simulated {
        true => Some("as asked".to_owned()),
        false => gpu::count().err().map(|error| format!("because {error:#}")),
    };
    let this_program = env::current_exe()?;
    let mut command = Command::new(&this_program);
    let mut buffer_bytes = BUFFER_BYTES_ON_A_GPU;
    if let Some(reason) = reason_to_simulate {
        writeln!(
            stdout(),
            "Using the simulated CUDA driver, {reason}. Times say nothing about a real GPU."
        )?;
        command.env("LD_LIBRARY_PATH", carried::path(carried::SIMULATED_DRIVER)?);
        buffer_bytes = BUFFER_BYTES_SIMULATED;
    }
    let data_bytes = buffer_bytes * workload::BUFFERS as u64;
    let budget = data_bytes / OVERSUBSCRIPTION;
    writeln!(
        stdout(),
        "Working on {} of data, with a budget of {} of GPU memory.",
        Size(data_bytes),
        Size(budget)
    )?;

    let folder = tempfile::tempdir()?;
    let stats = anchor_path(folder.path(), "stats.json".as_ref());
    let mut workload = command
        .args(["run", "--engine", &Engine::Paged.to_string()])
        .args(["--gpu-memory", &budget.to_string(), "--stats"])
        .args([&stats, &this_program])
        .args(["demo", "--workload", &buffer_bytes.to_string()])
        .stdout(Stdio::piped())
        .spawn()?;
    // Passed on from here, so that a reader who leaves is not taken for a failed workload.
    let printed = workload.stdout.take();
    let passed_on = printed.map(|mut printed| io::copy(&mut printed, &mut stdout()));
    let status = workload.wait()?;
    passed_on.transpose()?;
    ensure!(status.success(), "the workload failed ({status})");

    // Inside a distributed job, the name gains the rank.
    let stats = fs::read(expand_path(&stats))
        .context("the workload was not intercepted; try `ulms doctor`")?;
    let stats: serde_json::Value = serde_json::from_slice(&stats)?;
    let [paged_out, peak] =
        ["bytes_out", "peak_device_bytes"].map(|key| stats[key].as_u64().unwrap_or(0));
    ensure!(paged_out > 0, "the workload ran unpaged; try `ulms doctor`");
    ensure!(
        peak <= budget,
        "the workload took {} of GPU memory",
        Size(peak)
    );
    writeln!(stdout(), "The demo passed.")?;
    Ok(())
}
