//! A timeline in the JSON trace event format, which Perfetto opens. It is written as events come.

use std::collections::HashMap;
use std::fmt::{self, Arguments, Display};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use ulms_settings::Size;

use super::names::Names;
use crate::files::cannot_write;
use crate::simulate::{Direction, Event, Missing, Work};

/// A track's number, and its name. Track 1 would be labelled as the main thread of process 1.
type Track = (u32, &'static str);
const STEPS: Track = (2, "Steps");
const KERNELS: Track = (3, "Kernels");
const STALLS: Track = (4, "Waiting for pages");
const INWARD: Track = (5, "Copies in");
const OUTWARD: Track = (6, "Copies out");

pub struct Timeline {
    path: PathBuf,
    entries: Entries,
    /// Each name that has been used, as a JSON string.
    quoted: HashMap<Work, String>,
    /// The first error, kept for [`Self::finish`]: a simulation's observer cannot fail.
    written: io::Result<()>,
}

impl Timeline {
    pub fn create(path: &Path, budget: u64) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            entries: Entries::begin(path, budget).with_context(|| cannot_write(path))?,
            quoted: HashMap::new(),
            written: Ok(()),
        })
    }

    pub fn add(&mut self, event: &Event<'_>, names: &Names) {
        if self.written.is_ok() {
            self.written = self.write(event, names);
        }
    }

    pub fn finish(self) -> Result<()> {
        self.written
            .and_then(|()| self.entries.end())
            .with_context(|| cannot_write(&self.path))
    }

    fn write(&mut self, event: &Event<'_>, names: &Names) -> io::Result<()> {
        let entries = &mut self.entries;
        match *event {
            Event::Name { kernel, .. } => {
                self.quoted.remove(&Work::Kernel(kernel));
            }
            Event::Operation {
                work,
                start,
                end,
                stall,
                missing,
                ..
            } => {
                if stall > 0 {
                    let block =
                        missing.map_or_else(String::new, |Missing { address, bytes, .. }| {
                            format!(r#","args":{{"block":"{address:x}","bytes":{bytes}}}"#)
                        });
                    let waiting = start.saturating_sub(stall)..start;
                    entries.slice(STALLS, waiting, format_args!(r#""name":"stall"{block}"#))?;
                }
                let quote = || Value::from(names.of(work)).to_string();
                let name = self.quoted.entry(work).or_insert_with(quote);
                entries.slice(KERNELS, start..end, format_args!(r#""name":{name}"#))?;
            }
            Event::Copy {
                direction,
                start,
                end,
                bytes,
            } => {
                let (track, name) = match direction {
                    Direction::In => (INWARD, "in"),
                    Direction::Out => (OUTWARD, "out"),
                };
                entries.slice(
                    track,
                    start..end,
                    format_args!(r#""name":"{name}","args":{{"bytes":{bytes}}}"#),
                )?;
            }
            Event::Memory {
                time,
                device_bytes: device,
                host_bytes: host,
            } => entries.add(
                time,
                format_args!(
                    r#""ph":"C","name":"Bytes on the","args":{{"device":{device},"host":{host}}}"#
                ),
            )?,
            Event::Step { time } => entries.add(
                time,
                format_args!(r#""ph":"i","tid":{},"name":"step""#, STEPS.0),
            )?,
        }
        Ok(())
    }
}

/// The file's list of events.
struct Entries(BufWriter<File>);

impl Entries {
    fn begin(path: &Path, budget: u64) -> io::Result<Self> {
        let mut entries = Self(BufWriter::with_capacity(1 << 16, File::create(path)?));
        writeln!(entries.0, r#"{{"traceEvents":["#)?;
        write!(
            entries.0,
            r#"{{"pid":1,"ph":"M","name":"process_name","args":{{"name":"Simulated at {}, process"}}}}"#,
            Size(budget)
        )?;
        for (track, name) in [STEPS, KERNELS, STALLS, INWARD, OUTWARD] {
            entries.add(
                0,
                format_args!(
                    r#""ph":"M","tid":{track},"name":"thread_name","args":{{"name":"{name}"}}"#
                ),
            )?;
        }
        Ok(entries)
    }

    fn slice(&mut self, (track, _): Track, times: Range<u64>, fields: Arguments) -> io::Result<()> {
        // A reader that rounds times down could start the next slice 1 ns early, inside this one.
        let duration = Microseconds((times.end - times.start).saturating_sub(1));
        self.add(
            times.start,
            format_args!(r#""ph":"X","tid":{track},"dur":{duration},{fields}"#),
        )
    }

    fn add(&mut self, time: u64, fields: Arguments) -> io::Result<()> {
        let time = Microseconds(time);
        write!(self.0, ",\n{{\"pid\":1,\"ts\":{time},{fields}}}")
    }

    fn end(mut self) -> io::Result<()> {
        self.0.write_all(b"\n]}\n")?;
        self.0.flush()
    }
}

/// Shows nanoseconds in the format's unit.
struct Microseconds(u64);

impl Display for Microseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}
