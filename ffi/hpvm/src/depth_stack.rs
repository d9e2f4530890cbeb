//! Each thread's stack of the node instances that it is inside. Level 0 is the innermost.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;

use crate::{Error, Result};

const DIMENSIONS: usize = 3;
/// Graphs nest a few levels deep. Deeper frames go to the heap.
const INLINE_FRAMES: usize = 16;

/// One instance's place along one dimension of its node.
#[derive(Clone, Copy)]
pub struct Position {
    /// How many instances there are.
    pub limit: u64,
    /// Which of them this is.
    pub instance: u64,
}

struct Frame {
    dimensions: u32,
    positions: [Position; DIMENSIONS],
}

struct Stack {
    inline: heapless::Vec<Frame, INLINE_FRAMES>,
    /// Holds memory only while `inline` is full, so a thread's stack needs no destructor.
    deeper: Vec<Frame>,
}

thread_local! {
    static STACK: UnsafeCell<ManuallyDrop<Stack>> = const {
        UnsafeCell::new(ManuallyDrop::new(Stack { inline: heapless::Vec::new(), deeper: Vec::new() }))
    };
}

#[inline(always)]
fn with_stack<T>(access: impl FnOnce(&mut Stack) -> T) -> T {
    let stack = STACK.with(UnsafeCell::get);
    // SAFETY: the stack is this thread's and is never dropped, and no `access` comes back here.
    access(unsafe { &mut *stack })
}

/// Enters an instance of a node that is replicated in `dimensions` dimensions.
#[inline]
pub fn push(dimensions: u32, positions: [(u64, u64); DIMENSIONS]) -> Result {
    if dimensions as usize > DIMENSIONS {
        return Err(too_many_dimensions(dimensions));
    }
    let frame = || Frame {
        dimensions,
        positions: positions.map(|(limit, instance)| Position { limit, instance }),
    };
    with_stack(|stack| {
        if stack.inline.is_full() {
            stack.push_deeper(frame());
        } else {
            let _has_room = stack.inline.push(frame());
        }
    });
    Ok(())
}

/// Leaves the innermost instance.
#[inline]
pub fn pop() -> Result {
    with_stack(|stack| {
        if !stack.deeper.is_empty() {
            stack.pop_deeper();
        } else if stack.inline.pop().is_none() {
            return Err(Error::new("this thread's depth stack is empty"));
        }
        Ok(())
    })
}

/// Where the instance `level` levels out lies along `dimension`.
#[inline]
pub fn position(level: u32, dimension: u32) -> Result<Position> {
    with_stack(|stack| {
        let depth = stack.inline.len() + stack.deeper.len();
        let Some(index) = depth.checked_sub(level as usize + 1) else {
            return Err(no_such_level(level, depth));
        };
        let inline = stack.inline.get(index);
        let frame = inline.unwrap_or_else(|| &stack.deeper[index - INLINE_FRAMES]);
        if dimension >= frame.dimensions {
            return Err(no_such_dimension(dimension, level, frame.dimensions));
        }
        Ok(frame.positions[dimension as usize])
    })
}

impl Stack {
    #[cold]
    fn push_deeper(&mut self, frame: Frame) {
        self.deeper.push(frame);
    }

    #[cold]
    fn pop_deeper(&mut self) {
        self.deeper.pop();
        if self.deeper.is_empty() {
            self.deeper = Vec::new();
        }
    }
}

#[cold]
fn too_many_dimensions(dimensions: u32) -> Error {
    Error::new(format!(
        "a node has at most {DIMENSIONS} dimensions, not {dimensions}"
    ))
}

#[cold]
fn no_such_level(level: u32, depth: usize) -> Error {
    Error::new(format!(
        "level {level} is out of range: this thread's depth is {depth}"
    ))
}

#[cold]
fn no_such_dimension(dimension: u32, level: u32, dimensions: u32) -> Error {
    Error::new(format!(
        "dimension {dimension} is out of range: the node at level {level} has {dimensions}"
    ))
}
