//! What is known of the driver's handles, in a map that launches read with no lock.

use ulms_core::block_map::BlockMap;
use ulms_core::epoch::enter;

pub struct HandleMap<V>(BlockMap<V>);

impl<V: Clone + Send + Sync + 'static> HandleMap<V> {
    pub const fn new() -> Self {
        Self(BlockMap::new())
    }

    #[inline]
    pub fn get(&self, handle: usize) -> Option<V> {
        Some(self.0.get(handle as u64, &enter())?.value().clone())
    }

    /// Returns the value that the handle then has, which is another thread's if that came first.
    pub fn add(&self, handle: usize, value: V) -> V {
        let (start, guard) = (handle as u64, &enter());
        let insertion = self.0.insert(start..start.saturating_add(1), value, guard);
        insertion.block().value().clone()
    }

    pub fn remove(&self, handle: usize) -> Option<V> {
        Some(self.0.remove(handle as u64, &enter())?.value().clone())
    }

    pub fn clear(&self) {
        self.0.remove_overlapping(0..u64::MAX, &enter(), |_| {});
    }

    /// In the order of their handles.
    pub fn values(&self) -> Vec<V> {
        let mut values = Vec::new();
        (self.0).for_each(0..u64::MAX, &enter(), |it| values.push(it.value().clone()));
        values
    }
}
