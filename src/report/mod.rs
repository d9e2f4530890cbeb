//! `ulms report`: one self-contained page on what paging would cost a recorded program.

mod chart;
mod names;
mod page;
mod perfetto;
mod profile;
mod sweep;

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ulms_settings::Size;

use crate::simulate::{self, Event, Outcome, Speeds};
use perfetto::Timeline;
use profile::Profile;
use sweep::Sweep;

/// Write a page that shows what paging costs a recorded program, and suggests a budget
#[derive(clap::Args)]
#[command(
    after_help = "Kernel times come from the trace; copies and stalls are simulated.

Examples:
  ulms run --trace job.trace -- python train.py
  ulms report job.trace -o report.html
  ulms report job.trace --gpu-memory 9GiB --perfetto timeline.json"
)]
pub struct Arguments {
    /// A trace from `ulms run --trace`, plain or gzipped
    trace: PathBuf,
    /// Where to write the page
    #[arg(short, long, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
    /// The budget to show in detail [default: half of the program's peak]
    #[arg(long, value_name = "SIZE", value_parser = simulate::budget)]
    gpu_memory: Option<u64>,
    /// Also write a timeline for the Perfetto viewer
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "timeline.json")]
    perfetto: Option<PathBuf>,
    #[command(flatten)]
    speeds: Speeds,
    /// Print the page's main figures as JSON
    #[arg(long)]
    json: bool,
}

/// Replays one trace again and again, counting operations on a progress bar.
struct Replayer<'a> {
    trace: &'a Path,
    speeds: Speeds,
    progress: ProgressBar,
}

impl Replayer<'_> {
    fn replay(&self, budget: u64, mut observe: impl FnMut(&Event<'_>)) -> Result<Outcome> {
        const OPERATIONS_PER_TICK: u64 = 256;
        let mut operations = 0;
        let outcomes = simulate::replay(self.trace, &[budget], self.speeds, &mut |event| {
            if let Event::Operation { .. } = event {
                if operations % OPERATIONS_PER_TICK == 0 {
                    self.progress.inc(1);
                }
                operations += 1;
            }
            observe(&event);
        })?;
        outcomes
            .into_iter()
            .next()
            .context("the simulation gave no result")
    }
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    check_files(&arguments)?;
    let progress = ProgressBar::no_length().with_style(ProgressStyle::with_template(
        "{spinner} {elapsed} {wide_bar} {percent}%",
    )?);
    let replayer = Replayer {
        trace: &arguments.trace,
        speeds: arguments.speeds,
        progress,
    };
    let sweep = Sweep::new(&replayer, arguments.gpu_memory)?;

    let mut profile = Profile::new(sweep.chosen().total_seconds);
    let mut timeline = arguments
        .perfetto
        .as_deref()
        .map(Timeline::create)
        .transpose()?;
    replayer.replay(sweep.chosen().gpu_memory, |event| {
        profile.add(event);
        if let Some(timeline) = &mut timeline {
            timeline.add(event, &profile.names);
        }
    })?;
    timeline.map(Timeline::finish).transpose()?;
    replayer.progress.finish_and_clear();

    let html = page::render(&arguments.trace, arguments.speeds, &sweep, &profile)?;
    fs::write(&arguments.output, html).with_context(|| cannot_write(&arguments.output))?;
    if arguments.json {
        writeln!(io::stdout(), "{:#}", sweep.to_json())?;
    } else {
        let (page, budget) = (
            arguments.output.display(),
            Size(sweep.suggested().gpu_memory),
        );
        writeln!(
            io::stdout(),
            "Wrote {page}. The suggested budget is {budget}."
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn check_files(arguments: &Arguments) -> Result<()> {
    let name = arguments.trace.display();
    let trace = fs::metadata(&arguments.trace).with_context(|| format!("cannot read {name}"))?;
    ensure!(
        trace.is_file(),
        "{name} is not a regular file, and the trace is read once for each budget"
    );
    for output in arguments.perfetto.iter().chain([&arguments.output]) {
        let is_trace = fs::metadata(output)
            .is_ok_and(|file| (file.dev(), file.ino()) == (trace.dev(), trace.ino()));
        ensure!(!is_trace, "{} is the trace itself", output.display());
    }
    let page = std::path::absolute(&arguments.output)?;
    let timeline = arguments
        .perfetto
        .as_ref()
        .map(std::path::absolute)
        .transpose()?;
    ensure!(
        timeline != Some(page),
        "the page and the timeline need different files"
    );
    Ok(())
}
