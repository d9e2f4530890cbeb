//! A driver call that has been caught and not yet made.

use cuda_sys_shim::cuda::*;

use crate::driver::{Result, Stream};

/// The call that the program made, ready to be passed on.
pub struct Call<F> {
    real: F,
    default_stream: Stream,
}

impl<F: Fn() -> CUresult> Call<F> {
    #[inline]
    pub fn new(real: F, default_stream: Stream) -> Self {
        Self {
            real,
            default_stream,
        }
    }

    /// Passes the call to the driver as it came.
    #[inline]
    pub fn forward(&self) -> Result {
        (self.real)().check()
    }

    /// The stream that this variant of the function means by `stream`.
    #[inline]
    pub fn stream(&self, stream: CUstream) -> Stream {
        if stream.is_null() {
            self.default_stream
        } else {
            Stream(stream)
        }
    }

    /// The call as a function, for code that must do something around it.
    #[inline]
    pub fn real(&self) -> &F {
        &self.real
    }
}

/// Names the kind of closure that a [`Call`] holds.
pub trait Real: Fn() -> CUresult {}
impl<F: Fn() -> CUresult> Real for F {}
