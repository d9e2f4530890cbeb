//! The driver's functions that need nothing of us but to wait for the relay. They queue work, wait for
//! it, or change or end something that a relayed call may use.

use std::ffi::c_void;

use cuda_sys_shim::Entry;
use cuda_sys_shim::cuda::*;

use super::Hook;
use super::answer::answer;
use crate::calls::Call;
use crate::driver::Stream;
use crate::relay;

/// The registers that hold integer arguments. None of these functions takes another kind.
macro_rules! stub {
    ($entry:ident) => {
        std::arch::naked_asm!(
            ".cfi_startproc",
            "push r9", "push r8", "push rcx", "push rdx", "push rsi", "push rdi",
            "sub rsp, 8",
            ".cfi_adjust_cfa_offset 56",
            "lea rdi, [rip + {entry}]",
            "call {wait}",
            "mov r11, rdx",
            "add rsp, 8",
            "pop rdi", "pop rsi", "pop rdx", "pop rcx", "pop r8", "pop r9",
            ".cfi_adjust_cfa_offset -56",
            "test eax, eax",
            "jnz 2f",
            "jmp r11",
            "2: ret",
            ".cfi_endproc",
            entry = sym $entry,
            wait = sym wait,
        )
    };
}

/// It is returned in two registers.
#[repr(C)]
struct Onward {
    status: CUresult,
    function: *mut c_void,
}

extern "C" fn wait(real: &Entry) -> Onward {
    let nothing = Call::new(|| CUDA_SUCCESS, Stream::LEGACY);
    Onward {
        status: answer(real, &nothing, relay::catch_up),
        function: real.address(),
    }
}

/// See [`crate::linker::find_all_in_driver`].
pub fn find_all() {
    HOOKS.iter().for_each(|hook| hook.real.settle());
}

macro_rules! functions {
    ($($name:ident)*) => {
        pub(super) static HOOKS: &[Hook] = &[$(Hook { real: &$name::REAL, ours: $name::$name as *mut _ }),*];

        $(#[allow(non_snake_case)]
        mod $name {
            use super::{Entry, wait};

            pub static REAL: Entry = Entry::new(concat!(stringify!($name), "\0"));

            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name() {
                stub!(REAL)
            }
        })*
    };
}

functions! {
    cuStreamQuery cuStreamQuery_ptsz cuStreamAttachMemAsync cuStreamAttachMemAsync_ptsz
    cuStreamSetAttribute cuStreamSetAttribute_ptsz cuStreamCopyAttributes cuStreamCopyAttributes_ptsz
    cuStreamBeginCaptureToCig cuStreamBeginCaptureToCig_ptsz

    cuCtxRecordEvent cuCtxWaitEvent cuGreenCtxRecordEvent cuGreenCtxWaitEvent cuCtxDetach cuCtxDisablePeerAccess
    cuCtxResetPersistingL2Cache cuCtxSetCacheConfig cuCtxSetSharedMemConfig cuCtxSetFlags
    cuDevicePrimaryCtxSetFlags cuDevicePrimaryCtxSetFlags_v2 cuFuncSetSharedMemConfig cuFuncSetSharedSize
    cuCheckpointProcessLock cuFlushGPUDirectRDMAWrites

    cuMemcpyAtoA_v2 cuMemcpyAtoA_v2_ptds cuMemcpyAtoH_v2 cuMemcpyAtoH_v2_ptds cuMemcpyHtoA_v2 cuMemcpyHtoA_v2_ptds
    cuMemcpyAtoHAsync_v2 cuMemcpyAtoHAsync_v2_ptsz cuMemcpyHtoAAsync_v2 cuMemcpyHtoAAsync_v2_ptsz
    cuMemMapArrayAsync cuMemMapArrayAsync_ptsz cuArrayDestroy cuMipmappedArrayDestroy cuSurfObjectDestroy
    cuTexRefSetArray cuTexRefSetMipmappedArray cuTexRefSetFormat cuTexRefSetAddressMode cuTexRefSetFilterMode
    cuTexRefSetFlags cuTexRefDestroy cuSurfRefSetArray

    cuMemAdvise cuMemAdvise_v2 cuMemPrefetchAsync cuMemPrefetchAsync_ptsz cuMemPrefetchAsync_v2
    cuMemPrefetchAsync_v2_ptsz cuMemPrefetchBatchAsync cuMemPrefetchBatchAsync_ptsz cuMemDiscardBatchAsync
    cuMemDiscardBatchAsync_ptsz cuMemDiscardAndPrefetchBatchAsync cuMemDiscardAndPrefetchBatchAsync_ptsz
    cuMulticastUnbind cuLogicalEndpointUnbind cuLogicalEndpointDestroy

    cuGraphicsMapResources cuGraphicsMapResources_ptsz cuGraphicsUnmapResources cuGraphicsUnmapResources_ptsz
    cuGraphicsUnregisterResource cuSignalExternalSemaphoresAsync cuSignalExternalSemaphoresAsync_ptsz
    cuDestroyExternalMemory
}
