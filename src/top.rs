//! `ulms top`: the user's running jobs, live.

use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};
use console::{Term, truncate_str};
use serde_json::Value;
use ulms_settings::{Counters, Size};

const REFRESH: Duration = Duration::from_secs(1);
const HEADINGS: [&str; 10] = [
    "PID",
    "ALLOCATED",
    "ON GPU",
    "BUDGET",
    "ON HOST",
    "IN/S",
    "OUT/S",
    "STALLED",
    "LAUNCHES/S",
    "COMMAND",
];

/// Show your running jobs: their memory, traffic and stalls
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ulms top
  ulms top --json | jq '.[] | {pid, bytes_out}'")]
pub struct Arguments {
    /// Print one table and exit, as when the output is not a terminal
    #[arg(long)]
    once: bool,
    /// Print each job's totals as JSON, and exit
    #[arg(long)]
    json: bool,
}

struct Job {
    pid: u32,
    command: Vec<String>,
    /// A private copy, so `Relaxed` loads will do.
    counters: Counters,
    seen: Instant,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let mut jobs = running_jobs()?;
    if arguments.json {
        let list = jobs.iter().map(Job::to_json).collect::<Result<Value>>()?;
        writeln!(io::stdout(), "{list:#}")?;
        return Ok(ExitCode::SUCCESS);
    }
    if arguments.once || !io::stdout().is_terminal() {
        if !jobs.is_empty() {
            thread::sleep(REFRESH);
        }
        writeln!(io::stdout(), "{}", table(&running_jobs()?, &jobs))?;
        return Ok(ExitCode::SUCCESS);
    }
    let (terminal, mut earlier) = (Term::buffered_stdout(), Vec::new());
    loop {
        terminal.clear_screen()?;
        for line in table(&jobs, &earlier).lines() {
            terminal.write_line(&truncate_str(line, terminal.size().1.into(), ""))?;
        }
        terminal.flush()?;
        thread::sleep(REFRESH);
        earlier = std::mem::replace(&mut jobs, running_jobs()?);
    }
}

fn running_jobs() -> Result<Vec<Job>> {
    let user = rustix::process::geteuid().as_raw();
    let job = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        entry
            .metadata()
            .ok()
            .filter(|process| process.uid() == user)?;
        let counters = Counters::of_process(pid)?;
        let line = fs::read(entry.path().join("cmdline")).ok()?;
        let command = String::from_utf8_lossy(&line)
            .split_terminator('\0')
            .map(Into::into)
            .collect();
        Some(Job {
            pid,
            command,
            counters,
            seen: Instant::now(),
        })
    };
    Ok(fs::read_dir("/proc")
        .context("cannot list processes")?
        .flatten()
        .filter_map(job)
        .collect())
}

/// Rates are since `earlier`.
fn table(jobs: &[Job], earlier: &[Job]) -> String {
    if jobs.is_empty() {
        return "None of your processes is using CUDA under ulms.".into();
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(HEADINGS);
    table.add_rows(
        jobs.iter()
            .map(|job| job.row(earlier.iter().find(|old| old.pid == job.pid))),
    );
    for column in table.column_iter_mut().take(HEADINGS.len() - 1) {
        column.set_cell_alignment(CellAlignment::Right);
        column.set_padding((0, 1));
    }
    table.trim_fmt()
}

impl Job {
    fn to_json(&self) -> Result<Value> {
        let mut object: Value = serde_json::from_str(&self.counters.to_json())?;
        object["pid"] = self.pid.into();
        object["command"] = self.command.clone().into();
        Ok(object)
    }

    fn row(&self, earlier: Option<&Job>) -> [String; HEADINGS.len()] {
        let size = |counter: &AtomicU64| Size(counter.load(Relaxed)).to_string();
        let rate = |pick: fn(&Counters) -> &AtomicU64, show: fn(u64) -> String| {
            earlier.map_or("-".into(), |earlier| {
                let growth = pick(&self.counters)
                    .load(Relaxed)
                    .saturating_sub(pick(&earlier.counters).load(Relaxed));
                show((growth as f64 / (self.seen - earlier.seen).as_secs_f64()) as u64)
            })
        };
        [
            self.pid.to_string(),
            size(&self.counters.allocated_bytes),
            size(&self.counters.device_bytes),
            size(&self.counters.budget_bytes),
            size(&self.counters.host_bytes),
            rate(
                |counters| &counters.bytes_in,
                |bytes| Size(bytes).to_string(),
            ),
            rate(
                |counters| &counters.bytes_out,
                |bytes| Size(bytes).to_string(),
            ),
            rate(
                |counters| &counters.stall_nanoseconds,
                |stall| format!("{:.0}%", stall as f64 / 1e7),
            ),
            rate(
                |counters| &counters.launches,
                |launches| launches.to_string(),
            ),
            // A command line must not be able to steer the terminal.
            self.command.join(" ").replace(char::is_control, " "),
        ]
    }
}
