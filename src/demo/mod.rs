//! `ulms demo`: programs that show each library at work.

mod hpvm;
mod paging;
mod workload;

use std::process::ExitCode;

use anyhow::Result;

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
        (None, Topic::Paging) => paging::run(arguments.simulated)?,
        (None, Topic::Hpvm) => hpvm::run()?,
    }
    Ok(ExitCode::SUCCESS)
}
