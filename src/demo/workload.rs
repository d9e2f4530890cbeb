//! An ordinary CUDA program, shaped like training: each step goes up a chain of buffers and back.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, CudaSlice, DevicePtr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::gpu;

pub const BUFFERS: usize = 48;
const PTX: &str = include_str!("kernels.ptx");
const STEPS: usize = 3;
/// The check recomputes this many words of every buffer at a time, which fits the CPU's cache.
const STRIP_WORDS: usize = 1024;

/// The `(target, source)` of each kernel in a step.
fn one_step() -> impl Iterator<Item = (usize, usize)> {
    let forward = (1..BUFFERS).map(|index| (index, index - 1));
    forward
        .clone()
        .chain(forward.rev().map(|(later, earlier)| (earlier, later)))
}

pub fn run(buffer_bytes: u64) -> Result<()> {
    gpu::count()?;
    let context = CudaContext::new(0)?;
    writeln!(stdout(), "Device: {}", context.name()?)?;
    let stream = context.default_stream();
    let module = context.load_module(Ptx::from_src(PTX))?;
    let (fill, mix) = (
        module.load_function("ulms_demo_fill")?,
        module.load_function("ulms_demo_mix")?,
    );
    let words = buffer_bytes / size_of::<u32>() as u64;
    let grid = LaunchConfig::for_num_elems(words.try_into()?);

    let mut buffers: Vec<CudaSlice<u32>> = Vec::new();
    for seed in 0..BUFFERS as u32 {
        // SAFETY: the kernel below writes every word before anything reads one.
        let mut buffer = unsafe { stream.alloc(words as usize) }?;
        // SAFETY: the arguments are those of kernels.cu, and the buffer holds `words` words.
        unsafe {
            stream
                .launch_builder(&fill)
                .arg(&mut buffer)
                .arg(&words)
                .arg(&seed)
                .launch(grid)
        }?;
        buffers.push(buffer);
    }
    for step in 1..=STEPS {
        let start = Instant::now();
        for (target, source) in one_step() {
            let [target, source] =
                [target, source].map(|index| buffers[index].device_ptr(&stream).0);
            let mut launch = stream.launch_builder(&mix);
            // SAFETY: as above. Each thread reads and writes only its own word of the target.
            unsafe {
                launch
                    .arg(&target)
                    .arg(&source)
                    .arg(&target)
                    .arg(&words)
                    .launch(grid)
            }?;
        }
        stream.synchronize()?;
        writeln!(stdout(), "Step {step}: {} ms", start.elapsed().as_millis())?;
    }

    let results = buffers
        .iter()
        .map(|buffer| stream.clone_dtoh(buffer))
        .collect::<Result<Vec<_>, _>>()?;
    stream.synchronize()?;
    for first in (0..words as usize).step_by(STRIP_WORDS) {
        for (index, (result, expected)) in results.iter().zip(expected_strips(first)).enumerate() {
            ensure!(
                result[first..].starts_with(&expected),
                "buffer {index} is wrong near word {first}"
            );
        }
    }
    writeln!(
        stdout(),
        "All {} words match the same computation on the CPU.",
        words * BUFFERS as u64
    )?;
    Ok(())
}

/// What each buffer holds at the end, from word `first` on.
fn expected_strips(first: usize) -> Vec<[u32; STRIP_WORDS]> {
    let filled = |seed| {
        std::array::from_fn(|i| {
            ((first + i) as u32)
                .wrapping_mul(2654435761)
                .wrapping_add(seed)
        })
    };
    let mut strips: Vec<[u32; STRIP_WORDS]> = (0..BUFFERS as u32).map(filled).collect();
    for (target, source) in (0..STEPS).flat_map(|_| one_step()) {
        let source = strips[source];
        for (word, other) in strips[target].iter_mut().zip(source) {
            *word = other.rotate_left(5).wrapping_mul(3).wrapping_add(*word);
        }
    }
    strips
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_load_on_every_gpu_and_driver_that_doctor_accepts() {
        let directive = |name| PTX.lines().find_map(|line| line.strip_prefix(name));
        assert_eq!(directive(".target "), Some("sm_50"));
        // That of CUDA 12.4.
        assert_eq!(directive(".version "), Some("8.4"));
    }
}
