//! `ulms simulate`: what a recorded program would cost under a memory budget, with no GPU.
//!
//! The trace drives the engine's own arena, tracker and pager, which learn of each record only
//! when the simulated host reaches it. Only the time that things take is modelled.

mod link;
mod machine;
mod mover;
mod packing;
mod program;
mod reader;
mod steps;

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use ulms_core::trace::Record;
use ulms_settings::{Amount, Size};

pub use link::{Direction, Speeds};
use program::Program;
use steps::Survey;

/// Predict from a trace what each memory budget would cost, with no GPU
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ulms simulate job.trace --gpu-memory 16GiB 12GiB 8GiB")]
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
    let amount: Amount = text.parse()?;
    if amount.of(0) == 0 {
        return Err(
            "a trace has no card to take a percentage of: give a size, such as 9GiB".into(),
        );
    }
    Ok(amount.of(0))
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

/// Simulates the budgets side by side. `observe` gets the events of all of them.
pub fn replay(
    trace: &Path,
    budgets: &[u64],
    speeds: Speeds,
    observe: &mut dyn FnMut(Event<'_>),
) -> Result<Vec<Outcome>> {
    let failure = || format!("cannot simulate {}", trace.display());
    let mut survey = Survey::default();
    // A pipe can be read only once.
    if trace.is_file() {
        reader::read(trace, |record| Ok(survey.note(record))).with_context(failure)?;
    }
    let mut marker = survey.finish();
    let mut programs: Vec<_> = budgets
        .iter()
        .map(|&budget| Program::new(budget, speeds))
        .collect();

    let mut apply = |record: Record<'_>| {
        if let Record::Name { id, text } = record {
            observe(Event::Name { kernel: id, text });
        }
        programs
            .iter_mut()
            .try_for_each(|program| program.apply(record, observe))
    };
    if marker.is_some() {
        apply(Record::Step)?;
    }
    let cut = reader::read(trace, |record| {
        apply(record)?;
        if marker
            .as_mut()
            .is_some_and(|marker| marker.ends_step(record))
        {
            apply(Record::Step)?;
        }
        Ok(ControlFlow::Continue(()))
    });
    if let Some(line) = cut.with_context(failure)? {
        // A report replays its trace many times.
        static WARNING: std::sync::Once = std::sync::Once::new();
        WARNING.call_once(|| {
            eprintln!("ulms: the trace is cut short in line {line}; using what comes before")
        });
    }
    Ok(programs.into_iter().map(Program::finish).collect())
}

/// Runs the command.
pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let outcomes = replay(
        &arguments.trace,
        &arguments.gpu_memory,
        arguments.speeds,
        &mut |_| {},
    )?;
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
    let mut row = |cells: [&str; 7]| {
        cells
            .iter()
            .try_for_each(|cell| write!(out, "{cell:>13}"))?;
        writeln!(out)
    };
    row([
        "GPU memory",
        "median step",
        "total",
        "stalled",
        "copied in",
        "copied out",
        "host memory",
    ])?;
    for outcome in outcomes {
        let mut steps = outcome.step_seconds.clone();
        steps.sort_by(f64::total_cmp);
        row([
            &Size(outcome.gpu_memory).to_string(),
            &format!("{:.1} ms", steps[(steps.len() - 1) / 2] * 1e3),
            &format!("{:.3} s", outcome.total_seconds),
            &format!("{:.3} s", outcome.stall_seconds),
            &Size(outcome.bytes_in).to_string(),
            &Size(outcome.bytes_out).to_string(),
            &Size(outcome.peak_host_bytes).to_string(),
        ])?;
    }
    Ok(())
}
