//! Per-thread stacks of spare block memory.
//!
//! The collector frees in bursts that overflow glibc's thread cache, and its own large allocations
//! make glibc merge the small chunks again. That was a third of the cost of an insertion and a
//! removal.

use alloc::boxed::Box;
use core::{alloc::Layout, cell::Cell, ptr::NonNull};

/// One collection frees at most 512 blocks, so a thread keeps at most 28 KiB for each size.
const DEPTH: usize = 512;
/// Blocks of three to seven words are recycled.
const SMALLEST_WORDS: usize = 3;
const SIZES: usize = 5;

/// The first word of a spare allocation.
struct Spare(Option<NonNull<Spare>>);

/// Invariant: a list of `depth` unused allocations of one layout, owned by this thread.
struct Stack {
    top: Cell<Option<NonNull<Spare>>>,
    depth: Cell<usize>,
}

impl Stack {
    #[inline]
    fn pop(&self) -> Option<NonNull<Spare>> {
        let spare = self.top.get()?;
        // SAFETY: the stack owns the allocation, and `recycle` wrote its first word.
        self.top.set(unsafe { spare.read() }.0);
        self.depth.set(self.depth.get() - 1);
        Some(spare)
    }
}

struct Stacks([Stack; SIZES]);

impl Drop for Stacks {
    fn drop(&mut self) {
        for (index, stack) in self.0.iter().enumerate() {
            while let (Some(spare), Some(layout)) = (stack.pop(), layout_of(index)) {
                // SAFETY: it came from a box of this layout, and nothing else refers to it.
                unsafe { alloc::alloc::dealloc(spare.as_ptr().cast(), layout) };
            }
        }
    }
}

std::thread_local! {
    static STACKS: Stacks = const {
        Stacks([const { Stack { top: Cell::new(None), depth: Cell::new(0) } }; SIZES])
    };
}

#[inline]
fn layout_of(index: usize) -> Option<Layout> {
    Layout::array::<u64>(SMALLEST_WORDS + index).ok()
}

/// Uses the stack for `T`'s layout, if there is one and the thread is not exiting.
#[inline]
fn with_stack<T, R>(access: impl FnOnce(&Stack) -> Option<R>) -> Option<R> {
    let index = (0..SIZES).find(|&index| layout_of(index) == Some(Layout::new::<T>()))?;
    STACKS.try_with(|stacks| access(&stacks.0[index])).ok()?
}

/// `Box::new`, from a spare allocation if there is one.
#[inline]
pub(super) fn boxed<T>(value: T) -> Box<T> {
    let Some(spare) = with_stack::<T, _>(Stack::pop) else {
        return Box::new(value);
    };
    let memory = spare.cast::<T>();
    // SAFETY: the allocation is unused and came from a box of `T`'s layout.
    unsafe {
        memory.write(value);
        Box::from_raw(memory.as_ptr())
    }
}

/// Drops the box's value, and keeps its memory if there is room.
#[inline]
pub(super) fn recycle<T>(boxed: Box<T>) {
    let memory = NonNull::from(Box::leak(boxed));
    // SAFETY: the value is initialised and is not used again.
    unsafe { memory.drop_in_place() };
    let kept = with_stack::<T, _>(|stack| {
        (stack.depth.get() < DEPTH).then(|| {
            // SAFETY: the allocation is ours, and is several aligned words long.
            unsafe { memory.cast().write(Spare(stack.top.get())) };
            stack.top.set(Some(memory.cast()));
            stack.depth.set(stack.depth.get() + 1);
        })
    });
    if kept.is_none() {
        // SAFETY: the allocation is ours, and `MaybeUninit` does not drop the value again.
        drop(unsafe { Box::from_raw(memory.cast::<core::mem::MaybeUninit<T>>().as_ptr()) });
    }
}
