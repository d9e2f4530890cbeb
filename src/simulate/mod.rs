//! `ulms simulate`: what a recorded program would cost under a memory budget, with no GPU.
//!
//! It is an executor of the library's own engine, which learns of each record only when the
//! simulated host reaches it. Only the time that things take is modelled.

mod link;
mod machine;
mod packing;
mod program;
mod reader;
mod replay;
mod steps;
mod worker;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
pub use ulms_core::engine::Direction;
use ulms_settings::{Amount, Size};

use crate::table;
pub use link::Speeds;
pub use replay::Trace;

/// Predict from a trace what each memory budget would cost, with no GPU
#[derive(clap::Args)]
#[command(
    // The trace comes first, or it would be taken for one more budget.
    override_usage = "ulms simulate <TRACE> --gpu-memory <SIZE>... [OPTIONS]",
    after_help = "Example:\n  ulms simulate job.trace --gpu-memory 16GiB 12GiB 8GiB"
)]
pub struct Arguments {
    /// A trace from `ulms run --trace`, plain or gzipped
    trace: PathBuf,
    /// The budgets to try, such as 9GiB
    #[arg(long, value_name = "SIZE", required = true, num_args = 1.., value_parser = budget)]
    gpu_memory: Vec<u64>,
    #[command(flatten)]
    speeds: Speeds,
    /// Print one JSON object a budget, each on its own line
    #[arg(long)]
    json: bool,
}

/// Parses a budget for a trace.
pub fn budget(text: &str) -> Result<u64, String> {
    match text.parse()? {
        Amount::Bytes(bytes) => Ok(bytes),
        Amount::Percent(_) => {
            Err("a trace has no card to take a percentage of: give a size, such as 9GiB".into())
        }
    }
}

/// Something that happened in a simulation. Times are nanoseconds from its start.
pub enum Event<'a> {
    /// A kernel's name, before its first launch.
    Name { kernel: u64, text: &'a str },
    /// The GPU ran an operation, after standing idle for `stall` because its pages were not ready.
    /// `missing` is the largest of its blocks that was not in place: its trace address and size.
    Operation {
        work: Work,
        start: u64,
        end: u64,
        stall: u64,
        missing: Option<(u64, u64)>,
    },
    /// The pager copied a page.
    Copy {
        direction: Direction,
        start: u64,
        end: u64,
        bytes: u64,
    },
    /// The memory in use changed.
    Memory {
        time: u64,
        device_bytes: u64,
        host_bytes: u64,
    },
    /// A step boundary.
    Step { time: u64 },
}

type Observer<'a> = &'a mut dyn FnMut(Event<'_>);

/// What an operation is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Work {
    /// A kernel, by its id in the trace.
    Kernel(u64),
    /// One of the program's own copies.
    Copy,
    /// A memset.
    Fill,
}

/// The result for one budget.
#[derive(Default)]
pub struct Outcome {
    /// The budget, in bytes.
    pub gpu_memory: u64,
    /// The time of each step; if none is marked or found, that of the whole trace.
    pub step_seconds: Vec<f64>,
    /// The time of the whole trace.
    pub total_seconds: f64,
    /// How long the GPU waited for pages.
    pub stall_seconds: f64,
    /// Bytes that the pager copied to the device.
    pub bytes_in: u64,
    /// Bytes that it copied to the host.
    pub bytes_out: u64,
    /// The most device memory in use at once.
    pub peak_device_bytes: u64,
    /// The most pinned host memory in use at once.
    pub peak_host_bytes: u64,
}

impl Outcome {
    /// The index of the median step.
    pub fn median_step(&self) -> usize {
        let seconds = &self.step_seconds;
        let mut steps = Vec::from_iter(0..seconds.len());
        steps.sort_by(|&one, &other| seconds[one].total_cmp(&seconds[other]));
        steps[(steps.len() - 1) / 2]
    }

    /// The time of the median step, or of the whole trace if it has none.
    pub fn median_step_seconds(&self) -> f64 {
        self.step_seconds[self.median_step()]
    }
}

/// Runs the command.
pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let trace = Trace::open(&arguments.trace, 1)?;
    let outcomes = trace.replay(&arguments.gpu_memory, arguments.speeds, &mut |_| {})?;
    drop(trace);
    let print = if arguments.json {
        print_json
    } else {
        print_table
    };
    print(&outcomes, &mut io::stdout().lock())?;
    Ok(ExitCode::SUCCESS)
}

fn print_json(outcomes: &[Outcome], out: &mut dyn Write) -> io::Result<()> {
    outcomes.iter().try_for_each(|outcome| {
        let object = serde_json::json!({
            "gpu_memory": outcome.gpu_memory,
            "step_seconds": outcome.step_seconds,
            "total_seconds": outcome.total_seconds,
            "stall_seconds": outcome.stall_seconds,
            "bytes_in": outcome.bytes_in,
            "bytes_out": outcome.bytes_out,
            "peak_device_bytes": outcome.peak_device_bytes,
            "peak_host_bytes": outcome.peak_host_bytes,
        });
        writeln!(out, "{object}")
    })
}

fn print_table(outcomes: &[Outcome], out: &mut dyn Write) -> io::Result<()> {
    let headings = [
        "GPU memory",
        "median step",
        "total",
        "stalled",
        "copied in",
        "copied out",
        "host memory",
    ];
    let rows = outcomes.iter().map(|outcome| {
        [
            Size(outcome.gpu_memory).to_string(),
            format!("{:.1} ms", outcome.median_step_seconds() * 1e3),
            format!("{:.3} s", outcome.total_seconds),
            format!("{:.3} s", outcome.stall_seconds),
            Size(outcome.bytes_in).to_string(),
            Size(outcome.bytes_out).to_string(),
            Size(outcome.peak_host_bytes).to_string(),
        ]
    });
    let mut table = table::plain(rows, headings.len());
    writeln!(out, "{}", table.set_header(headings).trim_fmt())
}
