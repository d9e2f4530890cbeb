//! Why an image's variables cannot be listed.

use std::fmt;

/// Why an image's variables cannot be listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The image is not a cubin, a fatbin or PTX.
    UnknownFormat,
    /// The named part of the image is cut short or malformed.
    Malformed(&'static str),
    /// The fatbin has no cubin or PTX that runs on this architecture.
    NoCodeFor(u32),
    /// The fatbin's entry would unpack to this many bytes, which is more than is allowed or free.
    TooLarge(u64),
    /// A variable cannot be looked up: another has its name, or PTX declares it in a function.
    UnreachableVariable,
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownFormat => write!(formatter, "the image is not a cubin, a fatbin or PTX"),
            Self::UnreachableVariable => write!(
                formatter,
                "the image has a variable that cannot be looked up by name"
            ),
            Self::Malformed(part) => write!(formatter, "the image has a malformed {part}"),
            Self::NoCodeFor(architecture) => {
                write!(
                    formatter,
                    "the fatbin has no cubin or PTX for sm_{architecture}"
                )
            }
            Self::TooLarge(bytes) => {
                write!(
                    formatter,
                    "the fatbin's code is too large to unpack ({bytes} bytes)"
                )
            }
        }
    }
}

impl std::error::Error for Error {}
