//! A card that several processes share. Each keeps a locked file that says how much it uses.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub struct SharedCard {
    folder: PathBuf,
    own_path: PathBuf,
    own: File,
}

/// False if another process has it. A lock ends with its process, however that ends.
fn lock(file: &File, kind: i32) -> bool {
    // SAFETY: the descriptor is open.
    unsafe { libc::flock(file.as_raw_fd(), kind | libc::LOCK_NB) == 0 }
}

impl SharedCard {
    pub fn join(cards: &Path, device: usize) -> io::Result<Self> {
        let folder = cards.join(device.to_string());
        fs::create_dir_all(&folder)?;
        let own_path = folder.join(std::process::id().to_string());
        let own = File::create(&own_path)?;
        // Another process may be looking at it.
        while !lock(&own, libc::LOCK_EX) {
            std::thread::yield_now();
        }
        Ok(Self {
            folder,
            own_path,
            own,
        })
    }

    pub fn publish(&self, used: u64) {
        // Nothing can be done about a full disk here, and the test then fails.
        let _ = self.own.write_all_at(&used.to_ne_bytes(), 0);
    }

    pub fn used_by_others(&self) -> u64 {
        let used = |path: PathBuf| {
            let (file, mut bytes) = (File::open(path).ok()?, [0; 8]);
            let is_alive = !lock(&file, libc::LOCK_SH);
            file.read_exact_at(&mut bytes, 0).ok()?;
            is_alive.then_some(u64::from_ne_bytes(bytes))
        };
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let others = entries
            .map(|it| it.path())
            .filter(|it| *it != self.own_path);
        others.filter_map(used).sum()
    }
}
