//! Cubins: 64-bit ELF files that keep their variables in `.nv.global` and `.nv.global.init`.

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, SectionHeader, Sym};

use crate::{Error, Variable};

type Header = FileHeader64<LE>;

pub const MAGIC: [u8; 4] = elf::ELFMAG;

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
    read_symbols(cubin).map_err(|_| Error::Malformed("ELF table"))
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
