//! Builds the libraries that the command carries, and lists them with the headers in `carried.rs`.
//!
//! Cargo cannot hand one package another's shared library on stable Rust, hence the nested build.

use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Each package, the file that Cargo builds from it, and where the command writes that out.
const LIBRARIES: &[(&str, &str, &str)] = &[
    (
        "ulms-preload",
        "libulms_preload.so",
        "lib/libulms_preload.so",
    ),
    ("ulms-ffi", "libulms_hpvm.so", "lib/libulms_hpvm.so"),
    (
        "ulms-simulated-driver",
        "libulms_simulated_driver.so",
        "simulated/libcuda.so.1",
    ),
];

/// Folders that are carried whole, and where they are written out.
const FOLDERS: &[(&str, &str)] = &[
    ("ffi/include", "include"),
    ("ffi/pkgconfig", "lib/pkgconfig"),
];

const SOURCES: &[&str] = &[
    "Cargo.lock",
    "Cargo.toml",
    "c-tests/simulated-driver",
    "core",
    "cuda-sys-shim",
    "ffi",
];

fn main() -> Result<(), Box<dyn Error>> {
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut files = Vec::new();
    // Clippy produces no program, so it need not wait for the libraries.
    if !cfg!(clippy) {
        let built = build_libraries(&out)?;
        for (_, file, name) in LIBRARIES {
            files.push((name.to_string(), fs::read(built.join(file))?));
        }
    }
    for (folder, destination) in FOLDERS {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let text =
                fs::read_to_string(entry.path())?.replace("@VERSION@", env!("CARGO_PKG_VERSION"));
            files.push((
                format!("{destination}/{}", entry.file_name().display()),
                text.into(),
            ));
        }
    }
    files.sort();

    let mut digest = DefaultHasher::new();
    files.hash(&mut digest);
    let mut table = format!("const DIGEST: &str = \"{:016x}\";\n", digest.finish());
    table += "static FILES: &[(&str, &[u8])] = &[\n";
    for (index, (name, bytes)) in files.iter().enumerate() {
        fs::write(out.join(index.to_string()), bytes)?;
        table += &format!("    ({name:?}, include_bytes!(\"{index}\")),\n");
    }
    Ok(fs::write(out.join("carried.rs"), table + "];\n")?)
}

/// Returns the folder that holds the built libraries.
fn build_libraries(out: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let (target, profile) = (env::var("TARGET")?, env::var("PROFILE")?);
    // The outer build has locked its own folder. This one is beside `build/ulms-HASH/out`, so
    // that `cargo check`, `build` and `test` share it.
    let folder = out.ancestors().nth(2).unwrap_or(out).join("ulms-libraries");
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo
        .args(["build", "--target", &target, "--target-dir"])
        .arg(&folder);
    cargo.args(
        LIBRARIES
            .iter()
            .flat_map(|(package, ..)| ["--package", package]),
    );
    cargo.args((profile == "release").then_some("--release"));
    cargo
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .stdout(std::io::stderr());
    if !cargo.status()?.success() {
        return Err("the libraries did not build".into());
    }
    Ok(folder.join(target).join(profile))
}
