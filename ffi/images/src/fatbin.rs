//! Fatbins: a header, then one entry for each form and architecture of the same module.
//!
//! NVIDIA does not publish the layout. The fields named here are those that its `fatbinary` tool
//! writes in CUDA 12 and 13.

use std::borrow::Cow;

use object::pod::{self, Pod};
use object::{LittleEndian as LE, U16, U32, U64};

use crate::Error;

pub const MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();

const KIND_PTX: u16 = 1;
const KIND_CUBIN: u16 = 2;

const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;
/// Built for a target such as `sm_90a`, which runs on that architecture alone.
const FLAG_EXACT_ARCHITECTURE: u64 = 0x10_0000;
/// Built for a target such as `compute_100f`, which runs only within its major version.
const FLAG_FAMILY: u64 = 0x20_0000;

/// The most that one entry may unpack to.
const UNPACKED_LIMIT: u64 = 1 << 30;
/// No byte of an LZ4 block stands for more bytes than this.
const LZ4_BEST_RATIO: usize = 255;

#[derive(Clone, Copy)]
#[repr(C)]
struct Header {
    _magic_and_version: [u8; 6],
    header_bytes: U16<LE>,
    entries_bytes: U64<LE>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct EntryHeader {
    kind: U16<LE>,
    _version: [u8; 2],
    header_bytes: U32<LE>,
    /// Includes padding.
    payload_bytes: U64<LE>,
    packed_bytes: U32<LE>,
    _options_and_code_version: [u8; 8],
    architecture: U32<LE>,
    _source_name: [u8; 8],
    flags: U64<LE>,
    _reserved: [u8; 8],
    unpacked_bytes: U64<LE>,
}

// SAFETY: `repr(C)` and made of byte arrays, so there is no padding and every value is valid.
unsafe impl Pod for Header {}
// SAFETY: as for `Header`.
unsafe impl Pod for EntryHeader {}

/// The length of the fatbin whose first bytes `prefix` hands out.
pub fn length<'a>(prefix: impl Fn(u64) -> Option<&'a [u8]>) -> Option<u64> {
    let (header, _) = pod::from_bytes::<Header>(prefix(size_of::<Header>() as u64)?).ok()?;
    header
        .entries_bytes
        .get(LE)
        .checked_add(header.header_bytes.get(LE).into())
}

/// The cubin or PTX that the driver would load on `architecture`.
pub fn code_for(fatbin: &[u8], architecture: u32) -> Result<Cow<'_, [u8]>, Error> {
    let mut rest = entries(fatbin).ok_or(Error::Malformed("fatbin header"))?;
    let mut best = None;
    let mut best_rank = None;
    while !rest.is_empty() {
        let entry = Entry::take(&mut rest).ok_or(Error::Malformed("fatbin entry"))?;
        let rank = entry.rank(architecture);
        if rank > best_rank {
            (best, best_rank) = (Some(entry), rank);
        }
    }
    best.ok_or(Error::NoCodeFor(architecture))?.unpack()
}

fn entries(mut fatbin: &[u8]) -> Option<&[u8]> {
    let (header, _) = pod::from_bytes::<Header>(fatbin).ok()?;
    take(&mut fatbin, header.header_bytes.get(LE).into())?;
    take(&mut fatbin, header.entries_bytes.get(LE))
}

fn take<'a>(rest: &mut &'a [u8], bytes: u64) -> Option<&'a [u8]> {
    rest.split_off(..usize::try_from(bytes).ok()?)
}

struct Entry<'a> {
    header: &'a EntryHeader,
    payload: &'a [u8],
}

impl<'a> Entry<'a> {
    fn take(rest: &mut &'a [u8]) -> Option<Self> {
        let (header, _) = pod::from_bytes::<EntryHeader>(rest).ok()?;
        let header_bytes = header.header_bytes.get(LE);
        take(rest, header_bytes.into()).filter(|bytes| bytes.len() >= size_of::<EntryHeader>())?;
        let payload = take(rest, header.payload_bytes.get(LE))?;
        Some(Self { header, payload })
    }

    fn has(&self, flag: u64) -> bool {
        self.header.flags.get(LE) & flag != 0
    }

    /// Higher for an entry that the driver prefers, and `None` for one that cannot run.
    fn rank(&self, device: u32) -> Option<(bool, u32, bool)> {
        let built_for = self.header.architecture.get(LE);
        let exact = self.has(FLAG_EXACT_ARCHITECTURE);
        let kind = self.header.kind.get(LE);
        let runs = match kind {
            KIND_CUBIN | KIND_PTX if exact => built_for == device,
            KIND_PTX if !self.has(FLAG_FAMILY) => built_for <= device,
            KIND_CUBIN | KIND_PTX => built_for <= device && built_for / 10 == device / 10,
            _ => false,
        };
        runs.then_some((kind == KIND_CUBIN, built_for, exact))
    }

    fn unpack(&self) -> Result<Cow<'a, [u8]>, Error> {
        const DAMAGED: Error = Error::Malformed("compressed entry");
        if !self.has(FLAG_LZ4 | FLAG_ZSTD) {
            return Ok(Cow::Borrowed(self.payload));
        }
        let packed_bytes = self.header.packed_bytes.get(LE) as usize;
        let packed = self.payload.get(..packed_bytes).ok_or(DAMAGED)?;
        let bytes = self.header.unpacked_bytes.get(LE);
        let mut code = Vec::new();
        if bytes > UNPACKED_LIMIT || code.try_reserve_exact(bytes as usize).is_err() {
            return Err(Error::TooLarge(bytes));
        }
        let written = if self.has(FLAG_ZSTD) {
            zstd_safe::decompress(&mut code, packed).ok()
        } else {
            code.resize((bytes as usize).min(packed.len() * LZ4_BEST_RATIO), 0);
            lz4_flex::block::decompress_into(packed, &mut code).ok()
        };
        if written != Some(bytes as usize) {
            return Err(DAMAGED);
        }
        Ok(Cow::Owned(code))
    }
}
