//! Reads images that `nvcc` built (see `images/regenerate`), and PTX as people write it.

use std::ffi::c_void;
use std::path::Path;
use std::{fs, ptr};

use ulms_images::{Error, image_at, variable_names};

const BINARY_SAMPLES: [&str; 4] = ["sample.cubin", "plain.fatbin", "lz4.fatbin", "zstd.fatbin"];
const SAMPLE_VARIABLES: [&str; 6] = [
    "_ZN5outer10kept_bytesE",
    "_ZZ4swapE10kept_local",
    "kept_initialised",
    "kept_managed",
    "kept_pointer",
    "kept_static",
];

fn image(name: &str) -> Vec<u8> {
    fs::read(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/images")
            .join(name),
    )
    .unwrap()
}

fn names(image: &[u8], architecture: u32) -> Result<Vec<String>, Error> {
    let names = variable_names(image, architecture)?;
    Ok(names
        .into_iter()
        .map(|name| name.into_string().unwrap())
        .collect())
}

fn ptx_names(body: &str) -> Result<Vec<String>, Error> {
    let text = format!(".version 8.0\n.target sm_90\n.address_size 64\n{body}");
    names(text.as_bytes(), 90)
}

#[test]
fn every_form_of_a_module_has_the_same_variables() {
    for name in BINARY_SAMPLES.into_iter().chain(["sample.ptx"]) {
        assert_eq!(names(&image(name), 90).unwrap(), SAMPLE_VARIABLES, "{name}");
        // No cubin in these fatbins runs on a later major version, so their PTX is read.
        assert_eq!(
            names(&image(name), 120).unwrap(),
            SAMPLE_VARIABLES,
            "{name}"
        );
    }
}

#[test]
fn a_relocatable_cubin_keeps_its_renamed_static() {
    let mut found = names(&image("relocatable.cubin"), 90).unwrap();
    let renamed = found.remove(2);
    assert!(renamed.starts_with("__nv_static_") && renamed.ends_with("kept_static"));
    assert_eq!(found, SAMPLE_VARIABLES[..5]);
}

#[test]
fn the_entry_that_suits_the_device_is_read() {
    let fatbin = image("architectures.fatbin");
    for (device, variable) in [
        (80, "for_800"),
        (86, "for_860"),
        (89, "for_860"), // The nearest cubin, though some PTX is nearer.
        (90, "for_870"),
        (100, "for_1000"),
        (101, "for_870"), // sm_100a runs on 10.0 alone.
        (103, "for_1030"),
        (120, "for_870"), // compute_103f stays in its family.
    ] {
        assert_eq!(names(&fatbin, device).unwrap(), [variable], "sm_{device}");
    }
    assert_eq!(names(&fatbin, 75), Err(Error::NoCodeFor(75)));
}

#[test]
fn link_time_code_is_refused() {
    assert_eq!(
        names(&image("link-time.fatbin"), 90),
        Err(Error::NoCodeFor(90))
    );
}

#[test]
fn handwritten_declarations_are_understood() {
    let body = r#"
        .file 1 "an \" odd // name {.cu"
        // .global .u64 commented;
        /* .global .u64 commented_too; */
        .global .v2 .u32 a, b[2][0x2];
        .visible.global.align 8 .u64 c[] = {1, generic(a)}, d = 2;
        .weak .global .u16 e[2][2], too_small[3];
        .extern .global .u64 elsewhere;
        .global .texref texture;
        .global .b8 __cudart_i2opi_f[24], mrg32k3aM1[2304];
        .entry kernel(.param .u64 .ptr .global .align 8 argument) {
            .reg .u64 %r;
            ld .global .u64 %r, [c];
        }
        .common .global .f64 f;"#;
    for text in [body.to_owned(), body.replace('\n', "\r\n")] {
        assert_eq!(ptx_names(&text).unwrap(), ["a", "b", "c", "d", "e", "f"]);
    }
}

#[test]
fn a_variable_that_no_name_reaches_is_an_error() {
    for before in ["", ".reg .u64 %r;", "label:", "{ }", ".loc 1 2 3\n"] {
        let body = format!(".entry kernel() {{ {before} .global .u64 inner; }}");
        assert_eq!(
            ptx_names(&body),
            Err(Error::UnreachableVariable),
            "{before}"
        );
    }
    let mut cubin = image("sample.cubin");
    let name = memchr::memmem::find(&cubin, b"kept_managed").unwrap();
    cubin[name..][..12].copy_from_slice(b"kept_pointer");
    assert_eq!(names(&cubin, 90), Err(Error::UnreachableVariable));
}

#[test]
fn text_that_is_not_understood_is_an_error() {
    assert_eq!(names(b"", 90), Err(Error::UnknownFormat));
    assert_eq!(names(b"int main() {}", 90), Err(Error::UnknownFormat));
    for body in [".global .u64 p<3>;", ".global .u64 p", ".entry k() {", "}"] {
        assert!(
            matches!(ptx_names(body), Err(Error::Malformed(_))),
            "{body}"
        );
    }
}

#[test]
fn a_false_unpacked_size_is_refused() {
    const FIRST_ENTRYS_SIZE: usize = 72;
    for name in ["lz4.fatbin", "zstd.fatbin"] {
        for (bytes, error) in [
            (100, Error::Malformed("compressed entry")),
            (1 << 20, Error::Malformed("compressed entry")),
            (1 << 31, Error::TooLarge(1 << 31)),
        ] {
            let mut fatbin = image(name);
            fatbin[FIRST_ENTRYS_SIZE..][..8].copy_from_slice(&u64::to_le_bytes(bytes));
            assert_eq!(names(&fatbin, 90), Err(error), "{name}");
        }
    }
}

#[test]
fn an_image_cut_short_never_gives_only_some_of_its_variables() {
    for name in BINARY_SAMPLES {
        let whole = image(name);
        for length in 0..whole.len() {
            if let Ok(found) = names(&whole[..length], 90) {
                assert_eq!(found, SAMPLE_VARIABLES, "{name} cut to {length}");
            }
        }
    }
}

#[test]
fn an_image_is_measured_from_its_pointer() {
    for name in BINARY_SAMPLES
        .into_iter()
        .chain(["relocatable.cubin", "sample.ptx"])
    {
        let whole = image(name);
        let memory = [b"?", &whole[..], b"\0what follows"].concat();
        // SAFETY: a whole image begins at the second byte, and a NUL follows it.
        let found = unsafe { image_at(memory[1..].as_ptr().cast()) };
        assert!(found == Some(&whole), "{name}");
    }
}

#[test]
fn a_wrapper_leads_to_its_fatbin() {
    #[repr(C)]
    struct Wrapper(u32, u32, *const u8, *const c_void);

    let fatbin = image("zstd.fatbin");
    for (target, expected) in [(fatbin.as_ptr(), Some(&fatbin[..])), (ptr::null(), None)] {
        let wrapper = Wrapper(0x4662_43b1, 1, target, ptr::null());
        // SAFETY: the wrapper points to a whole fatbin or to nothing.
        assert!(unsafe { image_at((&raw const wrapper).cast()) } == expected);
    }
    // SAFETY: null is allowed.
    assert_eq!(unsafe { image_at(ptr::null()) }, None);
}
