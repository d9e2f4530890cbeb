//! Copies and fills.

use cuda_sys_shim::cuda::{
    CU_MEMORYTYPE_DEVICE as DEVICE, CU_MEMORYTYPE_HOST as HOST, CU_MEMORYTYPE_UNIFIED as ANY, *,
};

use super::{list, take};
use crate::copy::{Fill, linear};
use crate::driver::Call;
use crate::stream::Role;
use crate::{Outcome, require, valid};

/// Makes a `CUDA_MEMCPY3D` from a description with the same field names, plus the listed fields.
macro_rules! solid {
    ($description:expr $(, $field:ident)*) => {{
        let it = $description;
        let mut solid = CUDA_MEMCPY3D {
            srcXInBytes: it.srcXInBytes, srcY: it.srcY, srcPitch: it.srcPitch,
            srcMemoryType: it.srcMemoryType, srcHost: it.srcHost, srcDevice: it.srcDevice,
            dstXInBytes: it.dstXInBytes, dstY: it.dstY, dstPitch: it.dstPitch,
            dstMemoryType: it.dstMemoryType, dstHost: it.dstHost, dstDevice: it.dstDevice,
            WidthInBytes: it.WidthInBytes, Height: it.Height,
            ..Default::default()
        };
        solid.Depth = 1;
        $(solid.$field = it.$field;)*
        solid
    }};
}

fn flat(description: CUDA_MEMCPY2D) -> CUDA_MEMCPY3D {
    solid!(description)
}

fn peer(description: CUDA_MEMCPY3D_PEER) -> CUDA_MEMCPY3D {
    solid!(description, srcZ, srcHeight, dstZ, dstHeight, Depth)
}

exports! {
    cuMemcpy | cuMemcpy_ptds 4000 => |c, to, from, n| c.copy(linear((ANY, to), (ANY, from), n), None);
    cuMemcpyAsync | cuMemcpyAsync_ptsz 4000 => |c, to, from, n, stream| {
        c.copy(linear((ANY, to), (ANY, from), n), Some(stream))
    };
    cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds 3020 => |c, to, from, n| {
        c.copy(linear((DEVICE, to), (HOST, from as u64), n), None)
    };
    cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz 3020 => |c, to, from, n, stream| {
        c.copy(linear((DEVICE, to), (HOST, from as u64), n), Some(stream))
    };
    cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds 3020 => |c, to, from, n| {
        c.copy(linear((HOST, to as u64), (DEVICE, from), n), None)
    };
    cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz 3020 => |c, to, from, n, stream| {
        c.copy(linear((HOST, to as u64), (DEVICE, from), n), Some(stream))
    };
    cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds 3020 => |c, to, from, n| {
        c.copy(linear((DEVICE, to), (DEVICE, from), n), None)
    };
    cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz 3020 => |c, to, from, n, stream| {
        c.copy(linear((DEVICE, to), (DEVICE, from), n), Some(stream))
    };
    cuMemcpyPeer | cuMemcpyPeer_ptds 4000 => |c, to, to_context, from, from_context, n| {
        c.owner(to_context).and(c.owner(from_context))?;
        c.copy(linear((DEVICE, to), (DEVICE, from), n), None)
    };
    cuMemcpyPeerAsync | cuMemcpyPeerAsync_ptsz 4000 => |c, to, to_context, from, from_context, n, s| {
        c.owner(to_context).and(c.owner(from_context))?;
        c.copy(linear((DEVICE, to), (DEVICE, from), n), Some(s))
    };
    cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds 3020 => |c, it| c.copy(flat(take(it)?), None);
    cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds 3020 => |c, it| c.copy(flat(take(it)?), None);
    cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz 3020 => |c, it, s| c.copy(flat(take(it)?), Some(s));
    cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds 3020 => |c, it| c.copy(take(it)?, None);
    cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz 3020 => |c, it, s| c.copy(take(it)?, Some(s));
    cuMemcpy3DPeer | cuMemcpy3DPeer_ptds 4000 => |c, it| c.copy(peer(take(it)?), None);
    cuMemcpy3DPeerAsync | cuMemcpy3DPeerAsync_ptsz 4000 => |c, it, s| c.copy(peer(take(it)?), Some(s));

    cuMemcpyBatchAsync | cuMemcpyBatchAsync_ptsz 12080 => |c, to, from, sizes, n, _, _, _, _, s| {
        linear_batch(c, list(to, n)?, list(from, n)?, list(sizes, n)?, s)
    };
    cuMemcpyBatchAsync_v2 | cuMemcpyBatchAsync_v2_ptsz 13000 => |c, to, from, sizes, n, _, _, _, s| {
        linear_batch(c, list(to, n)?, list(from, n)?, list(sizes, n)?, s)
    };
    cuMemcpy3DBatchAsync | cuMemcpy3DBatchAsync_ptsz 12080 => |c, n, copies, _, _, stream| {
        batch(c, list(copies, n)?.iter().map(batched_solid), stream)
    };
    cuMemcpy3DBatchAsync_v2 | cuMemcpy3DBatchAsync_v2_ptsz 13000 => |c, n, copies, _, stream| {
        batch(c, list(copies, n)?.iter().map(batched_solid), stream)
    };

    cuMemsetD8_v2 | cuMemsetD8_v2_ptds 3020 => |c, to, v, n| c.fill(Fill::new(to, 0, v, n, 1), None);
    cuMemsetD16_v2 | cuMemsetD16_v2_ptds 3020 => |c, to, v, n| c.fill(Fill::new(to, 0, v, n, 1), None);
    cuMemsetD32_v2 | cuMemsetD32_v2_ptds 3020 => |c, to, v, n| c.fill(Fill::new(to, 0, v, n, 1), None);
    cuMemsetD8Async | cuMemsetD8Async_ptsz 3020 => |c, to, value, n, stream| {
        c.fill(Fill::new(to, 0, value, n, 1), Some(stream))
    };
    cuMemsetD16Async | cuMemsetD16Async_ptsz 3020 => |c, to, value, n, stream| {
        c.fill(Fill::new(to, 0, value, n, 1), Some(stream))
    };
    cuMemsetD32Async | cuMemsetD32Async_ptsz 3020 => |c, to, value, n, stream| {
        c.fill(Fill::new(to, 0, value, n, 1), Some(stream))
    };
    cuMemsetD2D8_v2 | cuMemsetD2D8_v2_ptds 3020 => |c, to, pitch, value, width, rows| {
        c.fill(Fill::new(to, pitch, value, width, rows), None)
    };
    cuMemsetD2D16_v2 | cuMemsetD2D16_v2_ptds 3020 => |c, to, pitch, value, width, rows| {
        c.fill(Fill::new(to, pitch, value, width, rows), None)
    };
    cuMemsetD2D32_v2 | cuMemsetD2D32_v2_ptds 3020 => |c, to, pitch, value, width, rows| {
        c.fill(Fill::new(to, pitch, value, width, rows), None)
    };
    cuMemsetD2D8Async | cuMemsetD2D8Async_ptsz 3020 => |c, to, pitch, value, width, rows, stream| {
        c.fill(Fill::new(to, pitch, value, width, rows), Some(stream))
    };
    cuMemsetD2D16Async | cuMemsetD2D16Async_ptsz 3020 => |c, to, pitch, value, width, rows, stream| {
        c.fill(Fill::new(to, pitch, value, width, rows), Some(stream))
    };
    cuMemsetD2D32Async | cuMemsetD2D32Async_ptsz 3020 => |c, to, pitch, value, width, rows, stream| {
        c.fill(Fill::new(to, pitch, value, width, rows), Some(stream))
    };
}

fn batch(
    call: &mut Call,
    mut copies: impl Iterator<Item = Outcome<CUDA_MEMCPY3D>>,
    stream: CUstream,
) -> Outcome {
    let stream = call.uncaptured(stream)?;
    valid(call.streams[&stream].role != Role::Legacy)?;
    copies.try_for_each(|copy| call.copy(copy?, Some(stream)))
}

fn linear_batch(
    call: &mut Call,
    to: &[u64],
    from: &[u64],
    sizes: &[usize],
    stream: CUstream,
) -> Outcome {
    let copy = |index| Ok(linear((ANY, to[index]), (ANY, from[index]), sizes[index]));
    batch(call, (0..sizes.len()).map(copy), stream)
}

fn batched_solid(copy: &CUDA_MEMCPY3D_BATCH_OP) -> Outcome<CUDA_MEMCPY3D> {
    let CUextent3D {
        width,
        height,
        depth,
    } = copy.extent;
    let side = |operand: CUmemcpy3DOperand| {
        require(
            operand.type_ == CU_MEMCPY_OPERAND_TYPE_POINTER,
            CUDA_ERROR_NOT_SUPPORTED,
        )?;
        // SAFETY: the type says which member is in use.
        let it = unsafe { operand.op.ptr };
        // Zero means tightly packed.
        Ok((it.ptr, it.rowLength.max(width), it.layerHeight.max(height)))
    };
    let (to, from) = (side(copy.dst)?, side(copy.src)?);
    Ok(CUDA_MEMCPY3D {
        dstPitch: to.1,
        dstHeight: to.2,
        srcPitch: from.1,
        srcHeight: from.2,
        Height: height,
        Depth: depth,
        ..linear((ANY, to.0), (ANY, from.0), width)
    })
}
