//! Names of output files, in which `%p` is the process id and `%%` is a percent sign.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// Where launchers put a process's rank and the number of ranks: torchrun, Open MPI, MPICH, Slurm.
/// Both must be set, since `RANK` alone could be any script's own variable.
const RANK_VARIABLES: [[&str; 2]; 4] = [
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_NTASKS"],
];

/// The file that `pattern` names for the calling process. So that ranks do not overwrite each
/// other, a name without `%p`, such as `job.trace`, becomes `job.rank1.trace` for rank 1.
pub fn expand_path(pattern: &Path) -> PathBuf {
    let number = |name| std::env::var(name).ok()?.trim().parse::<u32>().ok();
    let rank = RANK_VARIABLES
        .into_iter()
        .find_map(|[rank, ranks]| number(ranks).and(number(rank)));
    expand_for_rank(pattern, rank.unwrap_or(0))
}

fn expand_for_rank(pattern: &Path, rank: u32) -> PathBuf {
    let (path, has_pid) = substitute(pattern);
    let is_special = || path.starts_with("/dev") && !path.starts_with("/dev/shm") || path.is_dir();
    if rank == 0 || has_pid || is_special() {
        return path;
    }
    let mut extension = OsString::from(format!("rank{rank}"));
    extension.extend(path.extension().iter().flat_map(|old| [".".as_ref(), *old]));
    path.with_extension(extension)
}

/// Also says whether there was a `%p`.
fn substitute(pattern: &Path) -> (PathBuf, bool) {
    let mut rest = pattern.as_os_str().as_bytes();
    let (mut path, mut has_pid) = (Vec::new(), false);
    loop {
        rest = match rest {
            [] => return (OsString::from_vec(path).into(), has_pid),
            [b'%', b'p', tail @ ..] => {
                has_pid = true;
                path.extend(std::process::id().to_string().bytes());
                tail
            }
            [b'%', byte @ b'%', tail @ ..] | [byte, tail @ ..] => {
                path.push(*byte);
                tail
            }
        };
    }
}

/// Puts a relative `pattern` under `folder`, whose own percent signs stay literal.
pub fn anchor_path(folder: &Path, pattern: &Path) -> PathBuf {
    let parts: Vec<_> = folder
        .as_os_str()
        .as_bytes()
        .split(|&byte| byte == b'%')
        .collect();
    PathBuf::from(OsString::from_vec(parts.join(&b"%%"[..]))).join(pattern)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_files_of_their_own() {
        let with_pid = format!("{}.json", std::process::id());
        for (pattern, rank, expected) in [
            ("job.trace", 0, "job.trace"),
            ("out/job.trace", 3, "out/job.rank3.trace"),
            ("job", 1, "job.rank1"),
            ("%p.json", 1, &with_pid),
            ("/dev/stdout", 1, "/dev/stdout"),
        ] {
            assert_eq!(
                expand_for_rank(Path::new(pattern), rank),
                Path::new(expected)
            );
        }
    }

    #[test]
    fn only_the_pattern_is_expanded() {
        let pattern = anchor_path(Path::new("/100%pure"), Path::new("50%-%%p-%p%"));
        let expected = format!("/100%pure/50%-%p-{}%", std::process::id());
        assert_eq!(expand_path(&pattern), Path::new(&expected));
    }
}
