//! Output through C's `stdout`, so that it stays in order with the program's own `printf`.

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
}

/// Writes `text` in one piece, whatever other threads are printing.
pub(crate) fn print(text: impl AsRef<[u8]>) {
    let text = text.as_ref();
    // SAFETY: the pointer and length come from one slice, and `stdout` is libc's open stream.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stdout) };
}

pub(crate) fn flush() {
    // SAFETY: `stdout` is libc's open stream.
    unsafe { libc::fflush(stdout) };
}

/// Writes a line on standard error. Unlike `eprintln!`, it cannot panic.
pub(crate) fn note(line: &str) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
