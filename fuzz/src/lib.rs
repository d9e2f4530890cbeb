//! The checks that the fuzzer drives. Each module has a `check(&[u8])` that panics on a fault, and
//! a one-line binary of the same name in `.targets/src/bin/`.

pub mod arguments;
pub mod block_map;
pub mod engine;
pub mod hpvm;
pub mod images;
pub mod pager;
pub mod ring;
pub mod settings;
pub mod tensor_map;
pub mod trace;
pub mod tracker;

/// Makes a binary out of `check`: libFuzzer's target under `--cfg fuzzing`, and otherwise a
/// program that replays the files named on its command line.
#[macro_export]
macro_rules! target {
    ($check:path) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $check(input));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            for path in std::env::args_os().skip(1) {
                $check(&std::fs::read(path)?);
            }
            Ok(())
        }
    };
}
