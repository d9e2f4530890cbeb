//! Switching between categories and printing them. The caller supplies the time.

use std::ffi::CStr;
use std::{iter, ptr};

use super::layout::{CATEGORY_NAMES, Marker, Timer, TimerId, TimerSet};

const NAME_WIDTH: usize = 20;

impl TimerId {
    /// Time in these categories is the device's. The host's share of it is charged to `Driver`.
    fn is_async(self) -> bool {
        self == Self::KERNEL || self == Self::COPY_ASYNC
    }

    fn index(self) -> usize {
        self.0 as usize
    }
}

impl Timer {
    /// The clock is read only if it is needed.
    pub(super) fn start(&mut self, clock: impl FnOnce() -> u64) {
        if self.running == 0 {
            self.running = 1;
            self.started = clock();
        }
    }

    pub(super) fn stop(&mut self, clock: impl FnOnce() -> u64) {
        if self.running != 0 {
            self.running = 0;
            let offset = self.elapsed.wrapping_sub(self.started);
            self.started = clock();
            self.elapsed = offset.wrapping_add(self.started);
        }
    }

    #[inline]
    pub(super) fn seconds(&self) -> f64 {
        // A signed number converts in one instruction, and holds 292 years.
        self.elapsed as i64 as f64 / 1e9
    }

    fn total(&self, now: u64) -> u64 {
        match self.running {
            0 => self.elapsed,
            _ => self.elapsed + now.saturating_sub(self.started),
        }
    }
}

impl TimerSet {
    pub(super) fn starting_at(now: u64) -> Self {
        Self {
            wall_begin: now,
            ..Self::default()
        }
    }

    pub(super) fn charge(&mut self, id: TimerId, nanoseconds: u64) {
        self.timers[id.index()].elapsed += nanoseconds;
    }

    pub(super) fn add_subtimer(&mut self, id: TimerId, label: &CStr) {
        let list = self.subtimers[id.index()].get_or_insert_default();
        list.add(label);
    }

    /// Makes `id` current, and within it the subtimer called `label`, if there is one.
    pub(super) fn switch(&mut self, id: TimerId, label: Option<&CStr>, now: u64) {
        self.leave(now);
        self.current = id;
        if id == TimerId::NONE {
            return;
        }
        let list = self.subtimers[id.index()].as_mut();
        let subtimer = list.zip(label).and_then(|(list, label)| list.select(label));
        if id.is_async() {
            self.marker = Some(Box::new(Marker {
                label: subtimer.map_or(ptr::null(), |subtimer| subtimer.label),
                id,
                event: ptr::null_mut(),
                next: ptr::null_mut(),
            }));
            self.async_begin = now;
            self.timers[TimerId::DRIVER.index()].start(|| now);
        } else {
            if let Some(subtimer) = subtimer {
                subtimer.timer.start(|| now);
            }
            self.timers[id.index()].start(|| now);
        }
    }

    fn leave(&mut self, now: u64) {
        let id = self.current;
        let list = self.subtimers[id.index()].as_mut();
        let subtimer = list.and_then(|list| list.take_current());
        if let Some(marker) = self.marker.as_mut().filter(|_| id.is_async()) {
            let interval = now - self.async_begin;
            marker.id = TimerId::UNUSED;
            if let Some(subtimer) = subtimer {
                subtimer.timer.elapsed += interval;
            }
            self.charge(id, interval);
            // The host was in `Driver` throughout.
            self.charge(TimerId::OVERLAP, interval);
            self.timers[TimerId::DRIVER.index()].stop(|| now);
        } else {
            if let Some(subtimer) = subtimer {
                subtimer.timer.stop(|| now);
            }
            self.timers[id.index()].stop(|| now);
        }
    }

    /// Labels are bytes, as they are to `printf`.
    pub(super) fn report(&self, now: u64) -> Vec<u8> {
        let mut report = Vec::new();
        let mut line = |indent: &[u8], name: &[u8], width: usize, nanoseconds: u64| {
            report.extend(indent.iter().chain(name));
            report.extend(iter::repeat_n(b' ', width.saturating_sub(name.len())));
            let (seconds, fraction) = (nanoseconds / 1_000_000_000, nanoseconds % 1_000_000_000);
            report.extend(format!(": {seconds}.{fraction:09}\n").bytes());
        };
        let categories = CATEGORY_NAMES.iter().zip(&self.timers).zip(&self.subtimers);
        for ((name, timer), list) in categories.skip(1) {
            line(b"", name.as_bytes(), NAME_WIDTH, timer.total(now));
            let subtimers = || list.iter().flat_map(|list| list.iter());
            let lengths = subtimers().map(|subtimer| subtimer.label().count_bytes());
            let width = lengths.fold(NAME_WIDTH, usize::max);
            for subtimer in subtimers() {
                let label = subtimer.label().to_bytes();
                line(b" -", label, width, subtimer.timer.total(now));
            }
        }
        let overlap = self.timers[TimerId::OVERLAP.index()].total(now);
        if overlap != 0 {
            line(b"", b"CPU/Kernel Overlap", 0, overlap);
        }
        line(b"", b"Timer Wall Time", 0, now - self.wall_begin);
        report
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IO: TimerId = TimerId(1);

    fn lines_with_time(set: &TimerSet, now: u64) -> Vec<String> {
        let report = String::from_utf8(set.report(now)).unwrap();
        let lines = report.lines().filter(|line| !line.ends_with("0.000000000"));
        lines.map(String::from).collect()
    }

    #[test]
    fn subtimers_divide_their_category() {
        let mut set = TimerSet::starting_at(0);
        set.add_subtimer(IO, c"read");
        set.add_subtimer(IO, c"a label of more than twenty");
        set.switch(IO, Some(c"read"), 10);
        set.switch(IO, Some(c"a label of more than twenty"), 13);
        set.switch(IO, None, 20);
        set.switch(TimerId::COPY, Some(c"read"), 50);
        let expected = [
            "IO                  : 0.000000040",
            " -read                       : 0.000000003",
            " -a label of more than twenty: 0.000000007",
            "Copy                : 99.999999951",
            "Timer Wall Time: 100.000000001",
        ];
        assert_eq!(lines_with_time(&set, 100_000_000_001), expected);
    }

    #[test]
    fn device_time_overlaps_the_driver() {
        let mut set = TimerSet::starting_at(0);
        set.add_subtimer(TimerId::KERNEL, c"blur");
        set.switch(TimerId::KERNEL, Some(c"blur"), 0);
        set.switch(TimerId::COPY_ASYNC, None, 5);
        set.switch(TimerId::KERNEL, None, 7);
        set.switch(TimerId::NONE, None, 8);
        let expected = [
            "Kernel              : 0.000000006",
            " -blur                : 0.000000005",
            "Driver              : 0.000000008",
            "Copy Async          : 0.000000002",
            "Overlap             : 0.000000008",
            "CPU/Kernel Overlap: 0.000000008",
            "Timer Wall Time: 0.000000009",
        ];
        assert_eq!(lines_with_time(&set, 9), expected);
    }
}
