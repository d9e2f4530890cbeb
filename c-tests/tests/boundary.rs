//! What C sees of the two libraries: their symbols, their headers, and never a panic.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use ulms_c_tests::{preload_library, repository, shared_library};

fn exports(library: &Path) -> String {
    let mut nm = Command::new("nm");
    nm.args(["--dynamic", "--defined-only", "--format=just-symbols"]);
    let output = nm.arg(library).env("LC_ALL", "C").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn exports_equal(list: &str, library: &Path) {
    let path = repository().join("c-tests/boundary").join(list);
    let exported = exports(library);
    if env::var_os("UPDATE_INTERFACE").is_some() {
        fs::write(&path, &exported).unwrap();
    }
    let listed = fs::read_to_string(&path).unwrap();
    let only_in = |names: &str, others: &str| -> Vec<String> {
        let is_missing = |name: &&str| !others.lines().any(|other| other == *name);
        names.lines().filter(is_missing).map(String::from).collect()
    };
    let (added, removed) = (only_in(&exported, &listed), only_in(&listed, &exported));
    assert!(
        added.is_empty() && removed.is_empty(),
        "added {added:?}, removed {removed:?}: if that is meant, run this test with UPDATE_INTERFACE=1"
    );
}

#[test]
fn the_preload_library_exports_its_list() {
    exports_equal("preload-exports.txt", &preload_library());
}

/// A function that the library does not export passes the relay by. These are parts of the names of
/// those that may: they queue no work, wait for none, and change nothing that a relayed call uses.
const UNORDERED: &str = "Get Create Import Export Enumerate Encode Register Coredump Logs cuLink cuGraph \
    cuUserObject cuDev cuTensorMap cuParamSet cuCtxAttach cuCtxFromGreenCtx Current cuCheckpoint cuFuncIsLoaded \
    cuFuncSetBlockShape cuStreamIsCapturing Capture cuMulticastAddDevice cuLogicalEndpoint cuMemSetMemPool \
    cuDestroyExternalSemaphore cuTexRefSetBorderColor cuTexRefSetMaxAnisotropy cuTexRefSetMipmap";

#[test]
fn every_function_of_the_driver_is_kept_in_order_or_needs_none() {
    let all = fs::read_to_string(repository().join("cuda-sys-shim/src/generated/functions.txt"));
    let (all, exported) = (all.unwrap(), exports(&preload_library()));
    let has = |list: &str, name: &str| list.lines().any(|it| it == name);
    // The first versions of these take 32-bit addresses, and no 64-bit program has them.
    let is_obsolete = |name: &str| {
        (name.starts_with("cuMem") || name.starts_with("cuTexRefSetAddress"))
            && has(&all, &format!("{name}_v2"))
            || name == "cuTexRefSetAddress2D_v2"
    };
    let is_unordered = |name: &str| UNORDERED.split(' ').any(|part| name.contains(part));
    let others = all.lines().filter(|it| !has(&exported, it));
    let unknown = Vec::from_iter(others.filter(|it| !is_obsolete(it) && !is_unordered(it)));
    assert!(
        all.lines().count() > 600 && unknown.is_empty(),
        "{unknown:?}"
    );
}

#[test]
fn the_hpvm_library_exports_its_list() {
    exports_equal("hpvm-exports.txt", &shared_library("libulms_hpvm.so"));
}

#[test]
fn each_header_compiles_alone_and_twice_as_c_and_as_cpp() {
    let files = fs::read_dir(repository().join("ffi/include")).unwrap();
    let paths = files.map(|file| file.unwrap().path());
    let headers: Vec<_> = paths
        .filter(|path| path.extension() == Some("h".as_ref()))
        .collect();
    assert!(!headers.is_empty());
    for header in headers {
        for (language, standard) in [("c", "-std=c99"), ("c++", "-std=c++11")] {
            let mut cc = Command::new("cc");
            cc.args([
                "-fsyntax-only",
                "-Wall",
                "-Wextra",
                "-Werror",
                "-pedantic",
                standard,
            ]);
            cc.arg("-include").arg(&header).arg("-include").arg(&header);
            let output = cc.args(["-x", language, "/dev/null"]).output().unwrap();
            assert!(
                output.status.success(),
                "{cc:?}\n{}",
                String::from_utf8_lossy(&output.stderr)
            );
        }
    }
}

/// Only debug builds can be told to panic.
#[cfg(debug_assertions)]
#[test]
fn a_panic_inside_a_hook_becomes_that_calls_error() {
    use ulms_c_tests::{CProgram, Run, unified::blas};
    const CUDA_ERROR_UNKNOWN: &str = "999";
    const CUBLAS_STATUS_NOT_INITIALIZED: &str = "1";

    let exported = exports(&preload_library());
    let names: Vec<_> = exported
        .lines()
        .filter(|&name| name != "dlsym" && name != "getenv")
        .collect();
    let program = CProgram::new("boundary/call_each.c")
        .link(&blas(12))
        .build();
    let run = Run::new(&program, &names)
        .env("ULMS_DEBUG_PANIC", "exports")
        .preloaded()
        .succeed();
    // What the simulated driver and the stand-in for cuBLAS lack is not found.
    let answers = run.stdout.lines().map(|line| line.split_once(' ').unwrap());
    let (mut of_driver, mut of_libraries, mut without_status) = (0, 0, 0);
    for (name, status) in answers {
        if name.starts_with("cublas") || name.starts_with("cudnn") {
            assert_eq!(status, CUBLAS_STATUS_NOT_INITIALIZED, "{name}");
            of_libraries += 1;
        } else if name.starts_with("cu") {
            assert_eq!(status, CUDA_ERROR_UNKNOWN, "{name}");
            of_driver += 1;
        } else {
            without_status += 1;
        }
    }
    assert!(of_driver > 100 && of_libraries > 0, "{run}");
    assert_eq!(without_status, 8, "the hints and PyTorch's report: {run}");
}

#[cfg(debug_assertions)]
#[test]
fn a_panic_inside_dlsym_finds_nothing() {
    let program = ulms_c_tests::CProgram::new("boundary/call_each.c").build();
    let run = ulms_c_tests::Run::new(&program, &["cuDebugPanic"]);
    let run = run.preloaded().succeed();
    assert!(
        run.stdout.is_empty() && run.stderr.contains("panicked"),
        "{run}"
    );
}
