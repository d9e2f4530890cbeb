//! Where a cuBLAS call's arguments describe strided batches.

use std::ffi::{CStr, c_void};

use super::gemm::{Layout, batch, bytes_of_type, count};
use crate::batches::{self, Batch};

/// `cublasLtMatrixLayoutGetAttribute`, and three of its attributes.
pub type GetAttribute = unsafe extern "C" fn(u64, u32, *mut c_void, usize, *mut usize) -> i32;
pub const GET_ATTRIBUTE: &CStr = c"cublasLtMatrixLayoutGetAttribute";
const TYPE: u32 = 0;
const BATCH_COUNT: u32 = 5;
const STRIDED_BATCH_OFFSET: u32 = 6;

#[derive(Clone, Copy)]
pub enum Operands {
    Unknown,
    Gemm(Layout),
    /// A strided batch of matrix-vector products, with the bytes of an input's and an output's element.
    Gemv(u64, u64),
    /// `cublasLtMatmul`, which has a layout object after each address.
    Described,
}

impl Operands {
    /// # Safety
    /// `arguments` are those of a call of this kind, and `get_attribute` is its library's.
    pub unsafe fn batches(
        self,
        arguments: &[u64],
        get_attribute: impl FnOnce() -> Option<GetAttribute>,
    ) -> Option<[Batch; 4]> {
        match self {
            Self::Unknown => None,
            Self::Gemm(layout) => layout.batches(arguments),
            Self::Gemv(input_bytes, output_bytes) => {
                let &[
                    _,
                    _,
                    _,
                    _,
                    _,
                    a,
                    _,
                    a_stride,
                    x,
                    _,
                    x_stride,
                    _,
                    y,
                    _,
                    y_stride,
                    all,
                ] = arguments.first_chunk()?;
                let all = count(all)?;
                Some([
                    batch(a, a_stride as i64, input_bytes, all),
                    batch(x, x_stride as i64, input_bytes, all),
                    batch(y, y_stride as i64, output_bytes, all),
                    batches::NONE,
                ])
            }
            Self::Described => {
                let get_attribute = get_attribute()?;
                let described = |index: usize| {
                    let layout = Some(arguments[index + 1]).filter(|&layout| layout != 0)?;
                    let get = |attribute, bytes| {
                        let (mut value, mut written) = (0_u64, 0);
                        let output = (&raw mut value).cast();
                        // SAFETY: the caller's; no attribute asked for is wider than `value`.
                        let status = unsafe {
                            get_attribute(layout, attribute, output, bytes, &mut written)
                        };
                        (status == 0).then_some(value)
                    };
                    let all = count(get(BATCH_COUNT, 4)?).filter(|&all| all > 1)?;
                    let element_bytes = bytes_of_type(get(TYPE, 4)? as i32)?;
                    let stride = get(STRIDED_BATCH_OFFSET, 8)? as i64;
                    Some(batch(arguments[index], stride, element_bytes, all))
                };
                Some([3, 5, 8, 10].map(|index| described(index).unwrap_or(batches::NONE)))
            }
        }
    }
}
