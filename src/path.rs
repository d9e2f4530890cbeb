//! `ulms path`: where the libraries and headers are.

use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use anyhow::Result;

use crate::carried;

/// Print the path of a library, or of the headers
#[derive(clap::Args)]
#[command(after_help = "Examples:
  LD_PRELOAD=$(ulms path preload) ULMS_GPU_MEMORY=8GiB python train.py
  cc app.c $(PKG_CONFIG_PATH=$(ulms path pkgconfig) pkg-config --cflags --libs ulms-hpvm)")]
pub struct Arguments {
    /// What to find
    #[arg(ignore_case = true)]
    item: Item,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Item {
    /// The library for LD_PRELOAD
    Preload,
    /// The HPVM runtime library
    Hpvm,
    /// The folder of C headers
    Include,
    /// The folder for PKG_CONFIG_PATH
    Pkgconfig,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let path = carried::path(match arguments.item {
        Item::Preload => carried::PRELOAD,
        Item::Hpvm => carried::HPVM,
        Item::Include => carried::INCLUDE,
        Item::Pkgconfig => carried::PKG_CONFIG,
    })?;
    std::io::stdout().write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?;
    Ok(ExitCode::SUCCESS)
}
