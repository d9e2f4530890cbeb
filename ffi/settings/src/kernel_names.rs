//! Choosing kernels by name.

use std::fmt;
use std::str::FromStr;

/// Stands for every kernel.
const ALL: &str = "all";

/// Parts of names, in any letter case, with commas or spaces between them; or `all`.
///
/// ```
/// let names: ulms_settings::KernelNames = " Update, scatter ".parse().unwrap();
/// assert!(names.include("_Z11adam_updatePf") && !names.include("install"));
/// assert!("ALL".parse::<ulms_settings::KernelNames>().unwrap().include("any"));
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KernelNames(Vec<String>);

impl KernelNames {
    /// Whether the kernel with this full name is chosen.
    pub fn include(&self, name: &str) -> bool {
        (self.0.iter()).any(|part| part == ALL || name.to_lowercase().contains(part))
    }
}

impl FromStr for KernelNames {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.split(|letter: char| letter == ',' || letter.is_whitespace());
        let parts = Vec::from_iter(parts.filter(|part| !part.is_empty()).map(str::to_lowercase));
        let is_in_names = |letter: char| letter.is_alphanumeric() || "_$.".contains(letter);
        if parts.is_empty() || !parts.concat().chars().all(is_in_names) {
            return Err("expected `all`, or parts of kernels' names such as adam,scatter".into());
        }
        Ok(Self(parts))
    }
}

impl fmt::Display for KernelNames {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0.join(","))
    }
}
