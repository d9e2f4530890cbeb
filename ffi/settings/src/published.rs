//! Counters that `ulms top` can read from outside the process.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Counters, memfd};

/// The layout is [`Counters`], then the owner's process id. The number rises with each change to it,
/// other than a counter added at the end.
const NAME: &std::ffi::CStr = c"ulms-counters-1";
const COUNTERS_BYTES: usize = size_of::<Counters>();

impl Counters {
    /// New zeroed counters that [`Self::of_process`] can find, or private ones where the system
    /// allows no memfd. Call it once in a process, when that first uses CUDA. A forked child
    /// shares its parent's counters, and must not count in them.
    pub fn publish() -> &'static Self {
        map_shared().unwrap_or_else(|| Box::leak(Box::default()))
    }

    /// A copy of what process `pid` has published, if it has and the caller may see it.
    pub fn of_process(pid: u32) -> Option<Self> {
        memfd::links(pid, NAME)
            .find_map(|link| read_owned(&File::open(link).ok()?, memfd::own_view_of(pid)))
    }
}

fn map_shared() -> Option<&'static Counters> {
    let contents = [&[0; COUNTERS_BYTES][..], &std::process::id().to_ne_bytes()].concat();
    // SAFETY: the mapping is page-aligned, zeroed, large enough and never removed.
    memfd::publish(NAME, &contents).map(|start| unsafe { start.cast().as_ref() })
}

/// A forked child inherits the file; the owner's id keeps it from being listed as a job.
fn read_owned(file: &File, owner: u32) -> Option<Counters> {
    // Another version may have fewer counters, or more.
    let mut bytes = [0; 4096];
    let length = file.read_at(&mut bytes, 0).ok()?;
    let (words, recorded_owner) = bytes[..length].as_chunks();
    let counters = Counters::default();
    for ((_, counter), word) in counters.fields().zip(words) {
        // Relaxed: no other thread has seen this copy yet.
        counter.store(u64::from_ne_bytes(*word), Relaxed);
    }
    (recorded_owner == owner.to_ne_bytes()).then_some(counters)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_job_with_the_fifteen_counters_of_format_1_is_read_whole() {
        let words = (1..=15_u64).flat_map(u64::to_ne_bytes);
        let mut file = tempfile::tempfile().unwrap();
        (file.write_all(&Vec::from_iter(words.chain(77_u32.to_ne_bytes())))).unwrap();
        let seen = read_owned(&file, 77).unwrap();
        assert_eq!(seen.hidden_pointer_launches.into_inner(), 15);
        assert_eq!(seen.lost_nanoseconds.into_inner(), 0);
        assert!(read_owned(&file, 78).is_none());
    }

    #[test]
    fn published_counters_are_found_by_process_id() {
        assert!(Counters::of_process(std::process::id()).is_none());
        Counters::publish().bytes_in.store(42, Relaxed);
        let seen = Counters::of_process(std::process::id()).unwrap();
        assert_eq!(
            (seen.bytes_in.into_inner(), seen.bytes_out.into_inner()),
            (42, 0)
        );
    }
}
