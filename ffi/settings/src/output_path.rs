//! Names of output files, in which `%p` is the process id and `%%` is a percent sign.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// The file that `pattern` names for the calling process.
pub fn expand_path(pattern: &Path) -> PathBuf {
    let mut rest = pattern.as_os_str().as_bytes();
    let mut path = Vec::new();
    loop {
        rest = match rest {
            [] => return OsString::from_vec(path).into(),
            [b'%', b'p', tail @ ..] => {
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
    fn only_the_pattern_is_expanded() {
        let pattern = anchor_path(Path::new("/100%pure"), Path::new("50%-%%p-%p%"));
        let expected = format!("/100%pure/50%-%p-{}%", std::process::id());
        assert_eq!(expand_path(&pattern), Path::new(&expected));
    }
}
