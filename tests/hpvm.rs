//! `ulms hpvm`. `scripts/hpvm-llvm9` checks that the installed module links and runs.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

fn hpvm(action: &str, build: &Path) -> Output {
    let mut ulms = Command::new(env!("CARGO_BIN_EXE_ulms"));
    ulms.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    ulms.args(["hpvm", action]).arg(build).output().unwrap()
}

#[test]
fn the_original_module_is_never_lost() {
    let build = tempfile::Builder::new()
        .prefix("my \"é\"")
        .tempdir()
        .unwrap();
    let folder = build.path().join("tools/hpvm/projects/hpvm-rt");
    let module = folder.join("hpvm-rt.bc");
    fs::create_dir_all(&folder).unwrap();
    let after = |action| {
        let output = hpvm(action, build.path());
        assert!(output.status.success(), "{output:?}");
        fs::read_to_string(&module).unwrap()
    };

    fs::write(&module, "first build").unwrap();
    let installed = after("install");
    assert!(installed.contains(r"/my \22\C3\A9\22"));
    assert!(!installed.contains("[16 x i8]* @ulms.installed"));
    assert_eq!(after("install"), installed);
    assert_eq!(after("uninstall"), "first build");
    assert_eq!(after("uninstall"), "first build");
    let library = fs::read(folder.join("libulms_hpvm.so")).unwrap();
    assert!(library.starts_with(b"\x7fELF"));

    after("install");
    fs::write(&module, "second build").unwrap();
    assert_eq!(after("uninstall"), "second build");
    after("install");
    fs::remove_file(&module).unwrap();
    after("install");
    assert_eq!(after("uninstall"), "second build");
}

#[test]
fn a_directory_that_is_no_build_is_left_alone() {
    let empty = tempfile::tempdir().unwrap();
    for action in ["install", "uninstall"] {
        let output = hpvm(action, empty.path());
        assert_eq!(output.status.code(), Some(1));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains("it has no tools/hpvm/projects/hpvm-rt/hpvm-rt.bc"));
    }
    assert_eq!(fs::read_dir(empty.path()).unwrap().count(), 0);
}
