//! `ulms demo`: this program again, under `ulms run`, with a workload three times its budget.

mod workload;

use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use ulms_settings::{Engine, Size};

use crate::{carried, gpu, hpvm};

const OVERSUBSCRIPTION: u64 = 3;
const BUFFER_BYTES_ON_A_GPU: u64 = 16 << 20;
/// The simulated driver runs kernels on the CPU.
const BUFFER_BYTES_SIMULATED: u64 = 4 << 20;

/// Run a workload that does not fit, and check every word of its result
#[derive(clap::Args)]
#[command(
    after_help = "With no GPU, the paging demo runs on a simulated driver, and says so.

Examples:
  ulms demo
  ulms demo hpvm"
)]
pub struct Arguments {
    /// Which demo
    #[arg(ignore_case = true, default_value = "paging")]
    topic: Topic,
    /// Use the simulated driver even if there is a GPU
    #[arg(long)]
    simulated: bool,
    /// Be the workload, with buffers of this many bytes
    #[arg(long, hide = true)]
    workload: Option<u64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Topic {
    /// A CUDA program with three times more data than its budget
    Paging,
    /// An HPVM pipeline on OpenCL; needs a C compiler
    Hpvm,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    match (arguments.workload, arguments.topic) {
        (Some(buffer_bytes), _) => workload::run(buffer_bytes)?,
        (None, Topic::Paging) => run_paged(arguments.simulated)?,
        (None, Topic::Hpvm) => return hpvm::demo(),
    }
    Ok(ExitCode::SUCCESS)
}

fn run_paged(simulated: bool) -> Result<()> {
    let reason_to_simulate = match simulated {
        true => Some("as asked".to_owned()),
        false => gpu::count().err().map(|error| format!("because {error:#}")),
    };
    let this_program = env::current_exe()?;
    let mut command = Command::new(&this_program);
    let mut buffer_bytes = BUFFER_BYTES_ON_A_GPU;
    if let Some(reason) = reason_to_simulate {
        println!("Using the simulated CUDA driver, {reason}. Times say nothing about a real GPU.");
        command.env("LD_LIBRARY_PATH", carried::path(carried::SIMULATED_DRIVER)?);
        buffer_bytes = BUFFER_BYTES_SIMULATED;
    }
    let data_bytes = buffer_bytes * workload::BUFFERS as u64;
    let budget = data_bytes / OVERSUBSCRIPTION;
    println!(
        "Working on {} of data, with a budget of {} of GPU memory.",
        Size(data_bytes),
        Size(budget)
    );

    let folder = tempfile::tempdir()?;
    let stats = folder.path().join("stats.json");
    let status = command
        .args([
            "run",
            "--engine",
            &Engine::Paged.to_string(),
            "--gpu-memory",
            &budget.to_string(),
            "--stats",
        ])
        .arg(ulms_settings::anchor_path(
            folder.path(),
            "stats.json".as_ref(),
        ))
        .arg(&this_program)
        .args(["demo", "--workload", &buffer_bytes.to_string()])
        .status()?;
    ensure!(status.success(), "the workload failed ({status})");

    let stats = fs::read(stats).context("the workload was not intercepted; try `ulms doctor`")?;
    let stats: serde_json::Value = serde_json::from_slice(&stats)?;
    let [paged_out, peak] =
        ["bytes_out", "peak_device_bytes"].map(|key| stats[key].as_u64().unwrap_or(0));
    ensure!(paged_out > 0, "the workload ran unpaged; try `ulms doctor`");
    ensure!(
        peak <= budget,
        "the workload took {} of GPU memory",
        Size(peak)
    );
    println!("The demo passed.");
    Ok(())
}
