//! Where an exporter listens.
//!
//! An abstract name reaches processes that share its network, and a file in `/dev/shm` those that
//! share its IPC namespace. Containers may share either, so it has both.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

/// Random.
pub type Name = [u64; 2];

const FOLDER: &str = "/dev/shm";
const PREFIX: &str = "ulms-export-";
/// A younger file may belong to a process that is about to listen.
const STALE_AFTER: Duration = Duration::from_secs(60);

static OWN_FILE: OnceLock<PathBuf> = OnceLock::new();

fn abstract_address([high, low]: Name) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("ulms-{high:016x}{low:016x}"))
}

fn path([high, low]: Name) -> PathBuf {
    Path::new(FOLDER).join(format!("{PREFIX}{high:016x}{low:016x}"))
}

/// At least one. Call it once.
pub fn listen(name: Name) -> io::Result<Vec<UnixListener>> {
    let unnamed = UnixListener::bind_addr(&abstract_address(name)?)?;
    remove_stale_files();
    let in_file = UnixListener::bind(path(name)).inspect(|_| _ = OWN_FILE.set(path(name)));
    Ok([unnamed].into_iter().chain(in_file).collect())
}

pub fn connect(name: Name) -> io::Result<UnixStream> {
    let unnamed = UnixStream::connect_addr(&abstract_address(name)?);
    unnamed
        .or_else(|_| UnixStream::connect(path(name)))
        .map_err(|error| {
            let cause = "it has ended, or shares neither a network nor /dev/shm with this one";
            io::Error::new(error.kind(), cause)
        })
}

/// For the end of the process.
pub fn remove_own_file() {
    OWN_FILE.get().map(std::fs::remove_file);
}

/// A process that is killed leaves its file behind.
fn remove_stale_files() {
    let is_stale = |entry: &std::fs::DirEntry| {
        let is_old_socket_of_ours = |file: std::fs::Metadata| {
            let age = file.modified().ok().and_then(|at| at.elapsed().ok());
            file.file_type().is_socket()
                && file.uid() == rustix::process::geteuid().as_raw()
                && age > Some(STALE_AFTER)
        };
        entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(is_old_socket_of_ours)
            && has_no_listener(&entry.path())
    };
    let entries = std::fs::read_dir(FOLDER).into_iter().flatten().flatten();
    (entries.filter(is_stale)).for_each(|entry| _ = std::fs::remove_file(entry.path()));
}

/// A datagram never waits for a listener, and is refused in another way if there is one.
fn has_no_listener(path: &Path) -> bool {
    let asked = std::os::unix::net::UnixDatagram::unbound().and_then(|it| it.connect(path));
    asked.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}
