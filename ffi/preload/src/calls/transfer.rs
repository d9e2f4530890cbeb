//! Copies and fills, in all their shapes.

use std::ops::Range;

use cuda_sys_shim::cuda::*;

use super::call::{Call, Real};
use crate::dispatch;
use crate::driver::Result;
use crate::work::{Source, Transfer, Work};

/// The widest element of an array. A batched copy to or from one counts elements of unstated size.
const WIDEST_ELEMENT: usize = 16;

/// A driver structure that describes one transfer.
pub trait Shape {
    fn transfer(&self) -> Transfer;
}

#[inline]
pub fn one(
    call: &Call<impl Real>,
    stream: CUstream,
    describe: impl FnOnce() -> Transfer,
) -> Result {
    dispatch::submit(call.stream(stream), call.real(), || {
        Work::Transfers([describe()].into_iter().collect())
    })
}

pub unsafe fn listed(
    call: &Call<impl Real>,
    stream: CUstream,
    shapes: *const impl Shape,
    count: usize,
) -> Result {
    let describe = || {
        Work::Transfers(
            // SAFETY: the program's array.
            unsafe { super::listed(shapes, count) }
                .iter()
                .map(Shape::transfer)
                .collect(),
        )
    };
    dispatch::submit(call.stream(stream), call.real(), describe)
}

pub unsafe fn batch(
    call: &Call<impl Real>,
    stream: CUstream,
    to: *const u64,
    from: *const u64,
    sizes: *const usize,
    count: usize,
) -> Result {
    dispatch::submit(call.stream(stream), call.real(), || {
        // SAFETY: the program's three arrays.
        let (to, from, sizes) = unsafe {
            (
                super::listed(to, count),
                super::listed(from, count),
                super::listed(sizes, count),
            )
        };
        let copies = to.iter().zip(from).zip(sizes);
        Work::Transfers(
            copies
                .map(|((&to, &from), &bytes)| Transfer::copy(to, from, bytes))
                .collect(),
        )
    })
}

pub fn fill(to: u64, pitch: usize, element_bytes: usize, width: usize, height: usize) -> Transfer {
    let extent = [width.saturating_mul(element_bytes), height, 1];
    let side = Side {
        start: Some(to),
        origin: [0; 3],
        pitch,
        height,
    };
    Transfer {
        to: side.span(extent),
        from: Source::Pattern,
        is_dense: side.is_dense(extent),
    }
}

/// Only the wider kind of value can be an address.
pub fn write_value(to: u64, bytes: usize) -> Transfer {
    Transfer::new(
        to,
        bytes,
        if bytes < size_of::<u64>() {
            Source::Pattern
        } else {
            Source::Unknown
        },
    )
}

/// One side of a copy of rows.
struct Side {
    /// `None` for an array.
    start: Option<u64>,
    /// In bytes, rows and layers, like an extent.
    origin: [usize; 3],
    pitch: usize,
    /// Rows in a layer.
    height: usize,
}

impl Side {
    fn offset(&self, [x, y, z]: [usize; 3]) -> u64 {
        z.saturating_mul(self.height)
            .saturating_add(y)
            .saturating_mul(self.pitch)
            .saturating_add(x) as u64
    }

    /// From the first byte that is copied to the last.
    fn span(&self, [width, height, depth]: [usize; 3]) -> Range<u64> {
        let Some(start) = self.start.filter(|_| width > 0 && height > 0 && depth > 0) else {
            return 0..0;
        };
        let first = start.saturating_add(self.offset(self.origin));
        first..first.saturating_add(self.offset([width, height - 1, depth - 1]))
    }

    fn is_dense(&self, extent: [usize; 3]) -> bool {
        let span = self.span(extent);
        span.end - span.start
            == extent
                .iter()
                .fold(1, |bytes: u64, &length| bytes.saturating_mul(length as u64))
    }

    fn copy_to(&self, to: &Self, extent: [usize; 3]) -> Transfer {
        Transfer {
            to: to.span(extent),
            from: if self.start.is_some() {
                Source::Memory(self.span(extent))
            } else {
                Source::Unknown
            },
            is_dense: self.is_dense(extent) && to.is_dense(extent),
        }
    }
}

fn start_of(kind: CUmemorytype, host: u64, device: u64) -> Option<u64> {
    match kind {
        CU_MEMORYTYPE_HOST => Some(host),
        CU_MEMORYTYPE_ARRAY => None,
        _ => Some(device),
    }
}

/// The three structures have the same fields, except that one has no layers.
macro_rules! copy_of_rows {
    ($($shape:ty: |$copy:ident| $layers:expr;)*) => {$(
        impl Shape for $shape {
            fn transfer(&self) -> Transfer {
                let $copy = self;
                let [from_z, from_height, to_z, to_height, depth] = $layers;
                let from = Side {
                    start: start_of(self.srcMemoryType, self.srcHost as u64, self.srcDevice),
                    origin: [self.srcXInBytes, self.srcY, from_z],
                    pitch: self.srcPitch,
                    height: from_height,
                };
                let to = Side {
                    start: start_of(self.dstMemoryType, self.dstHost as u64, self.dstDevice),
                    origin: [self.dstXInBytes, self.dstY, to_z],
                    pitch: self.dstPitch,
                    height: to_height,
                };
                from.copy_to(&to, [self.WidthInBytes, self.Height, depth])
            }
        }
    )*};
}

copy_of_rows! {
    CUDA_MEMCPY2D: |_copy| [0, 0, 0, 0, 1];
    CUDA_MEMCPY3D: |copy| [copy.srcZ, copy.srcHeight, copy.dstZ, copy.dstHeight, copy.Depth];
    CUDA_MEMCPY3D_PEER: |copy| [copy.srcZ, copy.srcHeight, copy.dstZ, copy.dstHeight, copy.Depth];
}

impl Shape for CUDA_MEMCPY3D_BATCH_OP {
    fn transfer(&self) -> Transfer {
        let is_pointer =
            |operand: &CUmemcpy3DOperand| operand.type_ == CU_MEMCPY_OPERAND_TYPE_POINTER;
        let element = if is_pointer(&self.src) && is_pointer(&self.dst) {
            1
        } else {
            WIDEST_ELEMENT
        };
        let CUextent3D {
            width,
            height,
            depth,
        } = self.extent;
        let side = |operand: &CUmemcpy3DOperand| {
            // SAFETY: the union is plain integers, and the fields count only for a pointer.
            let pointer = unsafe { operand.op.ptr };
            Side {
                start: is_pointer(operand).then_some(pointer.ptr),
                origin: [0; 3],
                // Zero means tightly packed.
                pitch: pointer.rowLength.max(width).saturating_mul(element),
                height: pointer.layerHeight.max(height),
            }
        };
        side(&self.src).copy_to(
            &side(&self.dst),
            [width.saturating_mul(element), height, depth],
        )
    }
}

impl Shape for CUDA_MEMSET_NODE_PARAMS {
    fn transfer(&self) -> Transfer {
        fill(
            self.dst,
            self.pitch,
            self.elementSize as usize,
            self.width,
            self.height,
        )
    }
}

impl Shape for CUstreamBatchMemOpParams {
    fn transfer(&self) -> Transfer {
        // SAFETY: the union is plain integers, and the operation says which of them count.
        let (operation, address, reduction) = unsafe {
            (
                self.operation,
                self.writeValue.address,
                self.atomicReduction,
            )
        };
        match operation {
            CU_STREAM_MEM_OP_WRITE_VALUE_32 => write_value(address, 4),
            CU_STREAM_MEM_OP_WRITE_VALUE_64 => write_value(address, 8),
            CU_STREAM_MEM_OP_WAIT_VALUE_32 => Transfer::read(address, 4),
            CU_STREAM_MEM_OP_WAIT_VALUE_64 => Transfer::read(address, 8),
            CU_STREAM_MEM_OP_ATOMIC_REDUCTION => match reduction.dataType {
                CU_STREAM_ATOMIC_REDUCTION_UNSIGNED_32 => Transfer {
                    is_dense: false,
                    ..write_value(reduction.address, 4)
                },
                _ => write_value(reduction.address, 8),
            },
            _ => Transfer::new(0, 0, Source::Pattern),
        }
    }
}
