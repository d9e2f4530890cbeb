//! The cases of `extra.c`, on the simulated driver with the calls that `libraries/extras.c` adds.

use ulms_c_tests::{Run, preload_library, repository};

use crate::harness::{check_all, library, ordinary_cases, paged};

fn extra(name: &str) -> Run {
    let libraries = [preload_library(), library("extras").build()];
    let list = std::env::join_paths(libraries).unwrap();
    paged(&format!("extra/{name}")).env("LD_PRELOAD", list)
}

macro_rules! cases {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            let run = extra(stringify!($name)).succeed();
            assert_eq!((run.stat("allocated_bytes"), &*run.stderr), (0, ""), "{run}");
        }
    )*};
}

cases! {
    green_context write_combined_table table_in_imported_memory table_written_before_a_semaphore
    managed_variable graph_launched_by_a_kernel graph_node_updated_by_a_kernel variable_of_an_unloaded_module
    texture_freed_in_order threads_one_after_another
    memory_freed_in_order_goes_back export_with_no_descriptor_to_spare
}

#[test]
fn array_in_memory_just_freed() {
    extra("array_in_memory_just_freed")
        .driver("MEMORY", "64MiB")
        .succeed();
}

#[test]
fn paging_in_a_constructor() {
    // Without the added calls, which use the loader themselves.
    let run = paged("extra/paging_in_a_constructor")
        .env("STAND_IN_CONSTRUCTOR", library("constructor").build())
        .succeed();
    assert!(run.stat("bytes_out") > 0, "{run}");
}

#[test]
fn image_from_a_closed_library() {
    let clients = repository().join("c-tests/clients");
    let image = library("image").arg("-I").arg(clients).build();
    extra("image_from_a_closed_library")
        .env("STAND_IN_IMAGE", image)
        .succeed();
}

/// As in a program that was linked with one version and is run under another.
#[test]
fn a_second_copy_of_the_library_stays_idle() {
    let directory = tempfile::tempdir().unwrap();
    let copy = directory.path().join("libolder.so");
    std::fs::copy(preload_library(), &copy).unwrap();
    let list = std::env::join_paths([preload_library(), copy]).unwrap();
    let lookups = ordinary_cases().into_iter();
    let lookups = lookups.filter(|case| case.name.starts_with("lookup/") && case.is("pages"));
    check_all(lookups, |case| {
        let run = paged(&case.name)
            .env("LD_PRELOAD", &list)
            .env("ULMS_LOG_LEVEL", "warn")
            .succeed();
        assert!(run.stat("bytes_out") > 0, "{run}");
        // That paging began, and the summary's two lines.
        assert_eq!(run.stderr.lines().count(), 3, "{run}");
    });
}

#[test]
fn nobody_reads_standard_error() {
    extra("nobody_reads_standard_error")
        .env("ULMS_LOG_LEVEL", "warn")
        .succeed();
}

#[test]
fn exit_from_a_signal_handler() {
    let run = extra("exit_from_a_signal_handler").finish();
    assert_eq!(run.status.code(), Some(42), "{run}");
}
