//! What is done for particular frameworks, which are known by the names of their libraries.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use ulms_c_tests::{Run, repository};

use crate::harness::{BUDGET, MIB, TRIAL, check_all, library_named, paged};

/// A case of `frameworks.py`, whose driver calls come from a library of that name.
fn in_python(case: &str, library: &str) -> Run {
    // A run has no PATH, which a version manager's stub would need.
    static PYTHON: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut python = Command::new("python3");
        let output = python
            .args(["-c", "import sys; print(sys.executable)"])
            .output();
        String::from_utf8(output.unwrap().stdout)
            .unwrap()
            .trim()
            .into()
    });
    let script = repository().join("c-tests/clients/frameworks.py");
    let library = library_named("framework", library);
    Run::new(
        &PYTHON,
        &[script.to_str().unwrap(), case, library.to_str().unwrap()],
    )
    .preloaded()
    .driver("DEVICES", "2")
    .env("ULMS_GPU_MEMORY", BUDGET.to_string())
    .env("ULMS_HOST_MEMORY", "2GiB")
}

#[test]
fn only_the_code_that_places_a_model_is_told_of_host_memory() {
    let told = |library| in_python("placement", library).succeed().stdout;
    assert_eq!(
        told("libtorch_python.so"),
        "32 1024, 2072 2072, 2072, 32 32\n"
    );
    assert_eq!(told("libc10_cuda.so"), "32 32, 32 32, 32, 32 32\n");
}

#[test]
fn only_xla_has_its_preallocation_skipped() {
    let peak =
        |library| (in_python("preallocation", library).succeed()).stat("peak_allocated_bytes");
    assert_eq!(
        (peak("xla_cuda_plugin.so"), peak("libother.so")),
        (1, 96 * MIB)
    );
}

fn with_pytorch_cache(case: &str) -> Run {
    paged(&format!("cache/{case}")).env(
        "STAND_IN_CACHING",
        library_named("caching", "libc10_cuda.so"),
    )
}

#[test]
fn a_cache_whose_live_data_fits_pins_nothing() {
    for run in [
        with_pytorch_cache("growing"),
        in_python("growing", "cupy/cuda/memory.so"),
    ] {
        let run = run.succeed();
        assert_eq!(run.counter("peak_host_bytes"), TRIAL, "{run}");
    }
}

#[test]
fn a_caller_that_would_not_try_again_is_never_refused() {
    let runs = [
        with_pytorch_cache("growing_in_a_private_pool"),
        with_pytorch_cache("bypassed"),
        in_python("growing_with_no_pool", "cupy/cuda/memory.so"),
        in_python("growing", "libother.so"),
    ];
    check_all(runs.map(Run::succeed), |run| {
        assert!(run.stat("peak_host_bytes") > 0, "{run}")
    });
}

#[test]
fn a_job_that_pages_keeps_its_cache() {
    assert!(
        with_pytorch_cache("of_a_job_that_pages")
            .succeed()
            .stat("bytes_out")
            > 0
    );
}
