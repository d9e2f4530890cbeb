//! The packing kernels' own source, run on the CPU, against the host's decoder.

use std::fs;
use std::process::Command;

use fastrand::Rng;
use ulms_c_tests::CProgram;
use ulms_core::packing::format::{BLOCK_BYTES, unpack};
use ulms_core::packing::{estimate, most_packed_bytes};
use ulms_core::paging::Sectors;

const PAGE_BYTES: usize = 2 << 20;
const SECTOR_BYTES: usize = PAGE_BYTES / 64;
const DIRECTORY_BYTES: usize = 4 * PAGE_BYTES / BLOCK_BYTES;

struct Packed {
    bytes: usize,
    fingerprint: Vec<String>,
}

/// Packs the start of a page, and checks that both decoders restore it.
fn round_trip(start: &[u8], key_seed: u64) -> Packed {
    let program = CProgram::new("packing/on_cpu.c")
        .arg("-fno-strict-aliasing")
        .build();
    let directory = tempfile::tempdir().unwrap();
    let [page, key, packed] = ["page", "key", "packed"].map(|name| directory.path().join(name));
    fs::write(&page, start).unwrap();
    fs::write(&key, data(key_seed, 8, 1 << 16, |random| random.u64(..))).unwrap();
    let sectors = u64::MAX >> (64 - start.len().div_ceil(SECTOR_BYTES));
    let output = Command::new(program)
        .args([&page, &key])
        .arg(sectors.to_string())
        .arg(&packed)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let printed = String::from_utf8(output.stdout).unwrap();
    let mut words = printed.split(' ').map(String::from);
    let bytes = words.next().unwrap().parse().unwrap();
    if bytes as u64 <= most_packed_bytes(PAGE_BYTES as u64) {
        let (packed, mut restored) = (fs::read(packed).unwrap(), vec![1; PAGE_BYTES]);
        unpack(&packed, Sectors(sectors), &mut restored).unwrap();
        assert!(restored.starts_with(start));
        assert_eq!(
            unpack(&packed[..bytes - 1], Sectors(sectors), &mut restored),
            None
        );
    }
    Packed {
        bytes,
        fingerprint: words.collect(),
    }
}

fn data(
    seed: u64,
    width: usize,
    bytes: usize,
    mut element: impl FnMut(&mut Rng) -> u64,
) -> Vec<u8> {
    let random = &mut Rng::with_seed(seed);
    let elements = std::iter::repeat_with(|| element(random).to_le_bytes().into_iter().take(width));
    elements.flatten().take(bytes).collect()
}

/// The bits of a roughly normal 32-bit float.
fn normal(random: &mut Rng) -> u64 {
    let sum: f64 = (0..12).map(|_| random.f64() - 0.5).sum();
    (sum as f32).to_bits().into()
}

/// The same for a 16-bit one, but for its scale.
fn float16(random: &mut Rng) -> u64 {
    random.u64(..) & 0x83ff | (normal(random) >> 13 & 0x7c00)
}

type Class = (&'static str, usize, f64, fn(&mut Rng) -> u64);

/// Each with its elements' bytes, and the most of its size that may be left.
const CLASSES: [Class; 17] = [
    ("floats", 4, 0.85, normal),
    ("rectified", 4, 0.45, |random| {
        Some(normal(random))
            .filter(|bits| bits >> 31 == 0)
            .unwrap_or(0)
    }),
    ("bfloat16", 2, 0.69, |random| normal(random) >> 16),
    ("half dropped, signs kept", 2, 0.44, |random| {
        normal(random) >> 16 & if random.bool() { 0x8000 } else { 0xffff }
    }),
    ("rectified 16-bit floats", 2, 0.48, |random| {
        u64::from(random.bool()) * (float16(random) & 0x7fff)
    }),
    ("exponents that wrap around", 2, 0.72, |random| {
        (normal(random) >> 16) + (128 << 7)
    }),
    ("widened bfloat16", 4, 0.35, |random| {
        normal(random) & 0xffff_0000
    }),
    ("16-bit floats", 2, 0.88, float16),
    ("indices", 8, 0.29, |random| random.u64(..12544)),
    ("masks", 1, 0.14, |random| random.bool().into()),
    ("zeros", 4, 0.0, |_| 0),
    ("signed zeros", 4, 0.08, |random| {
        u64::from(random.bool()) << 31
    }),
    ("denormals", 4, 0.8, |random| random.u64(..) & 0x807f_ffff),
    ("NaNs and infinities", 4, 0.83, |random| {
        random.u64(..) << (23 * random.u32(..2)) | 0x7f80_0000
    }),
    ("all ones", 4, 0.8, |_| u64::MAX),
    ("outliers", 4, 0.87, |random| {
        if random.u8(..50) == 0 {
            random.u64(..)
        } else {
            normal(random)
        }
    }),
    ("random bytes", 8, 1.0, |random| random.u64(..)),
];

#[test]
fn every_class_comes_back_and_shrinks_as_it_should() {
    for (name, width, most, element) in CLASSES {
        let packed = round_trip(&data(1, width, SECTOR_BYTES, element), 0);
        let left = (packed.bytes - DIRECTORY_BYTES) as f64 / SECTOR_BYTES as f64;
        assert!(left <= most, "{left} is left of {name}");
        let page = data(1, width, SECTOR_BYTES, element);
        let estimated: usize = page.as_chunks().0.iter().map(estimate::packed_bytes).sum();
        let estimated = estimated as f64 / SECTOR_BYTES as f64;
        assert!(
            (estimated - left).abs() < 0.02,
            "{estimated} for {left} of {name}"
        );
    }
}

#[test]
fn classes_may_meet_at_any_byte() {
    let (random, mut page) = (&mut Rng::with_seed(2), Vec::new());
    while page.len() < PAGE_BYTES / 2 {
        let (_, width, _, element) = CLASSES[random.usize(..CLASSES.len())];
        page.extend(data(
            random.u64(..),
            width,
            random.usize(..3 * BLOCK_BYTES),
            element,
        ));
    }
    assert!(round_trip(&page, 0).bytes < page.len());
}

#[test]
fn any_share_of_any_bits_may_be_forced() {
    let (random, mut page) = (&mut Rng::with_seed(5), Vec::new());
    while page.len() < PAGE_BYTES / 2 {
        let (_, width, _, element) = CLASSES[random.usize(..CLASSES.len())];
        let masks = [0, 0x8000, 0x8000_0000, 0xffff, 0x807f_807f, random.u64(..)];
        let (kept, share) = (random.choice(masks).unwrap(), random.f64().powi(3));
        let set = random.choice([0, 0, !kept]).unwrap();
        page.extend(data(random.u64(..), width, BLOCK_BYTES, |random| {
            let bits = element(random);
            if random.f64() < share {
                bits & kept | set
            } else {
                bits
            }
        }));
    }
    assert!(round_trip(&page, 0).bytes < page.len());
}

#[test]
fn a_page_that_does_not_fit_is_only_measured() {
    let page = data(3, 8, PAGE_BYTES, |random| random.u64(..));
    assert_eq!(round_trip(&page, 0).bytes, PAGE_BYTES + DIRECTORY_BYTES);
}

#[test]
fn each_part_of_the_fingerprint_notices_each_change() {
    let page = data(4, 4, SECTOR_BYTES, normal);
    let fingerprint = round_trip(&page, 0).fingerprint;
    assert_eq!(round_trip(&page, 0).fingerprint, fingerprint);
    let differs = |other: Packed| (0..4).all(|part| other.fingerprint[part] != fingerprint[part]);
    assert!(differs(round_trip(&page, 1)));
    let changes: [fn(&mut [u8]); 6] = [
        |page| page[0] ^= 1,
        |page| page[SECTOR_BYTES - 1] ^= 0x80,
        |page| page[..32].rotate_left(16),
        |page| page[..1024].rotate_left(512),
        |page| page[..2 * BLOCK_BYTES].rotate_left(BLOCK_BYTES),
        |page| page.rotate_left(2 * BLOCK_BYTES),
    ];
    for change in changes {
        let mut changed = page.clone();
        change(&mut changed);
        assert!(differs(round_trip(&changed, 0)));
    }
}
