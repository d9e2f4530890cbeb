//! Links the library the way NVIDIA's driver is linked.

fn main() {
    // With local binding, `cuGetProcAddress` gives this library's functions even under a preload.
    for flag in ["-soname,libcuda.so.1", "-Bsymbolic", "-z,nodelete"] {
        println!("cargo::rustc-cdylib-link-arg=-Wl,{flag}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
