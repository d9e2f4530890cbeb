//! Which OpenCL device to use.

use cuda_sys_shim::opencl::CL_DEVICE_NOT_FOUND;
use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, Device};
use opencl3::platform::get_platforms;

use super::status::{self, OrFail};
use crate::{Error, Result};

const VARIABLE: &str = "HPVM_OCL_DEVICE";

struct Candidate {
    /// The device's name and its platform's.
    name: String,
    is_gpu: bool,
    shares_host_memory: bool,
}

pub(super) fn choose() -> Result<Device> {
    let mut devices = Vec::new();
    let mut candidates = Vec::new();
    for platform in get_platforms().or_fail("Failure to get number of platforms")? {
        // A vendor's driver without its hardware must not hide the other platforms.
        let ids = platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default();
        for device in ids.into_iter().map(Device::new) {
            let names = [device.name(), platform.name()];
            let [name, platform] = names.map(|name| name.unwrap_or_default());
            candidates.push(Candidate {
                name: format!("{name} ({platform})"),
                is_gpu: device.dev_type().unwrap_or(0) & CL_DEVICE_TYPE_GPU != 0,
                shares_host_memory: device.host_unified_memory().unwrap_or(false),
            });
            devices.push(device);
        }
    }
    let wanted = std::env::var_os(VARIABLE).unwrap_or_default();
    Ok(devices[pick(&candidates, wanted.to_string_lossy().trim())?])
}

/// `wanted` is an index, or part of a name. Among the devices that fit, a GPU comes first, and one
/// with its own memory before an integrated one.
fn pick(candidates: &[Candidate], wanted: &str) -> Result<usize> {
    if candidates.is_empty() {
        return Err(status::error(
            "Failure to create context",
            CL_DEVICE_NOT_FOUND,
        ));
    }
    let part = wanted.to_lowercase();
    let fits = |&index: &usize| match wanted.parse::<usize>() {
        // A larger number is a model, such as 4090.
        Ok(number) if number < 100 => number == index,
        _ => candidates[index].name.to_lowercase().contains(&part),
    };
    let fitting = (0..candidates.len()).filter(fits);
    let best = fitting.min_by_key(|&index| {
        let candidate = &candidates[index];
        (!candidate.is_gpu, candidate.shares_host_memory)
    });
    best.ok_or_else(|| {
        let listed = candidates.iter().enumerate();
        let list: String = listed
            .map(|(index, candidate)| format!("\n  {index}: {}", candidate.name))
            .collect();
        Error::new(format!(
            "{VARIABLE}={wanted} matches no OpenCL device. There are:{list}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_of_any_vendor_comes_first_unless_another_is_named() {
        let candidates = [
            ("cpu-znver3 (Portable Computing Language)", false, true),
            ("Iris Xe (Intel)", true, true),
            ("Radeon RX 7900 (AMD)", true, false),
        ]
        .map(|(name, is_gpu, shares_host_memory)| Candidate {
            name: name.into(),
            is_gpu,
            shares_host_memory,
        });
        let picks = ["", "0", "1", "PORTABLE", "iris xe", "7900", "3", "nvidia"]
            .map(|wanted| pick(&candidates, wanted).ok());
        let (cpu, integrated, discrete) = (Some(0), Some(1), Some(2));
        let expected = [discrete, cpu, integrated, cpu, integrated, discrete];
        assert_eq!(picks[..6], expected);
        assert_eq!(picks[6..], [None, None]);
        assert_eq!(pick(&candidates[..2], "").ok(), integrated);
        assert_eq!(pick(&candidates[..1], "").ok(), cpu);
    }
}
