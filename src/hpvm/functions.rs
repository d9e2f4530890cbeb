//! The names of the functions in an LLVM module, which may be bitcode or text.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use llvm_bitcode::BitStreamReader;
use llvm_bitcode::bitcode::Signature;
use llvm_bitcode::read::{BlockItem, BlockIter};
use llvm_bitcode::schema::blocks::{BlockId, ModuleCode};

const BITCODE_MAGIC: u32 = u32::from_le_bytes(*b"BC\xc0\xde");
/// Bitcode's numbers for `internal` and `private`.
const LOCAL_LINKAGES: [u64; 2] = [3, 9];

/// The functions that `module` declares, or defines for other modules to call.
pub fn public_in(module: &[u8]) -> Result<BTreeSet<String>> {
    match Signature::parse(module) {
        // The second is that of bitcode inside a wrapper.
        Some((head, stream)) if [head.magic, head.magic2].contains(&BITCODE_MAGIC) => {
            in_bitcode(stream)
        }
        _ => Ok(in_text(&String::from_utf8_lossy(module))),
    }
}

fn in_text(module: &str) -> BTreeSet<String> {
    let name_in = |line: &str| {
        let (before, after) = line.split_once('@')?;
        let mut words = before.split_whitespace();
        let is_public = matches!(words.next()?, "define" | "declare")
            && !matches!(words.next()?, "internal" | "private");
        is_public.then_some(after.split_once('(')?.0.trim_matches('"').to_owned())
    };
    module.lines().filter_map(name_in).collect()
}

/// The names lie end to end in one table, so only the module's records tell them apart.
fn in_bitcode(stream: &[u8]) -> Result<BTreeSet<String>> {
    let mut reader = BitStreamReader::new();
    let mut file = reader.iter_bitcode(stream);
    let mut places = Vec::new();
    while let Some(item) = file.try_next()? {
        match item {
            BlockItem::Block(module) if module.id == BlockId::Module as u32 => {
                places = places_of_names(module)?;
            }
            BlockItem::Block(mut block) if block.id == BlockId::Strtab as u32 => {
                let record = block.next_record()?;
                let table = record.context("its table of names is empty")?.blob()?;
                let name_at = |[start, length]: [usize; 2]| {
                    let name = table.get(start..)?.get(..length)?;
                    Some(String::from_utf8_lossy(name).into_owned())
                };
                let names: Option<_> = places.into_iter().map(name_at).collect();
                return names.context("a name lies outside its table of names");
            }
            _ => {}
        }
    }
    anyhow::bail!("it has no table of names: it is cut short, or older than LLVM 5")
}

/// The start and the length of each name.
fn places_of_names(mut module: BlockIter) -> Result<Vec<[usize; 2]>> {
    let mut places = Vec::new();
    while let Some(item) = module.try_next()? {
        if let BlockItem::Record(record) = item
            && record.id == ModuleCode::Function as u64
            && let [start, length, _, _, _, linkage, ..] =
                record.collect::<Result<Vec<_>, _>>()?[..]
            && !LOCAL_LINKAGES.contains(&linkage)
        {
            places.push([start as usize, length as usize]);
        }
    }
    Ok(places)
}
