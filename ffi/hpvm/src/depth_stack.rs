//! Each thread's stack of the node instances that it is inside. Level 0 is the innermost.

use std::arch::{asm, global_asm};

use crate::{Error, Result};

const DIMENSIONS: usize = 3;
/// Graphs nest a few levels deep, and deeper frames go to the heap. Eight keep the library's
/// thread-local data under 700 bytes, of the 1,664 that glibc sets aside for `dlopen`.
const INLINE_FRAMES: usize = 8;

/// One instance's place along one dimension of its node.
#[derive(Clone, Copy, Default)]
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

/// All zeros is the empty stack.
struct Stack {
    depth: usize,
    inline: [Frame; INLINE_FRAMES],
    /// Freed when the stack empties, so a thread needs no destructor. Boxed, so that `None` is zero.
    #[allow(clippy::box_collection)]
    deeper: Option<Box<Vec<Frame>>>,
}

// In a shared library, `thread_local!` calls `__tls_get_addr` on every use, which doubles the cost
// of these functions. Stable Rust reaches the initial-exec model, a fixed offset, only by assembly.
global_asm!(
    ".pushsection .tbss.ulms_depth_stack, \"awT\", @nobits",
    ".balign {align}",
    ".globl ulms_depth_stack",
    ".hidden ulms_depth_stack",
    "ulms_depth_stack: .zero {size}",
    ".popsection",
    align = const align_of::<Stack>(),
    size = const size_of::<Stack>(),
);

#[inline(always)]
fn with_stack<T>(access: impl FnOnce(&mut Stack) -> T) -> T {
    let stack: *mut Stack;
    // SAFETY: this is the x86-64 ABI's sequence for the address of an initial-exec variable.
    unsafe {
        asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + ulms_depth_stack@GOTTPOFF]",
            out(reg) stack,
            options(nostack, readonly),
        );
    }
    // SAFETY: the stack is this thread's, it starts as zeros, and no `access` comes back here.
    access(unsafe { &mut *stack })
}

/// Enters an instance of a node that is replicated in `dimensions` dimensions.
pub fn push(dimensions: u32, positions: [(u64, u64); DIMENSIONS]) -> Result {
    let frame = Frame::new(dimensions, positions).ok_or_else(|| {
        Error::new(format!(
            "a node has at most {DIMENSIONS} dimensions, not {dimensions}"
        ))
    })?;
    with_stack(|stack| {
        match stack.inline.get_mut(stack.depth) {
            Some(slot) => *slot = frame,
            None => stack.deeper.get_or_insert_default().push(frame),
        }
        stack.depth += 1;
    });
    Ok(())
}

/// Leaves the innermost instance.
pub fn pop() -> Result {
    with_stack(|stack| {
        let depth = stack.depth.checked_sub(1);
        stack.depth = depth.ok_or_else(|| Error::new("this thread's depth stack is empty"))?;
        match &mut stack.deeper {
            Some(deeper) if stack.depth > 0 => drop(deeper.pop()),
            deeper => *deeper = None,
        }
        Ok(())
    })
}

/// Where the instance `level` levels out lies along `dimension`.
pub fn position(level: u32, dimension: u32) -> Result<Position> {
    with_stack(|stack| {
        let depth = stack.depth;
        let index = depth.checked_sub(level as usize + 1).ok_or_else(|| {
            Error::new(format!(
                "level {level} is out of range: this thread's depth is {depth}"
            ))
        })?;
        let frame = match &stack.deeper {
            Some(deeper) if index >= INLINE_FRAMES => &deeper[index - INLINE_FRAMES],
            _ => &stack.inline[index],
        };
        frame.position(dimension).ok_or_else(|| {
            let dimensions = frame.dimensions;
            Error::new(format!(
                "dimension {dimension} is out of range: the node at level {level} has {dimensions}"
            ))
        })
    })
}

/// [`push`], unless that would fail or allocate.
#[inline]
pub fn push_quickly(dimensions: u32, positions: [(u64, u64); DIMENSIONS]) -> Option<()> {
    with_stack(|stack| {
        *stack.inline.get_mut(stack.depth)? = Frame::new(dimensions, positions)?;
        stack.depth += 1;
        Some(())
    })
}

/// [`pop`], unless that would fail or touch the heap.
#[inline]
pub fn pop_quickly() -> Option<()> {
    with_stack(|stack| {
        stack.depth = stack
            .depth
            .checked_sub(1)
            .filter(|_| stack.deeper.is_none())?;
        Some(())
    })
}

/// [`position`], unless that would fail or touch the heap.
#[inline]
pub fn position_quickly(level: u32, dimension: u32) -> Option<Position> {
    with_stack(|stack| {
        // A level that is too far wraps to an index that is too large.
        let index = stack.depth.wrapping_sub(level as usize + 1);
        stack.inline.get(index)?.position(dimension)
    })
}

impl Frame {
    #[inline]
    fn new(dimensions: u32, positions: [(u64, u64); DIMENSIONS]) -> Option<Self> {
        (dimensions as usize <= DIMENSIONS).then(|| Self {
            dimensions,
            positions: positions.map(|(limit, instance)| Position { limit, instance }),
        })
    }

    /// Compiled programs also ask for the dimension just past the last. HPVM's own runtime answers
    /// with what was pushed for it, which is zero. After the third there is nothing pushed.
    #[inline]
    fn position(&self, dimension: u32) -> Option<Position> {
        let pushed = self.positions.get(dimension as usize);
        (dimension <= self.dimensions).then(|| pushed.copied().unwrap_or_default())
    }
}
