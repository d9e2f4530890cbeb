//! The process's one record of a framework's hints, which the engines read.

use ulms_core::hints::Hints;
use ulms_settings::Analysis;

use crate::blocks::TRACKER;
use crate::runtime::settings;

pub static HINTS: Hints = Hints::new(&TRACKER);

/// Whether prefetching may use the hints that `mode` is the first to allow.
#[inline]
pub fn heeds(mode: Analysis) -> bool {
    settings().analysis.is_none_or(|chosen| chosen >= mode)
}
