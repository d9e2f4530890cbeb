//! `ulms hpvm`: puts this runtime into an HPVM compiler that is already built, and takes it out.

mod functions;

use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::carried;
use crate::files::staged;

/// HPVM's passes have this path compiled into them.
const FOLDER: &str = "tools/hpvm/projects/hpvm-rt";
const MODULE: &str = "hpvm-rt.bc";
const ORIGINAL: &str = "hpvm-rt.bc.original";
const LIBRARY: &str = "libulms_hpvm.so";

/// LLVM reads a module as text or as bitcode, whatever its name.
const MODULE_TEXT: &str = include_str!("../../ffi/include/hpvm-rt.ll");
const SIGNATURE: &[u8] = b"; The ulms HPVM runtime";
/// The functions that the compiler's passes may call start with this.
const PREFIX: &str = "llvm_hpvm_";

/// Make an HPVM compiler link programs to this runtime, or undo that
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ulms hpvm install ~/hpvm/build
  ulms hpvm uninstall ~/hpvm/build")]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Replace the compiler's hpvm-rt.bc, and keep the original
    Install(Build),
    /// Put the original hpvm-rt.bc back
    Uninstall(Build),
}

#[derive(clap::Args)]
struct Build {
    /// The directory that HPVM's LLVM was built in
    llvm_build_dir: PathBuf,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let report = match arguments.action {
        Action::Install(build) => install(&build.runtime_folder()?),
        Action::Uninstall(build) => uninstall(&build.runtime_folder()?),
    };
    writeln!(std::io::stdout(), "{}", report?)?;
    Ok(ExitCode::SUCCESS)
}

impl Build {
    fn runtime_folder(&self) -> Result<PathBuf> {
        let folder = self.llvm_build_dir.join(FOLDER);
        ensure!(
            folder.join(MODULE).is_file() || folder.join(ORIGINAL).is_file(),
            "{} is not a finished HPVM build: it has no {FOLDER}/{MODULE}",
            self.llvm_build_dir.display()
        );
        Ok(folder.canonicalize()?)
    }
}

fn read(file: &Path) -> Result<Vec<u8>> {
    fs::read(file).with_context(|| format!("cannot read {}", file.display()))
}

/// False if the module is ours, or is missing because an installation was interrupted.
fn is_original(module: &Path) -> Result<bool> {
    Ok(module.exists() && !read(module)?.starts_with(SIGNATURE))
}

/// HPVM's passes look functions up in the module, and do not check that they are there.
fn check_replaceable(original: &Path) -> Result<()> {
    let theirs = functions::public_in(&read(original)?)
        .with_context(|| format!("cannot list the functions of {}", original.display()))?;
    let ours = functions::public_in(MODULE_TEXT.as_bytes())?;
    let lacking = theirs.difference(&ours).map(String::as_str);
    let lacking: Vec<_> = lacking.filter(|name| name.starts_with(PREFIX)).collect();
    ensure!(
        lacking.is_empty(),
        "{} has functions that this runtime lacks: {}. Nothing was changed. \
         This runtime is for HPVM 0.5 and 1.0",
        original.display(),
        lacking.join(", ")
    );
    Ok(())
}

/// The library goes beside the module, not in a cache: linked programs name it for good, and
/// everyone who can use the compiler can read it there.
fn install(folder: &Path) -> Result<String> {
    let [module, original, library] = [MODULE, ORIGINAL, LIBRARY].map(|name| folder.join(name));
    let is_first = is_original(&module)?;
    if is_first {
        check_replaceable(&module)?;
    } else if original.exists() {
        check_replaceable(&original)?;
    }
    let new_library = staged(folder, &fs::read(carried::path(carried::HPVM)?)?)?;
    let new_module = staged(folder, module_for(&library).as_bytes())?;
    new_library.persist(&library)?;
    if is_first {
        fs::rename(&module, &original)?;
    }
    new_module.persist(&module)?;
    Ok(format!(
        "Installed {}; the original is {ORIGINAL} beside it.\nLink your programs again to use it.",
        module.display()
    ))
}

fn uninstall(folder: &Path) -> Result<String> {
    let [module, original, library] = [MODULE, ORIGINAL, LIBRARY].map(|name| folder.join(name));
    if is_original(&module)? {
        return Ok(format!("{} is already HPVM's own.", module.display()));
    }
    restore(folder, &original, &module)
        .with_context(|| format!("cannot restore {}", original.display()))?;
    Ok(format!(
        "Restored {}.\n{} stays, for the programs that were linked to it.",
        module.display(),
        library.display()
    ))
}

/// Makes a new file, so that `make` finds it newer than the programs and links them again. Only
/// the old file's owner could change its time.
fn restore(folder: &Path, original: &Path, module: &Path) -> Result<()> {
    let restored = staged(folder, &fs::read(original)?)?;
    let permissions = fs::metadata(original)?.permissions();
    restored.as_file().set_permissions(permissions)?;
    restored.persist(module)?;
    Ok(fs::remove_file(original)?)
}

fn module_for(library: &Path) -> String {
    // The path's definition and its use, which both state its length.
    let mentions = |path: &[u8]| {
        let spell = |&byte: &u8| match byte {
            b' '..=b'~' if !b"\"\\".contains(&byte) => char::from(byte).to_string(),
            _ => format!("\\{byte:02X}"),
        };
        let text: String = path.iter().map(spell).collect();
        let array = format!("[{} x i8]", path.len() + 1);
        [
            format!("@ulms.installed = private constant {array} c\"{text}\\00\""),
            format!("{array}* @ulms.installed"),
        ]
    };
    let [old, new] = [LIBRARY.as_bytes(), library.as_os_str().as_bytes()].map(mentions);
    MODULE_TEXT
        .replace(&old[1], &new[1])
        .replace(&old[0], &new[0])
}
