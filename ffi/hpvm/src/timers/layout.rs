//! The timer structures. C programs allocate some of them and may read all, so the layouts are
//! fixed.

use std::ffi::{c_char, c_int, c_void};

use super::subtimers::SubTimerList;

/// The printed name of each category, by [`TimerId`]. The first is never printed.
pub const CATEGORY_NAMES: [&str; CATEGORIES] = [
    "None",
    "IO",
    "Kernel",
    "Copy",
    "Driver",
    "Copy Async",
    "Compute",
    "Overlap",
    "Init_Ctx",
    "Clear_Ctx",
    "Copy_Scalar",
    "Copy_Ptr",
    "Mem_Free",
    "Read_Output",
    "Setup",
    "Mem_Track",
    "Mem_Untrack",
    "Misc",
    "Pthread_Create",
    "Arg_Pack",
    "Arg_Unpack",
    "Computation",
    "Output_Pack",
    "Output_Unpack",
];
pub(super) const CATEGORIES: usize = 24;

/// A category of time. C may pass any value.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct TimerId(pub c_int);

impl TimerId {
    pub(super) const NONE: Self = Self(0);
    pub(super) const KERNEL: Self = Self(2);
    pub(super) const COPY: Self = Self(3);
    pub(super) const DRIVER: Self = Self(4);
    pub(super) const COPY_ASYNC: Self = Self(5);
    pub(super) const OVERLAP: Self = Self(7);
    pub(super) const COMPUTATION: Self = Self(21);
    /// Marks a marker that is not in use.
    pub(super) const UNUSED: Self = Self(CATEGORIES as c_int);
}

/// A stopwatch, in nanoseconds of the monotonic clock.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Timer {
    pub(super) running: c_int,
    pub(super) elapsed: u64,
    pub(super) started: u64,
}

/// The start of an interval of device time. Every runtime call finishes its device work before it
/// returns, so a marker is complete as soon as it is placed, whichever queue did the work. It
/// needs no OpenCL event, and the next marker settles it at once, so a set has at most one.
#[repr(C)]
pub(super) struct Marker {
    /// Null, or the label of the subtimer that the interval is charged to.
    pub(super) label: *const c_char,
    pub(super) id: TimerId,
    pub(super) event: *mut c_void,
    pub(super) next: *mut Marker,
}

/// One timer for each category, of which at most one category is current.
#[repr(C)]
#[derive(Default)]
pub struct TimerSet {
    pub(super) current: TimerId,
    pub(super) marker: Option<Box<Marker>>,
    /// When the marker was placed.
    pub(super) async_begin: u64,
    pub(super) wall_begin: u64,
    pub(super) timers: [Timer; CATEGORIES],
    pub(super) subtimers: [Option<Box<SubTimerList>>; CATEGORIES],
}
