//! Failures, and how they reach the user.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::stdout;

/// The outcome of a runtime call.
pub type Result<T = ()> = std::result::Result<T, Error>;

/// Why a call failed. Boxed, so that a `Result` on the hot paths fits in registers.
#[derive(Debug)]
pub struct Error(Box<Failure>);

#[derive(Debug)]
struct Failure {
    /// HPVM's own wording, where it has one for this failure.
    original: Option<String>,
    cause: String,
}

impl Error {
    /// A failure that HPVM's own runtime has no message for.
    #[cold]
    pub(crate) fn new(cause: impl Into<String>) -> Self {
        Self(Box::new(Failure {
            original: None,
            cause: cause.into(),
        }))
    }

    #[cold]
    pub(crate) fn null(what: &str) -> Self {
        Self::new(format!("the {what} is null"))
    }

    /// Keeps `message` as the whole of standard output, and moves the cause to standard error.
    pub(crate) fn worded(mut self, message: impl Into<String>) -> Self {
        self.0.original = Some(message.into());
        self
    }
}

/// Runs the body of the export named `call`. A failure or a panic ends the program.
#[inline(always)]
pub fn guard<T>(call: &str, body: impl FnOnce() -> Result<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => value,
        Ok(Err(error)) => exit(call, error),
        Err(panic) => exit(call, internal_error(&*panic)),
    }
}

#[cold]
fn internal_error(panic: &(dyn Any + Send)) -> Error {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or_else(|| panic.downcast_ref::<&str>().copied());
    Error::new(format!("internal error: {}", message.unwrap_or("panic")))
}

#[cold]
#[inline(never)]
fn exit(call: &str, Error(failure): Error) -> ! {
    static EXITING: AtomicBool = AtomicBool::new(false);

    let cause = format!("{call}: {}", failure.cause);
    let message = failure.original.as_ref().unwrap_or(&cause);
    stdout::print(format!("ERROR: {message}\n"));
    stdout::flush();
    if failure.original.is_some() {
        stdout::note(&cause);
    }
    // Relaxed: the flag guards no data. C allows one call of `exit`, and a second failure may come
    // from another thread or from an exit handler.
    if EXITING.swap(true, Relaxed) {
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(libc::EXIT_FAILURE) }
    }
    // SAFETY: this is the runtime's only call of `exit`, and it holds no lock.
    unsafe { libc::exit(libc::EXIT_FAILURE) }
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command};

    #[test]
    fn a_panic_becomes_the_calls_error() {
        if env::var_os("PANIC_IN_EXPORT").is_some() {
            super::guard::<()>("an_export", || panic!("broken"));
        }
        let mut child = Command::new(env::current_exe().unwrap());
        child.arg("a_panic_becomes").env("PANIC_IN_EXPORT", "1");
        let output = child.output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        let printed = String::from_utf8(output.stdout).unwrap();
        assert!(printed.ends_with("ERROR: an_export: internal error: broken\n"));
    }
}
