//! The driver's tables of private functions, which NVIDIA's own libraries ask for by identifier.
//! Calls through them pass us by, and so would overtake relayed ones.

use std::ffi::c_void;

use cuda_sys_shim::cuda::CUuuid;

use super::old_runtime;
use crate::calls::{Call, Real};
use crate::driver::Result;
use crate::relay;

const RUNTIMES: u128 = 0x6bd5fb6c_5bf4_e74a_8987_d93912fd9df9;
/// Those that the runtime and the mathematical libraries use, which queue no work through them.
/// Profilers, OptiX and the video codecs ask for others.
const HARMLESS: &[u128] = &[
    RUNTIMES,
    0x1734dc26_800d_4745_8726_c0f1e7dd8bca,
    0x195bcbf4_d67d_024a_acc5_1d29cea631ae,
    0x21318c60_9714_3248_8ca6_41ff7324c8f2,
    0x263e8860_7cd2_6143_92f6_bbd5006dfa7e,
    0x42d85a81_23f6_cb47_8298_f6e78a3aecdc,
    0x69a28e9f_2449_8b47_b030_c5da330ea4e9,
    0x6e163fbe_b958_444d_835c_e182aff1991e,
    0xa094798c_2e74_2e74_93f2_0800200c0a66,
    0xc693336e_1121_df11_a8c3_68f355d89593,
    0xd4082055_bde6_704b_8d34_ba123c66e1f2,
    0xf8cff951_2146_8b4e_b9e2_fb469e7c0dd9,
];

/// # Safety
/// The arguments are those of a `cuGetExportTable` call.
pub unsafe fn get(call: &Call<impl Real>, table: *mut *const c_void, id: *const CUuuid) -> Result {
    call.forward()?;
    // SAFETY: the driver has just read the identifier and written the table's address.
    let (id, table) = unsafe { (u128::from_be_bytes(id.cast::<[u8; 16]>().read()), *table) };
    if id == RUNTIMES {
        // SAFETY: it is that table.
        unsafe { old_runtime::note_table(table as _) };
    } else if !HARMLESS.contains(&id) {
        relay::forbid_unless_forced(format_args!(
            "a library uses private functions of the driver's (table {id:032x})"
        ));
        // The program learns of a failed call from one that queues work or waits for it.
        let _ = relay::catch_up();
    }
    Ok(())
}
