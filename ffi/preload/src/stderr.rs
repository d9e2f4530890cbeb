//! Lines on standard error.

use std::fmt::Arguments;
use std::io::Write;

use crate::signals;

pub fn write_line(message: Arguments<'_>) {
    // One write, so that the lines of several ranks do not mix. A closed stream is not our problem.
    let line = format!("ulms: {message}\n");
    let _ = signals::without_write_signals(|| std::io::stderr().write_all(line.as_bytes()));
}
