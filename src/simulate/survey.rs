//! What a first pass over a trace finds out, for every replay of it.

use rustc_hash::FxHashMap;
use ulms_core::trace::Record;

use super::steps::{Marker, Search};

#[derive(Default)]
pub struct Survey {
    /// The most bytes allocated at once, as a run's statistics count them.
    pub peak: u64,
    /// For a trace whose steps are not marked, if it has any.
    pub marker: Option<Marker>,
}

#[derive(Default)]
pub struct Surveyor {
    found: Survey,
    search: Search,
    has_own_steps: bool,
    /// The size of each live one, by its address.
    allocations: FxHashMap<u64, u64>,
    allocated: u64,
}

impl Surveyor {
    pub fn note(&mut self, record: Record<'_>) {
        match record {
            Record::Alloc { address, bytes } => {
                self.free(address);
                self.allocations.insert(address, bytes);
                self.allocated = self.allocated.saturating_add(bytes);
                self.found.peak = self.found.peak.max(self.allocated);
            }
            Record::Free { address } => self.free(address),
            Record::Step => self.has_own_steps = true,
            _ => {}
        }
        if !self.has_own_steps {
            self.search.note(record);
        }
    }

    fn free(&mut self, address: u64) {
        let bytes = self.allocations.remove(&address).unwrap_or(0);
        self.allocated = self.allocated.saturating_sub(bytes);
    }

    pub fn finish(self) -> Survey {
        let marker = self.search.finish().filter(|_| !self.has_own_steps);
        Survey {
            marker,
            ..self.found
        }
    }
}
