//! Writing out the libraries that the command carries.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{ULMS, succeed, ulms};

const IS_PRELOADED: [&str; 5] = ["run", "grep", "-q", "libulms_preload", "/proc/self/maps"];

fn private_folder() -> TempDir {
    tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
        .unwrap()
}

fn preload_with_cache(cache: &Path, home: &TempDir) -> PathBuf {
    succeed(
        ulms(&["path", "preload"])
            .env("XDG_CACHE_HOME", cache)
            .env("HOME", home.path()),
    )
    .into()
}

#[test]
fn many_ranks_start_at_once_on_an_empty_cache() {
    let cache = private_folder();
    let start = |_| {
        ulms(&IS_PRELOADED)
            .env("XDG_CACHE_HOME", cache.path())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    for rank in (0..8).map(start).collect::<Vec<_>>() {
        let output = rank.wait_with_output().unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{output:?}"
        );
    }
    let library = preload_with_cache(cache.path(), &cache);
    let mut names = fs::read_dir(library.parent().unwrap())
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    assert!(names.all(|name| !name.to_string_lossy().starts_with(".tmp")));
}

#[test]
fn it_works_from_a_home_with_spaces_and_colons() {
    let folder = private_folder();
    let home = folder.path().join("my home: here");
    fs::create_dir(&home).unwrap();
    let installed = home.join("ulms");
    // Not `fs::copy`: another test's fork would inherit the open file, which could then not run.
    succeed(Command::new("cp").arg(ULMS).arg(&installed));
    let mut command = Command::new(installed);
    succeed(
        command
            .args(IS_PRELOADED)
            .env_remove("XDG_CACHE_HOME")
            .env("HOME", home)
            .env("TMPDIR", folder.path()),
    );
}

#[test]
fn a_folder_that_others_could_change_is_passed_over() {
    let (cache, home) = (private_folder(), private_folder());
    let is_used = || {
        preload_with_cache(cache.path(), &home).starts_with(cache.path().canonicalize().unwrap())
    };
    assert!(is_used());
    let own = fs::read_dir(&cache)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    for folder in [&own, cache.path()] {
        fs::set_permissions(folder, Permissions::from_mode(0o777)).unwrap();
        assert!(!is_used());
        fs::set_permissions(folder, Permissions::from_mode(0o700)).unwrap();
    }
    let moved = cache.path().join("moved");
    fs::rename(&own, &moved).unwrap();
    symlink(moved, own).unwrap();
    assert!(!is_used());
}

#[test]
fn a_folder_inside_another_users_is_passed_over() {
    let (outer, home) = (private_folder(), private_folder());
    let cache = outer.path().canonicalize().unwrap().join("cache");
    assert!(preload_with_cache(&cache, &home).starts_with(&cache));
    // Only root can give a folder away.
    if chown(&outer, Some(54321), None).is_ok() {
        assert!(!preload_with_cache(&cache, &home).starts_with(&cache));
    }
}

#[test]
fn a_truncated_library_is_written_again() {
    let cache = private_folder();
    let library = preload_with_cache(cache.path(), &cache);
    let whole = fs::read(&library).unwrap();
    fs::write(&library, &whole[..100]).unwrap();
    assert!(fs::read(preload_with_cache(cache.path(), &cache)).unwrap() == whole);
}

#[test]
fn pkg_config_gives_flags_that_build_a_running_program() {
    let folder = private_folder();
    let source = "#include <hpvm-rt.h>\nint main(void) { void (*volatile used)() = (void (*)())llvm_hpvm_track_mem; return !used; }";
    fs::write(folder.path().join("app.c"), source).unwrap();
    let mut build = Command::new("sh");
    build.args([
        "-c",
        "pkg-config --exists ulms && cc app.c $(pkg-config --cflags --libs ulms-hpvm) && ./a.out",
    ]);
    succeed(
        build
            .current_dir(&folder)
            .env_remove("LD_LIBRARY_PATH")
            .env(
                "PKG_CONFIG_PATH",
                succeed(&mut ulms(&["path", "pkgconfig"])),
            ),
    );
}
