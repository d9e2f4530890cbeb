//! Named memory that a process keeps open for others of its user to find.
//!
//! A reader finds it under `/proc/PID/fd`, so the kernel decides who may look, nobody can take the
//! name first, and nothing outlives the process.

use std::ffi::{CStr, c_void};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};

/// A mapping of `contents` that is never removed.
pub fn publish(name: &CStr, contents: &[u8]) -> Option<NonNull<c_void>> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string. The raw call needs no particular version of glibc.
    let descriptor = unsafe { libc::syscall(libc::SYS_memfd_create, name.as_ptr(), flags) };
    // SAFETY: the descriptor was just opened, and nothing else owns it.
    let first = (descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor as i32) })?;
    // A clone is numbered from 3, so it cannot stand in for a standard stream that was closed.
    let mut file = first.try_clone().ok()?;
    drop(first);
    file.write_all(contents).ok()?;
    // SAFETY: the descriptor is open. If this fails, `cannot_shrink` tells.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) };
    let start = map(&file, contents.len())?;
    std::mem::forget(file);
    Some(start)
}

/// If so, no access to a mapping of it can raise SIGBUS.
pub fn cannot_shrink(file: &File) -> bool {
    // SAFETY: the descriptor is open.
    let seals = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) };
    seals >= 0 && seals & libc::F_SEAL_SHRINK != 0
}

/// A shared, writable and page-aligned mapping.
pub fn map(file: &File, bytes: usize) -> Option<NonNull<c_void>> {
    let (access, descriptor) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
    // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
    let start = unsafe {
        libc::mmap(
            ptr::null_mut(),
            bytes,
            access,
            libc::MAP_SHARED,
            descriptor,
            0,
        )
    };
    NonNull::new(start).filter(|_| start != libc::MAP_FAILED)
}

pub fn leads_to(link: &Path, name: &CStr) -> bool {
    let wanted = [b"/memfd:", name.to_bytes(), b" (deleted)"].concat();
    fs::read_link(link).is_ok_and(|it| it.as_os_str().as_bytes() == wanted)
}

/// The links by which process `pid` has memory of that name open.
pub fn links(pid: u32, name: &CStr) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten();
    (entries.filter_map(|entry| Some(entry.ok()?.path()))).filter(move |link| leads_to(link, name))
}

pub fn is_the_users(metadata: &fs::Metadata) -> bool {
    // SAFETY: `geteuid` has no preconditions.
    metadata.uid() == unsafe { libc::geteuid() }
}

/// The ids of this user's processes.
pub fn users_processes() -> std::io::Result<impl Iterator<Item = u32>> {
    Ok(fs::read_dir("/proc")?.flatten().filter_map(|entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        is_the_users(&entry.metadata().ok()?).then_some(pid)
    }))
}

/// The id that a process has for itself, which differs from ours for it if it is in a container.
pub fn own_view_of(pid: u32) -> u32 {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| {
            line.strip_prefix("NSpid:")?
                .split_whitespace()
                .last()?
                .parse()
                .ok()
        })
        .unwrap_or(pid)
}
