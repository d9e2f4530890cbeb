//! The libraries and headers inside this program, and the private folder that they are written to.
//!
//! The folder's name has a digest of its contents, so a file never changes under a running job.

use std::env;
use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{StatVfsMountFlags, statvfs};

use crate::files::staged;

include!(concat!(env!("OUT_DIR"), "/carried.rs"));

/// The library that goes in `LD_PRELOAD`.
pub const PRELOAD: &str = "lib/libulms_preload.so";
/// The HPVM runtime.
pub const HPVM: &str = "lib/libulms_hpvm.so";
/// The folder of headers.
pub const INCLUDE: &str = "include";
/// The folder of pkg-config files.
pub const PKG_CONFIG: &str = "lib/pkgconfig";
/// The folder that puts the simulated driver in the real one's place, as `LD_LIBRARY_PATH`.
pub const SIMULATED_DRIVER: &str = "simulated";

const WRITABLE_BY_OTHERS: u32 = 0o022;
const STICKY: u32 = 0o1000;
const ROOT: u32 = 0;

/// Writes out whatever is missing, and returns the absolute path of the file or folder `name`.
pub fn path(name: &str) -> Result<PathBuf> {
    let mut refusals = String::new();
    for base in bases() {
        match write_under(&base) {
            Ok(folder) => return Ok(folder.join(name)),
            Err(error) => refusals += &format!("\n  {}: {error:#}", base.display()),
        }
    }
    bail!("found no folder for the libraries; set XDG_CACHE_HOME to one of your own{refusals}")
}

fn bases() -> impl Iterator<Item = PathBuf> {
    let named = |variable| env::var_os(variable).map(PathBuf::from);
    [
        named("XDG_CACHE_HOME"),
        named("HOME").map(|home| home.join(".cache")),
        named("TMPDIR"),
    ]
    .into_iter()
    .flatten()
    .chain(["/tmp", "/var/tmp"].map(PathBuf::from))
    .filter(|base| base.is_absolute())
}

fn write_under(base: &Path) -> Result<PathBuf> {
    let folder = private_folder(base)?.join(format!("{}-{DIGEST}", env!("CARGO_PKG_VERSION")));
    for (name, bytes) in FILES {
        write_once(&folder.join(name), bytes).with_context(|| format!("cannot write {name}"))?;
    }
    // Some programs try this name first, and would find the machine's own driver by it.
    match symlink(
        "libcuda.so.1",
        folder.join(SIMULATED_DRIVER).join("libcuda.so"),
    ) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(folder),
    }
}

/// A folder in `base` that no other user can write or swap, and that the loader can load from.
fn private_folder(base: &Path) -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let usable_by = |folder: &fs::Metadata| folder.uid() == user || folder.mode() & STICKY != 0;
    // Checked before anything is made: under sudo, HOME may be someone else's.
    let nearest = base
        .ancestors()
        .find_map(|folder| fs::metadata(folder).ok());
    ensure!(
        nearest.is_some_and(|folder| usable_by(&folder)),
        "it belongs to another user"
    );
    make_folder(base)?;
    let base = base.canonicalize()?;
    // LD_PRELOAD is split at spaces and colons and has `$` tokens; -Wl options are split at commas.
    let special = |byte: &u8| byte.is_ascii_whitespace() || b":;,$".contains(byte);
    ensure!(
        !base.as_os_str().as_bytes().iter().any(special),
        "LD_PRELOAD cannot hold its name"
    );
    ensure!(
        !statvfs(&base)?.f_flag.contains(StatVfsMountFlags::NOEXEC),
        "it is mounted noexec"
    );
    let trusted = [user, ROOT, fs::metadata("/")?.uid()];
    let own_users = fs::read_to_string("/proc/self/uid_map").ok();
    let is_trusted = |owner| {
        trusted.contains(&owner) || own_users.as_ref().is_some_and(|it| is_outsider(owner, it))
    };
    for ancestor in base.ancestors() {
        let found = fs::metadata(ancestor)?;
        let is_closed = found.mode() & WRITABLE_BY_OTHERS == 0 || found.mode() & STICKY != 0;
        ensure!(
            is_closed && is_trusted(found.uid()),
            "others can write to {}",
            ancestor.display()
        );
    }
    let folder = base.join(format!("ulms-{user}"));
    make_folder(&folder)?;
    let found = fs::symlink_metadata(&folder)?;
    let private = found.is_dir() && found.uid() == user && found.mode() & WRITABLE_BY_OTHERS == 0;
    ensure!(private, "{} is not private", folder.display());
    Ok(folder)
}

/// In a rootless container the system's folders show an owner that no user in it can become.
/// Each line of `uid_map` has a first user, that user outside, and a count.
fn is_outsider(owner: u32, uid_map: &str) -> bool {
    uid_map.lines().all(|line| {
        let numbers = Vec::from_iter(line.split_whitespace().map(str::parse::<u64>));
        matches!(numbers[..], [Ok(first), _, Ok(count)] if !(first..first + count).contains(&owner.into()))
    })
}

fn make_folder(path: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn write_once(path: &Path, bytes: &[u8]) -> Result<()> {
    let length = fs::metadata(path).map(|found| found.len()).ok();
    if length == Some(bytes.len() as u64) {
        return Ok(());
    }
    let folder = path.parent().context("it has no folder")?;
    make_folder(folder)?;
    let file = staged(folder, bytes)?;
    // When ranks race, the first copy stays: on NFS, replacing it would break those that mapped it.
    let damaged = length.is_some();
    match if damaged {
        file.persist(path)
    } else {
        file.persist_noclobber(path)
    } {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => {
            Err(failure.error.into())
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::is_outsider;

    #[test]
    fn nobody_is_trusted_only_where_no_user_can_be_nobody() {
        assert!(is_outsider(65534, "         0       1000          1\n"));
        assert!(!is_outsider(65534, "0 0 4294967295\n"));
        assert!(!is_outsider(65534, "0 1000 1\n1 100000 65536\n"));
    }
}
