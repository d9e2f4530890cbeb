//! A thread's spare memory for the lock-free structures.
//!
//! The collector frees in bursts that overflow the allocator's thread cache, and each burst stalls
//! one unlucky call for microseconds. So memory goes to the collector in batches, and comes back to
//! the same thread as a whole batch, to be used again.

use crate::ring::Ring;
use alloc::{
    alloc::{alloc, dealloc, handle_alloc_error},
    boxed::Box,
    sync::Arc,
    vec::Vec,
};
use core::{
    alloc::Layout,
    cell::{Cell, OnceCell, RefCell},
    mem,
    ptr::NonNull,
};
use crossbeam_epoch::{Guard, LocalHandle};

/// The largest allocation that is recycled is a node of the block map.
const MOST_WORDS: usize = 72;
/// A batch holds this many allocations, or fewer if they are large.
const BATCH_LENGTH: usize = 128;
const BATCH_BYTES: usize = 64 << 10;
/// The collector returns a batch about two batches later, so a steady load never exceeds this.
const SPARE_BATCHES: usize = 4;

/// Invariant: it owns allocations of this layout, with no values in them that need dropping.
struct Batch {
    layout: Layout,
    allocations: Vec<NonNull<u8>>,
}

// SAFETY: any thread may use or free memory of the global allocator.
unsafe impl Send for Batch {}

impl Batch {
    fn new(layout: Layout) -> Self {
        let length = BATCH_LENGTH.min(BATCH_BYTES / layout.size());
        let allocations = Vec::with_capacity(length);
        Self {
            layout,
            allocations,
        }
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.allocations.len() == self.allocations.capacity()
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        for allocation in &self.allocations {
            // SAFETY: the batch owns it, and it has this layout.
            unsafe { dealloc(allocation.as_ptr(), self.layout) };
        }
    }
}

/// The memory of one layout.
pub(crate) struct Pool {
    layout: Layout,
    spare: RefCell<Batch>,
    /// Other threads may still be reading these, so the batch leaves only through the collector.
    retired: RefCell<Batch>,
    /// Batches that no thread reads any more. One that finds no room here is freed.
    returned: Arc<Ring<Batch>>,
    /// How many allocations to make when next there is none.
    growth: Cell<usize>,
}

impl Pool {
    #[cold]
    fn new(layout: Layout) -> Box<Self> {
        Box::new(Self {
            layout,
            spare: RefCell::new(Batch::new(layout)),
            retired: RefCell::new(Batch::new(layout)),
            returned: Arc::new(Ring::new(SPARE_BATCHES)),
            growth: Cell::new(1),
        })
    }

    /// Gives up an unused allocation.
    #[inline]
    pub(crate) fn take(&self) -> NonNull<u8> {
        let spare = &mut *self.spare.borrow_mut();
        loop {
            match spare.allocations.pop() {
                Some(allocation) => return allocation,
                None => self.refill(spare),
            }
        }
    }

    #[cold]
    fn refill(&self, spare: &mut Batch) {
        if let Ok(batch) = self.returned.pop() {
            *spare = batch;
            return;
        }
        let count = self.growth.get();
        self.growth.set(spare.allocations.capacity().min(2 * count));
        spare.allocations.extend((0..count).map(|_| {
            // SAFETY: no pool has a layout of size zero.
            let memory = NonNull::new(unsafe { alloc(self.layout) });
            memory.unwrap_or_else(|| handle_alloc_error(self.layout))
        }));
    }

    /// Takes over an allocation, and reuses it once every thread that holds a guard now has let go.
    ///
    /// # Safety
    /// It has this pool's layout, is given up once, and cannot be reached by a thread that enters later.
    #[inline]
    pub(crate) unsafe fn retire(&self, allocation: NonNull<u8>, guard: &Guard) {
        let mut retired = self.retired.borrow_mut();
        retired.allocations.push(allocation);
        if retired.is_full() {
            // A flush drops other values, which may use this pool.
            drop(retired);
            self.hand_over(guard);
        }
    }

    #[cold]
    fn hand_over(&self, guard: &Guard) {
        let batch = self.retired.replace(Batch::new(self.layout));
        let returned = self.returned.clone();
        guard.defer(move || drop(returned.push(batch)));
        guard.flush();
    }
}

/// A pool for each size in words, made when first needed.
pub(crate) struct Recycler([OnceCell<Box<Pool>>; MOST_WORDS]);

impl Recycler {
    pub(crate) fn new() -> Self {
        Self([const { OnceCell::new() }; MOST_WORDS])
    }

    /// The pool for `T`'s layout. There is none under the checkers, which must see memory freed.
    #[inline]
    pub(crate) fn pool<T>(&self) -> Option<&Pool> {
        if cfg!(any(loom, fuzzing)) {
            return None;
        }
        let layout = Layout::new::<T>();
        let index = (layout.size() / mem::size_of::<u64>()).checked_sub(1)?;
        let pool = self.0.get(index)?.get_or_init(|| Pool::new(layout));
        (pool.layout == layout).then_some(pool)
    }

    /// Keeps memory that no thread reads any more, if there is room.
    #[cfg(all(feature = "std", not(loom)))]
    pub(crate) fn keep<T>(&self, memory: Box<mem::MaybeUninit<T>>) {
        if let Some(pool) = self.pool::<T>() {
            let spare = &mut *pool.spare.borrow_mut();
            if spare.is_full() {
                drop(
                    pool.returned
                        .push(mem::replace(spare, Batch::new(pool.layout))),
                );
            }
            (spare.allocations).push(NonNull::from(Box::leak(memory)).cast());
        }
    }

    /// Must precede the drop, which would free what other threads may still be reading.
    pub(crate) fn hand_over_all(&self, registration: &LocalHandle) {
        for pool in self.0.iter().filter_map(OnceCell::get) {
            if !pool.retired.borrow().allocations.is_empty() {
                pool.hand_over(&registration.pin());
            }
        }
    }
}
