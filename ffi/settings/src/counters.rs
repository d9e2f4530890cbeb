//! What one process has done so far, over all of its devices.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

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
}

impl Counters {
    /// `stall_nanoseconds`, in seconds.
    pub fn stall_seconds(&self) -> f64 {
        self.stall_nanoseconds.load(Relaxed) as f64 / 1e9
    }

    /// The contents of a statistics file.
    pub fn to_json(&self) -> String {
        let mut json = format!("{{\n  \"format\": {JSON_FORMAT},\n");
        for (name, counter) in self
            .fields()
            .filter(|(name, _)| *name != "stall_nanoseconds")
        {
            json += &format!("  \"{name}\": {},\n", counter.load(Relaxed));
        }
        json + &format!("  \"stall_seconds\": {:?}\n}}\n", self.stall_seconds())
    }

    /// One line for a person, with no prefix and no line end.
    pub fn summary(&self) -> String {
        let size = |counter: &AtomicU64| Size(counter.load(Relaxed));
        format!(
            "peak {} allocated, {} on the GPU, {} on the host; paged {} out and {} in; stalled {:.2} s",
            size(&self.peak_allocated_bytes),
            size(&self.peak_device_bytes),
            size(&self.peak_host_bytes),
            size(&self.bytes_out),
            size(&self.bytes_in),
            self.stall_seconds(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
