//! Twins of the packing kernels. This encoder makes the plainest choices that the format allows:
//! 32-bit elements, flagged zeros, and no listed exponent.

use std::hash::{DefaultHasher, Hasher};
use std::sync::atomic::{Ordering::SeqCst, fence};

use ulms_core::packing::format::{
    self, BLOCK_BYTES, ESCAPE, LENGTH_BITS, SIZE_BITS, STREAMS, UNIT_BYTES,
};
use ulms_core::packing::most_packed_bytes;
use ulms_core::paging::Sectors;

use crate::memory::{Bus, Fault};
use crate::module::Launch;

const BLOCKS_IN_THREAD_BLOCK: u64 = 4;
const COUNTER_BYTES: usize = 48;
/// With this many heads the escape is the last one: 0b111, a 1 for the second half, and a 1 that
/// ends the unary part.
const HEADS: u64 = ESCAPE as u64 + 1;
const ESCAPE_CODE: (u64, u32) = (0b11111, 5);

/// A launch that packs or unpacks.
struct Task {
    page: u64,
    page_bytes: u64,
    staging: u64,
    data: Sectors,
    mailbox: u64,
    key: Key,
}

type Key = [u8; 16];

impl Task {
    fn enter(launch: &Launch, bus: &mut Bus) -> Result<Option<Self>, Fault> {
        let [page, staging, data, mailbox] = launch.words(0);
        let page_bytes = u64::from(launch.shape.0[0]) * BLOCKS_IN_THREAD_BLOCK * BLOCK_BYTES as u64;
        let key = enter(bus, staging + most_packed_bytes(page_bytes), mailbox)?;
        Ok(key.map(|key| Self {
            page,
            page_bytes,
            staging,
            data: Sectors(data),
            mailbox,
            key,
        }))
    }
}

/// `None` if the host has withdrawn the kernel.
fn enter(bus: &mut Bus, tail: u64, mailbox: u64) -> Result<Option<Key>, Fault> {
    let (mut counters, mut key, mut withdrawn) = ([0; COUNTER_BYTES], Key::default(), [0]);
    bus.read(tail, &mut counters)?;
    bus.read(tail + COUNTER_BYTES as u64, &mut key)?;
    if counters != [0; COUNTER_BYTES] || key == Key::default() {
        return Err(Fault {
            address: tail,
            reason: "does not hold clear counters and a key",
        });
    }
    bus.write(mailbox + 4, &[1])?;
    // The host writes its flag and reads ours without the driver's lock.
    fence(SeqCst);
    bus.read(mailbox, &mut withdrawn)?;
    Ok((withdrawn == [0]).then_some(key))
}

fn leave(bus: &mut Bus, mailbox: u64) -> Result<(), Fault> {
    bus.write(mailbox + 8, &[1])
}

pub fn pack(launch: &Launch, bus: &mut Bus) -> Result<(), Fault> {
    let Some(task) = Task::enter(launch, bus)? else {
        return Ok(());
    };
    let mut packed = vec![0; 4 * task.page_bytes as usize / BLOCK_BYTES];
    let (mut hasher, mut block) = (DefaultHasher::new(), [0; BLOCK_BYTES]);
    hasher.write(&task.key);
    for offset in task
        .data
        .runs(task.page_bytes)
        .flat_map(|run| run.step_by(BLOCK_BYTES))
    {
        bus.read(task.page + offset, &mut block)?;
        hasher.write(&block);
        let coded = encode(&block);
        let stored = if coded.len() < BLOCK_BYTES {
            &coded[..]
        } else {
            &block
        };
        let entry =
            (((packed.len() / UNIT_BYTES) << SIZE_BITS) | (stored.len() / UNIT_BYTES)) as u32;
        packed.as_chunks_mut().0[offset as usize / BLOCK_BYTES] = entry.to_le_bytes();
        packed.extend(stored);
    }
    bus.write(task.mailbox + 12, &(packed.len() as u32).to_le_bytes())?;
    bus.write(task.mailbox + 16, &hasher.finish().to_le_bytes())?;
    packed.truncate(most_packed_bytes(task.page_bytes) as usize);
    bus.write(task.staging, &packed)?;
    leave(bus, task.mailbox)
}

pub fn unpack(launch: &Launch, bus: &mut Bus) -> Result<(), Fault> {
    let Some(task) = Task::enter(launch, bus)? else {
        return Ok(());
    };
    let mut packed = vec![0; most_packed_bytes(task.page_bytes) as usize];
    let mut page = vec![0; task.page_bytes as usize];
    bus.read(task.staging, &mut packed)?;
    format::unpack(&packed, task.data, &mut page).ok_or(Fault {
        address: task.staging,
        reason: "does not hold a packed page",
    })?;
    for run in task.data.runs(task.page_bytes) {
        bus.write(
            task.page + run.start,
            &page[run.start as usize..run.end as usize],
        )?;
    }
    leave(bus, task.mailbox)
}

fn encode(block: &[u8; BLOCK_BYTES]) -> Vec<u8> {
    if block == &[0; BLOCK_BYTES] {
        return Vec::new();
    }
    let words = block.as_chunks().0;
    let elements = |stream| {
        let units = words.chunks(UNIT_BYTES / 4).skip(stream).step_by(STREAMS);
        units
            .flatten()
            .map(|word| element(u32::from_le_bytes(*word).into()))
    };
    let header = [
        (0, 2),
        (1, 1),
        (1, 1),
        (HEADS, 4),
        (0, 8),
        (23, 16),
        (0, 64),
        (0, 64),
    ];
    let lengths = (0..STREAMS).map(|stream| {
        (
            elements(stream).map(|(_, bits)| u64::from(bits)).sum(),
            LENGTH_BITS,
        )
    });
    let (mut bytes, mut pending, mut pending_bits) =
        (Vec::with_capacity(2 * BLOCK_BYTES), 0u128, 0);
    let fields = header
        .into_iter()
        .chain(lengths)
        .chain((0..STREAMS).flat_map(elements));
    fields.for_each(|(value, bits)| {
        pending |= u128::from(value) << pending_bits;
        pending_bits += bits;
        if pending_bits >= 64 {
            bytes.extend_from_slice(&(pending as u64).to_le_bytes());
            (pending, pending_bits) = (pending >> 64, pending_bits - 64);
        }
    });
    bytes.extend_from_slice(&(pending as u64).to_le_bytes());
    bytes.resize(bytes.len().next_multiple_of(UNIT_BYTES), 0);
    bytes
}

/// Its bits, and their number.
fn element(word: u64) -> (u64, u32) {
    let (escape, escape_bits) = ESCAPE_CODE;
    let fields = (word >> 23 & 0xff) | (word & 0x7f_ffff) << 8 | (word & 1 << 31);
    match word {
        0 => (0, 1),
        _ => ((fields << escape_bits | escape) << 1 | 1, 33 + escape_bits),
    }
}
