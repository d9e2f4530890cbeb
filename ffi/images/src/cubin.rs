//! Cubins: 64-bit ELF files that keep their variables in `.nv.global` and `.nv.global.init`.

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader, Sym};

use crate::{Error, Variable};

type Header = FileHeader64<LE>;

pub const MAGIC: [u8; 4] = elf::ELFMAG;
const MALFORMED: Error = Error::Malformed("ELF table");

/// The length of the cubin whose first bytes `prefix` hands out.
pub fn length<'a>(prefix: impl Fn(u64) -> Option<&'a [u8]>) -> Option<u64> {
    let header = Header::parse(prefix(size_of::<Header>() as u64)?).ok()?;
    let sections_end = |count: u64| {
        let bytes = count.checked_mul(header.e_shentsize(LE).into())?;
        header.e_shoff(LE).checked_add(bytes)
    };
    // A count too large for the file header is kept in the first section header.
    let count = header.shnum(LE, prefix(sections_end(1)?)?).ok()?;
    let sections_end = sections_end(count as u64)?;
    let segments = u64::from(header.e_phnum(LE)) * u64::from(header.e_phentsize(LE));
    let mut end = sections_end.max(header.e_phoff(LE).checked_add(segments)?);
    for section in header.section_headers(LE, prefix(sections_end)?).ok()? {
        // Only tables: NVIDIA has section types of its own that take no room in the file.
        if [elf::SHT_SYMTAB, elf::SHT_STRTAB, elf::SHT_PROGBITS].contains(&section.sh_type(LE)) {
            end = end.max(section.sh_offset(LE).checked_add(section.sh_size(LE))?);
        }
    }
    Some(end)
}

pub fn variables(cubin: &[u8]) -> Result<Vec<Variable<'_>>, Error> {
    read_symbols(cubin).map_err(|_| MALFORMED)
}

fn read_symbols(cubin: &[u8]) -> object::Result<Vec<Variable<'_>>> {
    let sections = Header::parse(cubin)?.sections(LE, cubin)?;
    let symbols = sections.symbols(LE, cubin, elf::SHT_SYMTAB)?;
    let mut variables = Vec::new();
    for (index, symbol) in symbols.enumerate() {
        if [elf::STT_FUNC, elf::STT_SECTION].contains(&symbol.st_type()) {
            continue;
        }
        let Some(section) = symbols.symbol_section(LE, symbol, index)? else {
            continue;
        };
        if sections
            .section_name(LE, sections.section(section)?)?
            .starts_with(b".nv.global")
        {
            variables.push(Variable {
                name: symbols.symbol_name(LE, symbol)?,
                bytes: symbol.st_size(LE),
            });
        }
    }
    Ok(variables)
}

pub fn uses_heap(cubin: &[u8]) -> Result<bool, Error> {
    let search = || -> object::Result<bool> {
        let sections = Header::parse(cubin)?.sections(LE, cubin)?;
        let symbols = sections.symbols(LE, cubin, elf::SHT_SYMTAB)?;
        let mut names = symbols.iter().map(|it| symbols.symbol_name(LE, it));
        Ok(names.any(|name| name.is_ok_and(crate::is_allocator)))
    };
    search().map_err(|_| MALFORMED)
}

pub fn has_address(cubin: &[u8], is_address: impl Fn(u32) -> bool) -> Result<bool, Error> {
    let search = || -> object::Result<bool> {
        let sections = Header::parse(cubin)?.sections(LE, cubin)?;
        for section in sections.iter() {
            // From Volta on, an instruction is 16 bytes, and its constant is the second four.
            let stride = match sections.section_name(LE, section)? {
                name if name.starts_with(b".text") => 4,
                name if name.starts_with(b".nv.constant") => 2,
                _ => continue,
            };
            let halves = section.data(LE, cubin)?.as_chunks().0.iter();
            let mut upper_halves = halves.skip(1).step_by(stride);
            if upper_halves.any(|half| is_address(u32::from_le_bytes(*half))) {
                return Ok(true);
            }
        }
        Ok(false)
    };
    search().map_err(|_| MALFORMED)
}
