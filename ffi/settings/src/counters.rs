//! What one process has done so far, over all of its devices.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use crate::Size;

/// Rises when a key of the statistics file changes its meaning or goes away.
const JSON_FORMAT: u32 = 1;

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)+) => {
        /// Running totals. They order no other memory, so every access is `Relaxed`.
        #[derive(Debug, Default)]
        #[repr(C)]
        pub struct Counters { $($(#[$doc])* pub $name: AtomicU64,)+ }

        impl Counters {
            /// Each counter with its name, in the order of the layout.
            pub fn fields(&self) -> impl Iterator<Item = (&'static str, &AtomicU64)> {
                [$((stringify!($name), &self.$name)),+].into_iter()
            }
        }
    };
}

counters! {
    /// Kernel and graph launches.
    launches,
    /// Device memory that the program believes it has.
    allocated_bytes,
    /// The most that `allocated_bytes` has been.
    peak_allocated_bytes,
    /// The device memory that the program may really use.
    budget_bytes,
    /// Device memory really in use.
    device_bytes,
    /// The most that `device_bytes` has been.
    peak_device_bytes,
    /// Host memory pinned for paging.
    host_bytes,
    /// The most that `host_bytes` has been.
    peak_host_bytes,
    /// Bytes paged to the device.
    bytes_in,
    /// Bytes paged to the host.
    bytes_out,
    /// The part of those two that compression kept off the link.
    bytes_saved_compressed,
    /// The part of `bytes_out` that was not copied, because the host's copy was still current.
    bytes_saved_unchanged,
    /// Time that launches were held, waiting for pages.
    stall_nanoseconds,
    /// Launches that used some of their pages in host memory.
    in_place_launches,
    /// Launches that could reach memory that their arguments did not show.
    hidden_pointer_launches,
    /// The part of `bytes_in` and `bytes_out` that stayed on the GPU, packed.
    bytes_saved_shelved,
    /// Time that the job has lost to paging.
    lost_nanoseconds,
    /// When it first used CUDA, in nanoseconds since 1970.
    run_began_at,
    /// When paging first began, or zero.
    paging_began_at,
    /// The size of the file that pages go to.
    disk_bytes,
    /// The most that `disk_bytes` has been.
    peak_disk_bytes,
    /// Bytes written to it.
    disk_bytes_written,
    /// Bytes read from it.
    disk_bytes_read,
    /// Launches, copies, fills and uses of events that returned before they reached the driver.
    relayed_calls,
}

fn now() -> u64 {
    (SystemTime::UNIX_EPOCH.elapsed()).map_or(0, |it| it.as_nanos() as u64)
}

fn seconds(nanoseconds: &AtomicU64) -> f64 {
    nanoseconds.load(Relaxed) as f64 / 1e9
}

/// Zero for what has not begun.
fn seconds_since(moment: &AtomicU64) -> f64 {
    match moment.load(Relaxed) {
        0 => 0.0,
        then => now().saturating_sub(then) as f64 / 1e9,
    }
}

impl Counters {
    /// The run begins.
    pub fn note_start(&self) {
        self.run_began_at.store(now(), Relaxed);
    }

    /// The job is paging, or is about to.
    pub fn note_paging(&self) {
        if self.paging_began_at.load(Relaxed) == 0 {
            self.paging_began_at.store(now(), Relaxed);
        }
    }

    /// The contents of a statistics file. It gives times, and the time since moments, in seconds.
    pub fn to_json(&self) -> String {
        let mut json = format!("{{\n  \"format\": {JSON_FORMAT}");
        for (name, counter) in self.fields() {
            let time = (name
                .strip_suffix("_nanoseconds")
                .zip(Some(seconds(counter))))
            .or_else(|| Some((name.strip_suffix("_began_at")?, seconds_since(counter))));
            json += &match time {
                Some((name, seconds)) => format!(",\n  \"{name}_seconds\": {seconds:?}"),
                None => format!(",\n  \"{name}\": {}", counter.load(Relaxed)),
            };
        }
        json + "\n}\n"
    }

    /// What paging has cost, for a person. Set-up can be most of a short run, hence the second share.
    pub fn cost(&self) -> String {
        let lost = seconds(&self.lost_nanoseconds);
        let percent = |since| 100.0 * lost / seconds_since(since).max(lost).max(f64::MIN_POSITIVE);
        format!(
            "paging cost about {lost:.2} s: {:.0}% of the run, and {:.0}% since it began",
            percent(&self.run_began_at),
            percent(&self.paging_began_at),
        )
    }

    /// One line for a person, with no prefix and no line end.
    pub fn summary(&self) -> String {
        let size = |counter: &AtomicU64| Size(counter.load(Relaxed));
        let disk = match self.peak_disk_bytes.load(Relaxed) {
            0 => String::new(),
            peak => format!(
                ", {} on the disk ({} written, {} read)",
                Size(peak),
                size(&self.disk_bytes_written),
                size(&self.disk_bytes_read)
            ),
        };
        format!(
            "peak {} allocated, {} on the GPU, {} on the host{disk}; paged {} out and {} in; stalled {:.2} s",
            size(&self.peak_allocated_bytes),
            size(&self.peak_device_bytes),
            size(&self.peak_host_bytes),
            size(&self.bytes_out),
            size(&self.bytes_in),
            seconds(&self.stall_nanoseconds),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_of_format_1_is_still_there() {
        let json: serde_json::Value = serde_json::from_str(&Counters::default().to_json()).unwrap();
        let whole_numbers = "launches allocated_bytes peak_allocated_bytes budget_bytes device_bytes \
            peak_device_bytes host_bytes peak_host_bytes bytes_in bytes_out bytes_saved_compressed \
            bytes_saved_unchanged in_place_launches hidden_pointer_launches";
        for key in whole_numbers.split(' ') {
            assert_eq!(json[key].as_u64(), Some(0), "{key}");
        }
        assert!(json["format"] == 1 && json["stall_seconds"].is_f64());
    }

    #[test]
    fn the_cost_is_a_share_of_the_run_and_of_its_paged_part() {
        const HOUR: u64 = 3_600_000_000_000;
        let counters = Counters::default();
        assert!(
            counters
                .cost()
                .ends_with("0% of the run, and 0% since it began")
        );
        counters.run_began_at.store(now() - 40 * HOUR, Relaxed);
        counters.paging_began_at.store(now() - 20 * HOUR, Relaxed);
        counters.lost_nanoseconds.store(10 * HOUR, Relaxed);
        counters.note_paging();
        assert_eq!(
            counters.cost(),
            "paging cost about 36000.00 s: 25% of the run, and 50% since it began"
        );
        let json: serde_json::Value = serde_json::from_str(&counters.to_json()).unwrap();
        let hours = |key| (json[key].as_f64().unwrap() / 3600.0).round();
        assert_eq!(
            ["lost_seconds", "paging_seconds", "run_seconds"].map(hours),
            [10.0, 20.0, 40.0]
        );
    }

    #[test]
    fn json_and_summary_show_the_counts() {
        let counters = Counters::default();
        counters.bytes_out.store(3 << 30, Relaxed);
        counters.stall_nanoseconds.store(1_500_000_000, Relaxed);
        let json: serde_json::Value = serde_json::from_str(&counters.to_json()).unwrap();
        assert_eq!(json["bytes_out"], 3u64 << 30);
        assert_eq!(json["launches"], 0);
        assert_eq!(json["stall_seconds"], 1.5);
        assert!(
            counters
                .summary()
                .ends_with("paged 3.0 GiB out and 0 B in; stalled 1.50 s")
        );
    }
}
