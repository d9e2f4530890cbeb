//! Copies and fills. Every copy is a three-dimensional one inside.

use std::ptr;
use std::rc::Rc;

use cuda_sys_shim::cuda::*;

use crate::driver::{Call, Driver};
use crate::memory::{Bus, Fault};
use crate::work::Work;
use crate::{Outcome, require, valid};

/// The most that a copy or a fill buffers at once.
const CHUNK: usize = 1 << 16;

/// One end of a copy.
#[derive(Clone, Copy)]
struct Side {
    start: u64,
    row_pitch: u64,
    layer_pitch: u64,
    /// Host memory that the driver knows nothing of.
    pageable: bool,
    on_host: bool,
}

pub struct Transfer {
    pub description: CUDA_MEMCPY3D,
    source: Side,
    target: Side,
    /// A pageable source as it was at the call, which the source side then points into.
    staged: Vec<u8>,
}

/// Which kind of memory a call says an address is in, and the address.
pub type End = (CUmemorytype, u64);

pub fn linear(
    (target_type, target): End,
    (source_type, source): End,
    size: usize,
) -> CUDA_MEMCPY3D {
    CUDA_MEMCPY3D {
        srcMemoryType: source_type,
        srcHost: source as _,
        srcDevice: source,
        dstMemoryType: target_type,
        dstHost: target as _,
        dstDevice: target,
        WidthInBytes: size,
        Height: 1,
        Depth: 1,
        ..Default::default()
    }
}

impl Side {
    fn row(&self, layer: usize, row: usize) -> u64 {
        self.start + layer as u64 * self.layer_pitch + row as u64 * self.row_pitch
    }

    fn length(&self, copy: &CUDA_MEMCPY3D) -> u64 {
        self.row(copy.Depth - 1, copy.Height - 1) - self.start + copy.WidthInBytes as u64
    }
}

impl Transfer {
    /// Where it begins to read, and to write.
    pub fn ends(&self) -> [u64; 2] {
        [self.source.row(0, 0), self.target.row(0, 0)]
    }

    pub fn run(&self, bus: &mut Bus) -> Result<(), Fault> {
        let CUDA_MEMCPY3D {
            WidthInBytes: width,
            Height: rows,
            Depth: layers,
            ..
        } = self.description;
        let mut buffer = vec![0; width.min(CHUNK)];
        for (layer, row) in (0..layers).flat_map(|layer| (0..rows).map(move |row| (layer, row))) {
            for offset in (0..width).step_by(CHUNK) {
                let chunk = &mut buffer[..CHUNK.min(width - offset)];
                let from = self.source.row(layer, row) + offset as u64;
                let to = self.target.row(layer, row) + offset as u64;
                if self.source.pageable {
                    // SAFETY: it is in `staged`, or in memory that the caller keeps for the copy.
                    unsafe { ptr::copy(from as *const u8, chunk.as_mut_ptr(), chunk.len()) };
                } else {
                    bus.read(from, chunk)?;
                }
                if self.target.pageable {
                    // SAFETY: the caller keeps its memory for the copy.
                    unsafe { ptr::copy(chunk.as_ptr(), to as *mut u8, chunk.len()) };
                } else {
                    bus.write(to, chunk)?;
                }
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub struct Fill(pub CUDA_MEMSET_NODE_PARAMS);

impl Fill {
    pub fn new<T: Into<u32>>(
        dst: u64,
        pitch: usize,
        value: T,
        width: usize,
        height: usize,
    ) -> Self {
        let (value, size) = (value.into(), size_of::<T>() as u32);
        Self(CUDA_MEMSET_NODE_PARAMS {
            dst,
            pitch,
            value,
            elementSize: size,
            width,
            height,
        })
    }

    fn row_bytes(self) -> usize {
        self.0.width * self.0.elementSize as usize
    }

    pub fn run(self, bus: &mut Bus) -> Result<(), Fault> {
        let (Self(fill), width) = (self, self.row_bytes());
        let element = &fill.value.to_le_bytes()[..fill.elementSize as usize];
        let pattern = element.repeat(width.min(CHUNK) / element.len());
        for row in 0..fill.height {
            for offset in (0..width).step_by(CHUNK) {
                let address = fill.dst + (row * fill.pitch + offset) as u64;
                bus.write(address, &pattern[..CHUNK.min(width - offset)])?;
            }
        }
        Ok(())
    }
}

impl Driver {
    fn side(
        &self,
        copy: &CUDA_MEMCPY3D,
        kind: CUmemorytype,
        [host, device]: [u64; 2],
        [x, y, z, pitch, height]: [usize; 5],
    ) -> Outcome<Side> {
        require(kind != CU_MEMORYTYPE_ARRAY, CUDA_ERROR_NOT_SUPPORTED)?;
        let base = if kind == CU_MEMORYTYPE_HOST {
            host
        } else {
            device
        };
        valid(base != 0)?;
        valid(copy.Height == 1 && copy.Depth == 1 || pitch >= x + copy.WidthInBytes)?;
        valid(copy.Depth == 1 || height >= y + copy.Height)?;
        let start = base + (x + (y + z * height) * pitch) as u64;
        let pageable = !self.memory.knows(start);
        let side = Side {
            start,
            row_pitch: pitch as u64,
            layer_pitch: (pitch * height) as u64,
            pageable,
            on_host: pageable || self.memory.is_pinned(start),
        };
        let fits = || self.memory.holds(start, side.length(copy));
        valid(if pageable {
            kind != CU_MEMORYTYPE_DEVICE
        } else {
            fits()
        })?;
        Ok(side)
    }

    pub fn transfer(&self, it: CUDA_MEMCPY3D) -> Outcome<Transfer> {
        valid(it.WidthInBytes > 0 && it.Height > 0 && it.Depth > 0)?;
        let from = [it.srcXInBytes, it.srcY, it.srcZ, it.srcPitch, it.srcHeight];
        let to = [it.dstXInBytes, it.dstY, it.dstZ, it.dstPitch, it.dstHeight];
        Ok(Transfer {
            description: it,
            source: self.side(
                &it,
                it.srcMemoryType,
                [it.srcHost as u64, it.srcDevice],
                from,
            )?,
            target: self.side(&it, it.dstMemoryType, [it.dstHost as u64, it.dstDevice], to)?,
            staged: Vec::new(),
        })
    }

    pub fn fill_work(&self, fill: Fill) -> Outcome<Work> {
        let CUDA_MEMSET_NODE_PARAMS {
            dst,
            pitch,
            elementSize: size,
            height,
            ..
        } = fill.0;
        valid([1, 2, 4].contains(&size) && dst % u64::from(size) == 0)?;
        valid(height == 1 || height > 1 && pitch >= fill.row_bytes())?;
        valid(
            self.memory
                .holds(dst, ((height - 1) * pitch + fill.row_bytes()) as u64),
        )?;
        Ok(Work::Fill(fill))
    }
}

impl Call {
    /// With no stream it is the synchronous form, which waits only where CUDA promises to:
    /// not between devices, and not after a pageable source has been staged.
    pub fn copy(&mut self, description: CUDA_MEMCPY3D, stream: Option<CUstream>) -> Outcome {
        let queue = match stream {
            Some(stream) => self.usable(stream)?,
            None => self.uncaptured(ptr::null_mut())?,
        };
        if [
            description.WidthInBytes,
            description.Height,
            description.Depth,
        ]
        .contains(&0)
        {
            return Ok(());
        }
        let mut transfer = self.transfer(description)?;
        let (source, target) = (transfer.source, transfer.target);
        if self.capture_of(queue).is_some() {
            return self.capture_work(queue, Work::Copy(Rc::new(transfer)));
        }
        if source.pageable {
            if stream.is_none() {
                self.wait_for(&self.stream_work(queue))?;
            }
            let length = source.length(&description) as usize;
            // SAFETY: the caller passed this range as the source.
            transfer.staged =
                unsafe { std::slice::from_raw_parts(source.start as _, length) }.to_vec();
            transfer.source.start = transfer.staged.as_ptr() as u64;
        }
        self.enqueue(queue, Work::Copy(Rc::new(transfer)));
        let synchronous =
            stream.is_none() && (target.on_host || source.on_host && !source.pageable);
        if synchronous || target.pageable {
            self.wait_for(&self.stream_work(queue))?;
        }
        Ok(())
    }

    /// With no stream it is the synchronous form, which waits only for pinned host memory.
    pub fn fill(&mut self, fill: Fill, stream: Option<CUstream>) -> Outcome {
        let queue = self.usable(stream.unwrap_or(ptr::null_mut()))?;
        if fill.0.width == 0 || fill.0.height == 0 {
            return Ok(());
        }
        let work = self.fill_work(fill)?;
        self.submit(queue, work)?;
        if stream.is_none() && self.memory.is_pinned(fill.0.dst) {
            self.wait_for(&self.stream_work(queue))?;
        }
        Ok(())
    }
}
