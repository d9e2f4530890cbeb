//! The bytes that a cuBLAS matrix product reads and writes, from its arguments.
//!
//! Every form begins `handle, transa, transb, m, n, k, alpha`. Then come A, B, `beta` and C. Each
//! matrix is its address, its type in the `Ex` forms, its leading dimension, and its stride in the
//! batched forms, which put the count after C.

use std::ops::Range;

use crate::batches::{self, Batch};

/// `CUBLAS_OP_N`.
const NOT_TRANSPOSED: i32 = 0;

#[derive(Clone, Copy)]
pub enum Element {
    Bytes(u64),
    /// By a `cudaDataType` after each address.
    Named,
}

#[derive(Clone, Copy)]
pub struct Layout {
    element: Element,
    is_strided: bool,
}

struct Matrix {
    address: u64,
    element_bytes: u64,
    leading: u64,
    stride: i64,
}

impl Layout {
    pub const fn plain(element: Element) -> Self {
        Self {
            element,
            is_strided: false,
        }
    }

    pub const fn strided(element: Element) -> Self {
        Self {
            element,
            is_strided: true,
        }
    }

    /// A, B and C as batches. `None` as for [`Layout::operands`].
    pub fn batches(self, arguments: &[u64]) -> Option<[Batch; 4]> {
        let (matrices, count) = self.matrices(arguments.get(7..)?)?;
        let [a, b, c] = matrices.map(|it| batch(it.address, it.stride, it.element_bytes, count));
        Some([a, b, c, batches::NONE])
    }

    /// A, B and C. `None` for arguments that cuBLAS would refuse, or of a type unknown here.
    pub fn operands(self, arguments: &[u64]) -> Option<[Range<u64>; 3]> {
        let (&[_, transa, transb, m, n, k, _], rest) = arguments.split_first_chunk()?;
        let (m, n, k) = (count(m)?, count(n)?, count(k)?);
        let ([a, b, c], batch) = self.matrices(rest)?;
        let stored = |operation: u64, rows, columns| match operation as i32 {
            NOT_TRANSPOSED => (rows, columns),
            _ => (columns, rows),
        };
        Some([
            a.range(stored(transa, m, k), batch)?,
            b.range(stored(transb, k, n), batch)?,
            c.range((m, n), batch)?,
        ])
    }

    /// The three matrices and the count, from the arguments after `alpha`.
    fn matrices(self, rest: &[u64]) -> Option<([Matrix; 3], u64)> {
        let rest = &mut rest.iter().copied();
        let (a, b) = (self.matrix(rest)?, self.matrix(rest)?);
        let _beta = rest.next();
        let c = self.matrix(rest)?;
        let batch = if self.is_strided {
            count(rest.next()?)?
        } else {
            1
        };
        Some(([a, b, c], batch))
    }

    fn matrix(self, arguments: &mut impl Iterator<Item = u64>) -> Option<Matrix> {
        Some(Matrix {
            address: arguments.next()?,
            element_bytes: match self.element {
                Element::Bytes(bytes) => bytes,
                Element::Named => bytes_of_type(arguments.next()? as i32)?,
            },
            leading: count(arguments.next()?)?,
            stride: if self.is_strided {
                arguments.next()? as i64
            } else {
                0
            },
        })
    }
}

impl Matrix {
    /// Columns are contiguous, and `leading` elements apart. A stride may be negative.
    fn range(&self, (rows, columns): (u64, u64), batch: u64) -> Option<Range<u64>> {
        if rows == 0 || columns == 0 || batch == 0 {
            return Some(0..0);
        }
        let elements = i128::from((columns - 1) * self.leading + rows);
        let last_matrix = i128::from(self.stride) * i128::from(batch - 1);
        let at = |element: i128| {
            u64::try_from(i128::from(self.address) + element * i128::from(self.element_bytes)).ok()
        };
        Some(at(last_matrix.min(0))?..at(last_matrix.max(0) + elements)?)
    }
}

pub fn batch(first: u64, stride: i64, element_bytes: u64, count: u64) -> Batch {
    Batch {
        first,
        step_bytes: stride.saturating_mul(element_bytes as i64),
        count,
    }
}

/// An `int` argument that must not be negative. The upper half of its word is undefined.
pub fn count(argument: u64) -> Option<u64> {
    u64::try_from(argument as i32).ok()
}

/// The `cudaDataType` values of `library_types.h` that GEMMs take.
pub fn bytes_of_type(data_type: i32) -> Option<u64> {
    Some(match data_type {
        // R_8I, R_8U, R_8F_E4M3, R_8F_E5M2
        3 | 8 | 28 | 29 => 1,
        // R_16F, C_8I, R_16BF
        2 | 7 | 14 => 2,
        // R_32F, R_32I
        0 | 10 => 4,
        // R_64F, C_32F
        1 | 4 => 8,
        // C_64F
        5 => 16,
        _ => return None,
    })
}
