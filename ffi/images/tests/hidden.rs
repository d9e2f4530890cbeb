//! Finding the heap and compiled-in addresses, in images that `images/regenerate` built.

use ulms_images::{has_address, uses_heap};

const ADDRESS: [&[u8]; 2] = [
    include_bytes!("images/address.cubin"),
    include_bytes!("images/address.ptx"),
];
const HEAP: [&[u8]; 2] = [
    include_bytes!("images/heap.cubin"),
    include_bytes!("images/heap.ptx"),
];

fn is_ours(upper_half: u32) -> bool {
    (0x6701..0x6710).contains(&upper_half)
}

#[test]
fn each_is_found_in_its_own_image_alone() {
    let findings = |code| (has_address(code, is_ours), uses_heap(code));
    for (address, heap) in ADDRESS.into_iter().zip(HEAP) {
        assert_eq!(findings(address), (Ok(true), Ok(false)));
        assert_eq!(findings(heap), (Ok(false), Ok(true)));
    }
}

#[test]
fn an_address_is_found_among_the_bytes_of_an_initial_value() {
    let found = |bytes: &str| {
        let text = format!(".version 8.0\n.const .align 8 .b8 it[16] = {{{bytes}}};");
        has_address(text.as_bytes(), is_ours).unwrap()
    };
    assert!(found("0, 86, 52, 18, 3, 103"));
    assert!(found("0, 86, 52, 18, 3, 103, 0, 0, 7"));
    assert!(!found("0, 86, 52, 18, 3, 103, 9, 9, 7"));
}
