//! A trace whose steps have been found, to replay as often as wanted behind one progress bar.

use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Once;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use ulms_core::trace::Record;

use super::program::Program;
use super::steps::{Marker, Survey};
use super::{Event, Outcome, Speeds, reader};

pub struct Trace<'a> {
    pub path: &'a Path,
    /// None for a pipe.
    file_bytes: Option<u64>,
    marker: Option<Marker>,
    /// Counts the file's bytes, over all passes. Dropping it clears it from the terminal.
    progress: ProgressBar,
    cut_warning: Once,
}

impl<'a> Trace<'a> {
    /// `replays` is how many calls of [`Self::replay`] the progress bar should expect.
    pub fn open(path: &'a Path, replays: usize) -> Result<Self> {
        let found = fs::metadata(path).ok().filter(fs::Metadata::is_file);
        let file_bytes = found.map(|file| file.len());
        let style = ProgressStyle::with_template(match file_bytes {
            Some(_) => "{elapsed} {wide_bar} {percent}%",
            None => "{elapsed} {bytes} read",
        })?;
        let mut trace = Self {
            path,
            file_bytes,
            marker: None,
            progress: ProgressBar::no_length().with_style(style),
            cut_warning: Once::new(),
        };
        // A pipe can be read only once.
        if file_bytes.is_some() {
            let mut survey = Survey::default();
            trace.expect_replays(replays + 1);
            trace.read(|record| Ok(survey.note(record)))?;
            trace.marker = survey.finish();
            trace.expect_replays(replays);
        }
        Ok(trace)
    }

    /// Corrects the number of replays that are still to come.
    pub fn expect_replays(&self, replays: usize) {
        if let Some(bytes) = self.file_bytes {
            let remaining = bytes * replays as u64;
            self.progress
                .set_length(self.progress.position() + remaining);
        }
    }

    /// Simulates the budgets side by side. `observe` gets the events of all of them.
    pub fn replay(
        &self,
        budgets: &[u64],
        speeds: Speeds,
        observe: &mut dyn FnMut(Event<'_>),
    ) -> Result<Vec<Outcome>> {
        let mut programs = Vec::from_iter(budgets.iter().map(|&bytes| Program::new(bytes, speeds)));
        let mut apply = |record: Record<'_>| {
            if let Record::Name { id, text } = record {
                observe(Event::Name { kernel: id, text });
            }
            programs
                .iter_mut()
                .try_for_each(|program| program.apply(record, observe))
        };
        let mut marker = self.marker.clone();
        if marker.is_some() {
            apply(Record::Step)?;
        }
        self.read(|record| {
            apply(record)?;
            if marker
                .as_mut()
                .is_some_and(|marker| marker.ends_step(record))
            {
                apply(Record::Step)?;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(programs.into_iter().map(Program::finish).collect())
    }

    fn read(&self, visit: impl FnMut(Record<'_>) -> Result<ControlFlow<()>>) -> Result<()> {
        let read = || reader::read(self.progress.wrap_read(File::open(self.path)?), visit);
        let cut = read().with_context(|| format!("cannot simulate {}", self.path.display()))?;
        if let Some(line) = cut {
            let warn = || {
                eprintln!("ulms: the trace is cut short in line {line}; using what comes before")
            };
            self.cut_warning.call_once(|| self.progress.suspend(warn));
        }
        Ok(())
    }
}
