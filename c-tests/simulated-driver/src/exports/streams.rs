//! Streams, events and capture.

use cuda_sys_shim::cuda::*;

use super::{give, list, offer, take};
use crate::driver::Call;
use crate::stream::Role;
use crate::work::{Comparison, Value, Work};
use crate::{Outcome, require, valid};

exports! {
    cuStreamCreate 2000 => |c, output, flags| give(output, || c.create_stream(flags));
    cuStreamCreateWithPriority 5050 => |c, output, flags, _| give(output, || c.create_stream(flags));
    cuStreamDestroy 2000 => |c, stream| c.destroy_stream(stream);
    cuStreamDestroy_v2 4000 => |c, stream| c.destroy_stream(stream);
    cuStreamGetCtx | cuStreamGetCtx_ptsz 9020 => |c, stream, output| {
        give(output, || Ok(c.stream(stream)?.owner.context))
    };
    cuStreamGetFlags | cuStreamGetFlags_ptsz 5050 => |c, stream, output| {
        give(output, || Ok((c.stream(stream)?.role == Role::NonBlocking).into()))
    };
    cuStreamQuery | cuStreamQuery_ptsz 2000 => |c, stream| {
        c.awaited_work(stream).and_then(|work| c.query(&work))
    };
    cuStreamSynchronize | cuStreamSynchronize_ptsz 2000 => |c, stream| {
        c.awaited_work(stream).and_then(|work| c.wait_for(&work))
    };
    cuStreamWaitEvent | cuStreamWaitEvent_ptsz 3020 => |c, stream, event, flags| {
        valid(flags == 0)?;
        c.wait_event(stream, event)
    };
    cuLaunchHostFunc | cuLaunchHostFunc_ptsz 10000 => |c, stream, function, data| {
        c.submit(stream, Work::HostFunction(function.ok_or(CUDA_ERROR_INVALID_VALUE)?, data))
    };
    cuStreamWriteValue32_v2 | cuStreamWriteValue32_v2_ptsz 11070 => |c, stream, address, new, _| {
        value(c, address, new).and_then(|it| c.submit(stream, Work::WriteValue(it)))
    };
    cuStreamWriteValue64_v2 | cuStreamWriteValue64_v2_ptsz 11070 => |c, stream, address, new, _| {
        value(c, address, new).and_then(|it| c.submit(stream, Work::WriteValue(it)))
    };
    cuStreamWaitValue32_v2 | cuStreamWaitValue32_v2_ptsz 11070 => |c, stream, address, wanted, how| {
        let work = Work::WaitValue(value(c, address, wanted)?, Comparison(how));
        c.submit(stream, work)
    };
    cuStreamWaitValue64_v2 | cuStreamWaitValue64_v2_ptsz 11070 => |c, stream, address, wanted, how| {
        let work = Work::WaitValue(value(c, address, wanted)?, Comparison(how));
        c.submit(stream, work)
    };
    cuStreamBatchMemOp_v2 | cuStreamBatchMemOp_v2_ptsz 11070 => |c, stream, count, operations, _| {
        list(operations, count as usize)?.iter().try_for_each(|operation| {
            let it = operation.atomicReduction;
            let is_modelled = (it.operation, it.reductionOp, it.dataType)
                == (CU_STREAM_MEM_OP_ATOMIC_REDUCTION, CU_STREAM_ATOMIC_REDUCTION_OP_ADD, CU_STREAM_ATOMIC_REDUCTION_UNSIGNED_32);
            require(is_modelled, CUDA_ERROR_NOT_SUPPORTED)?;
            value(c, it.address, it.value as u32).and_then(|it| c.submit(stream, Work::AddValue(it)))
        })
    };

    cuEventCreate 2000 => |c, output, flags| give(output, || c.create_event(flags));
    cuEventDestroy_v2 4000 => |c, event| c.events.take(event).map(drop);
    cuEventRecord | cuEventRecord_ptsz 2000 => |c, event, stream| c.record_event(event, stream);
    cuEventQuery 2000 => |c, event| c.event_work(event).and_then(|work| c.query(&work));
    cuEventSynchronize 2000 => |c, event| c.event_work(event).and_then(|work| c.wait_for(&work));
    cuEventElapsedTime 2000 => |c, output, from, to| give(output, || c.elapsed_milliseconds(from, to));
    cuEventElapsedTime_v2 12080 => |c, output, from, to| {
        give(output, || c.elapsed_milliseconds(from, to))
    };

    cuStreamBeginCapture | cuStreamBeginCapture_ptsz 10000 => |c, stream| {
        c.begin_capture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL)
    };
    cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz 10010 => |c, stream, mode| {
        c.begin_capture(stream, mode)
    };
    cuStreamEndCapture | cuStreamEndCapture_ptsz 10000 => |c, stream, output| {
        offer(output, std::ptr::null_mut())?;
        give(output, || c.end_capture(stream))
    };
    cuStreamIsCapturing | cuStreamIsCapturing_ptsz 10000 => |c, stream, output| {
        give(output, || c.capture_status(stream))
    };
    cuThreadExchangeStreamCaptureMode 10010 => |c, mode| {
        let new = take(mode)?;
        valid(new.0 <= CU_STREAM_CAPTURE_MODE_RELAXED.0)?;
        offer(mode, std::mem::replace(&mut c.thread().capture_mode, new))
    };
}

fn value<T: Into<u64>>(call: &Call, address: CUdeviceptr, value: T) -> Outcome<Value> {
    let width = size_of::<T>();
    valid(address.is_multiple_of(width as u64) && call.memory.holds(address, width as u64))?;
    Ok(Value {
        address,
        value: value.into(),
        width,
    })
}
