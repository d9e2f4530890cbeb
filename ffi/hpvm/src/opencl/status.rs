//! OpenCL's status codes as errors.

use cuda_sys_shim::opencl::{cl_int, status_name};
use opencl3::error_codes::{ClError, DLOPEN_RUNTIME_LOAD_FAILED};

use crate::{Error, Result};

/// The outcome of work whose caller knows best what to call a failure.
pub(super) type Status<T = ()> = std::result::Result<T, ClError>;

pub(super) trait OrFail<T> {
    /// `failure` is the wording of HPVM's own runtime for this step.
    fn or_fail(self, failure: &str) -> Result<T>;
}

impl<T, E: Into<ClError>> OrFail<T> for std::result::Result<T, E> {
    #[inline]
    fn or_fail(self, failure: &str) -> Result<T> {
        self.map_err(|code| error(failure, code.into().0))
    }
}

#[cold]
pub(super) fn error(failure: &str, code: cl_int) -> Error {
    let name = status_name(code).unwrap_or("Unknown OpenCL error");
    let cause = match code {
        DLOPEN_RUNTIME_LOAD_FAILED => "cannot load libOpenCL.so.1: install OpenCL".into(),
        _ => format!("OpenCL returned {code} ({name})"),
    };
    Error::new(cause).worded(format!("{failure}\nErrorCode: {name}"))
}
