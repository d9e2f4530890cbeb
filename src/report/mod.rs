//! `ulms report`: one self-contained page on what paging would cost a recorded program.

mod activity;
mod chart;
mod costs;
mod detail;
mod names;
mod page;
mod perfetto;
mod sweep;

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use ulms_settings::Size;

use crate::files::{cannot_write, check_writable};
use crate::simulate::{self, Speeds, Trace};
use detail::Detail;
use perfetto::Timeline;
use sweep::Sweep;

/// Write a page that shows what paging costs a recorded program, and suggests a budget
#[derive(clap::Args)]
#[command(
    // The trace comes first, or a bare `--perfetto` would take it for its file.
    override_usage = "ulms report <TRACE> [OPTIONS]",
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
    /// Also write a timeline for the Perfetto viewer [default FILE: timeline.json]
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "timeline.json")]
    perfetto: Option<PathBuf>,
    #[command(flatten)]
    speeds: Speeds,
    /// Print the page's main figures as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    check_files(&arguments)?;
    let trace = Trace::open(&arguments.trace, sweep::MOST_REPLAYS + 1)?;
    let sweep = Sweep::new(&trace, arguments.speeds, arguments.gpu_memory)?;
    let timeline = arguments.perfetto.as_deref();
    let timeline = timeline.map(|path| Timeline::create(path, sweep.chosen().gpu_memory));
    let detail = Detail::new(&trace, arguments.speeds, &sweep, timeline.transpose()?)?;
    drop(trace);

    let html = page::render(&arguments.trace, arguments.speeds, &sweep, &detail)?;
    fs::write(&arguments.output, html).with_context(|| cannot_write(&arguments.output))?;
    let summary = match arguments.json {
        true => format!("{:#}", sweep.to_json()),
        false => summary(&arguments, &sweep),
    };
    writeln!(io::stdout(), "{summary}")?;
    Ok(ExitCode::SUCCESS)
}

fn summary(arguments: &Arguments, sweep: &Sweep) -> String {
    let files = [&arguments.output].into_iter().chain(&arguments.perfetto);
    let files = Vec::from_iter(files.map(|file| file.to_string_lossy())).join(" and ");
    let share = match sweep.suggests_no_paging() {
        true => "the whole peak: each smaller one is markedly slower".to_owned(),
        false => format!("for a peak of {}", Size(sweep.peak)),
    };
    let budget = Size(sweep.suggested().gpu_memory);
    format!("Wrote {files}. The suggested budget is {budget}, {share}.")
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
        check_writable(output)?;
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
