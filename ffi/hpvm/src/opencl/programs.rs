//! Built programs, by the content of their source.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::{Arc, Mutex};

use opencl3::context::Context;
use opencl3::program::Program;

use super::dialect;
use super::status::OrFail;
use crate::{Error, Result, lock};

const LARGEST_SOURCE_MIB: u64 = 64;
/// Compiled programs have one source. A kernel keeps its own program alive, so any may be dropped.
const KEPT: usize = 256;

struct Entry {
    source: Vec<u8>,
    /// Locked during the build, so that only threads with the same source wait for it.
    program: Mutex<Option<Arc<Program>>>,
}

/// Most recently used first.
#[derive(Default)]
pub(super) struct Programs(Mutex<VecDeque<Arc<Entry>>>);

impl Programs {
    pub(super) fn load(&self, context: &Context, path: &Path) -> Result<Arc<Program>> {
        let source = read(path).map_err(|cause| {
            let path = path.display();
            Error::new(format!("Failure to load Program Binary {path}: {cause}"))
        })?;
        let entry = self.entry(source);
        let mut slot = lock(&entry.program);
        let program = match slot.take() {
            Some(program) => program,
            None => Arc::new(build(context, &entry.source, path)?),
        };
        Ok(Arc::clone(slot.insert(program)))
    }

    fn entry(&self, source: Vec<u8>) -> Arc<Entry> {
        let mut entries = lock(&self.0);
        let known = entries.iter().position(|entry| entry.source == source);
        let entry = known.and_then(|index| entries.remove(index));
        let entry = entry.unwrap_or_else(|| {
            let program = Mutex::new(None);
            Arc::new(Entry { source, program })
        });
        entries.push_front(Arc::clone(&entry));
        entries.truncate(KEPT);
        entry
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let limit = LARGEST_SOURCE_MIB << 20;
    let mut source = Vec::with_capacity(16 << 10);
    File::open(path)?.take(limit + 1).read_to_end(&mut source)?;
    match source.len() as u64 {
        0 => Err(io::Error::other("the file is empty")),
        length if length > limit => Err(io::Error::other(format!(
            "the file is over {LARGEST_SOURCE_MIB} MiB"
        ))),
        _ => Ok(source),
    }
}

fn build(context: &Context, source: &[u8], path: &Path) -> Result<Program> {
    let compile = |source: &[u8]| -> Result<_> {
        let mut program = Program::create_from_source(context, &String::from_utf8_lossy(source))
            .or_fail("Failure to create program from binary")?;
        let is_built = program.build(context.devices(), "").is_ok();
        Ok((program, is_built))
    };
    // The mended source goes first, because drivers print on standard error when a build fails.
    let mended = dialect::mended(source);
    let (program, is_built) = compile(mended.as_deref().unwrap_or(source))?;
    if is_built {
        return Ok(program);
    }
    // A macro or an included file may define what seemed to be a built-in.
    if mended.is_some()
        && let (as_written, true) = compile(source)?
    {
        return Ok(as_written);
    }
    let log = program.get_build_log(context.default_device());
    let log = log.or_fail("Failure to collect program build log")?;
    // The length counts C's terminator.
    let length = log.len() + 1;
    let error = Error::new(format!("{} does not compile", path.display()));
    Err(error.worded(format!(
        "Failure to build program\nLOG LENGTH: {length}\nDevice Build Log:\n{log}"
    )))
}
