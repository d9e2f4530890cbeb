//! A timeline in the JSON trace event format, which Perfetto opens. It is written as events come.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use super::cannot_write;
use super::names::Names;
use crate::simulate::{Direction, Event};

/// A track's number, and its name.
type Track = (u32, &'static str);
const GPU: Track = (1, "GPU");
const STALLS: Track = (2, "Waiting for pages");
const INWARD: Track = (3, "Copies in");
const OUTWARD: Track = (4, "Copies out");

pub struct Timeline {
    path: PathBuf,
    file: BufWriter<File>,
    /// The first error, kept for [`Self::finish`]: a simulation's observer cannot fail.
    written: io::Result<()>,
}

impl Timeline {
    pub fn create(path: &Path) -> Result<Self> {
        let mut file = BufWriter::new(File::create(path).with_context(|| cannot_write(path))?);
        let tracks = [GPU, STALLS, INWARD, OUTWARD].map(|(track, name)| {
            format!(r#"{{"ph":"M","pid":1,"tid":{track},"name":"thread_name","args":{{"name":"{name}"}}}}"#)
        });
        let written = write!(file, "{{\"traceEvents\":[\n{}", tracks.join(",\n"));
        Ok(Self {
            path: path.into(),
            file,
            written,
        })
    }

    pub fn add(&mut self, event: &Event<'_>, names: &Names) {
        if self.written.is_ok() {
            self.written = self.write(event, names);
        }
    }

    pub fn finish(mut self) -> Result<()> {
        self.written
            .and_then(|()| self.file.write_all(b"\n]}\n"))
            .and_then(|()| self.file.flush())
            .with_context(|| cannot_write(&self.path))
    }

    fn write(&mut self, event: &Event<'_>, names: &Names) -> io::Result<()> {
        match *event {
            Event::Name { .. } => Ok(()),
            Event::Operation { work, start, end, stall, .. } => {
                if stall > 0 {
                    self.slice(STALLS, "stall", start.saturating_sub(stall), start)?;
                }
                self.slice(GPU, names.of(work), start, end)
            }
            Event::Copy { direction: Direction::In, start, end, .. } => self.slice(INWARD, "in", start, end),
            Event::Copy { direction: Direction::Out, start, end, .. } => self.slice(OUTWARD, "out", start, end),
            Event::Memory { time, device_bytes, host_bytes } => self.entry(
                time,
                format_args!(r#""ph":"C","name":"bytes","args":{{"device":{device_bytes},"host":{host_bytes}}}"#),
            ),
            Event::Step { time } => self.entry(time, format_args!(r#""ph":"i","s":"p","name":"step""#)),
        }
    }

    fn slice(&mut self, (track, _): Track, name: &str, start: u64, end: u64) -> io::Result<()> {
        let (name, duration) = (Value::from(name), microseconds(end - start));
        self.entry(
            start,
            format_args!(r#""ph":"X","tid":{track},"dur":{duration},"name":{name}"#),
        )
    }

    fn entry(&mut self, time: u64, fields: std::fmt::Arguments<'_>) -> io::Result<()> {
        write!(
            self.file,
            ",\n{{\"pid\":1,\"ts\":{},{fields}}}",
            microseconds(time)
        )
    }
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}
