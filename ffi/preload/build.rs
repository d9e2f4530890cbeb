//! Link options of the preload library.

fn main() {
    // The address of a hook must be ours, even if a library preloaded earlier exports the same name.
    println!("cargo:rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
