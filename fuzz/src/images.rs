//! Damages real CUDA images, since random bytes would seldom get past their headers.

const SAMPLES: [&[u8]; 5] = [
    include_bytes!("../../ffi/images/tests/images/sample.cubin"),
    include_bytes!("../../ffi/images/tests/images/sample.ptx"),
    include_bytes!("../../ffi/images/tests/images/plain.fatbin"),
    include_bytes!("../../ffi/images/tests/images/lz4.fatbin"),
    include_bytes!("../../ffi/images/tests/images/zstd.fatbin"),
];

/// Reads `input` as a sample's number, an architecture, and then offsets with their new bytes.
pub fn check(input: &[u8]) {
    let [sample, architecture, edits @ ..] = input else {
        return;
    };
    let mut image = SAMPLES[usize::from(*sample) % SAMPLES.len()].to_vec();
    for &[low, high, byte] in edits.as_chunks().0 {
        let offset = usize::from(u16::from_le_bytes([low, high])) % image.len();
        image[offset] = byte;
    }
    if let Ok(code) = ulms_images::code_for(&image, (*architecture).into()) {
        let _ = ulms_images::uses_heap(&code);
        assert_ne!(ulms_images::has_address(&code, |_| false), Ok(true));
    }
    if let Ok(names) = ulms_images::variable_names(&image, (*architecture).into()) {
        assert!(names.is_sorted_by(|left, right| left < right));
    }
}
