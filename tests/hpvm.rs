//! `ulms hpvm`. `scripts/hpvm-llvm9` checks that the installed module links and runs.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::UNIX_EPOCH;

fn hpvm(action: &str, build: &Path) -> Output {
    let mut ulms = Command::new(env!("CARGO_BIN_EXE_ulms"));
    ulms.env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    ulms.args(["hpvm", action]).arg(build).output().unwrap()
}

/// Makes the runtime's folder in `build`, and returns the module's path.
fn module_in(build: &Path) -> PathBuf {
    let folder = build.join("tools/hpvm/projects/hpvm-rt");
    fs::create_dir_all(&folder).unwrap();
    folder.join("hpvm-rt.bc")
}

#[test]
fn the_original_module_is_never_lost() {
    let build = tempfile::Builder::new()
        .prefix("my \"é\"")
        .tempdir()
        .unwrap();
    let module = module_in(build.path());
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
    let library = fs::read(module.with_file_name("libulms_hpvm.so")).unwrap();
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

#[test]
fn the_restored_module_is_no_older_than_the_programs() {
    let build = tempfile::tempdir().unwrap();
    let module = module_in(build.path());
    let original = File::create(&module).unwrap();
    original.set_modified(UNIX_EPOCH).unwrap();
    (original.set_permissions(Permissions::from_mode(0o664))).unwrap();
    assert!(hpvm("install", build.path()).status.success());
    let program = File::create(build.path().join("program")).unwrap();
    assert!(hpvm("uninstall", build.path()).status.success());
    let [restored, program] = [module.metadata(), program.metadata()].map(Result::unwrap);
    assert!(restored.modified().unwrap() >= program.modified().unwrap());
    assert_eq!(restored.permissions().mode() & 0o777, 0o664);
    assert!(!module.with_extension("bc.original").exists());
}

/// Has rustc write a module of the `form` that defines `names`. It also has one function that is
/// private and one string, both with the runtime's prefix.
fn compile(form: &str, names: &[&str], module: &Path) {
    let mut source = String::from("#[inline(never)] fn llvm_hpvm_helper() {}\n");
    for name in names {
        source += &format!(
            "#[no_mangle] pub fn {name}() -> &'static str {{ llvm_hpvm_helper(); \"llvm_hpvm_text\" }}\n"
        );
    }
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("runtime.rs"), source).unwrap();
    let mut rustc = Command::new("rustc");
    rustc.arg(scratch.path().join("runtime.rs"));
    rustc.args(["--crate-type=lib", "--emit", form, "-o"]);
    assert!(rustc.arg(module).status().unwrap().success());
}

/// The message of an installation that fails, and leaves the folder as it was.
fn refusal(build: &Path) -> String {
    let files = || {
        let entries = fs::read_dir(module_in(build).parent().unwrap()).unwrap();
        let paths = entries.map(|entry| entry.unwrap().path());
        BTreeMap::from_iter(paths.map(|path| (path.clone(), fs::read(path).unwrap())))
    };
    let before = files();
    let output = hpvm("install", build);
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert!(files() == before);
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_module_with_functions_that_we_lack_is_refused() {
    let known = ["llvm_hpvm_track_mem", "llvm_hpvm_ocl_wait", "other"];
    let newer = [&known[..], &["llvm_hpvm_track_mem_2", "llvm_hpvm_ocl"]].concat();
    let expected = "this runtime lacks: llvm_hpvm_ocl, llvm_hpvm_track_mem_2. ";
    for form in ["llvm-bc", "llvm-ir"] {
        let build = tempfile::tempdir().unwrap();
        let module = module_in(build.path());
        compile(form, &newer, &module);
        assert!(refusal(build.path()).contains(expected));

        compile(form, &known, &module);
        assert!(hpvm("install", build.path()).status.success());
        // As an installation that made no check would have left it.
        compile(form, &newer, &module.with_extension("bc.original"));
        assert!(refusal(build.path()).contains(expected));
    }
}

#[test]
fn bitcode_that_is_cut_short_is_refused() {
    let build = tempfile::tempdir().unwrap();
    let module = module_in(build.path());
    compile("llvm-bc", &["llvm_hpvm_track_mem"], &module);
    let whole = fs::read(&module).unwrap();
    for length in [4, 5, whole.len() / 2] {
        fs::write(&module, &whole[..length]).unwrap();
        assert!(refusal(build.path()).contains("cannot list the functions of"));
    }
}
