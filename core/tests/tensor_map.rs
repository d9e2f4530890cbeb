//! What the tensor map's fuzz target is too short to reach.

use ulms_core::{epoch::Handle, tensor_map::TensorMap};

#[test]
fn a_date_is_exact_at_first_and_never_too_early() {
    let (map, guard) = (TensorMap::new(), &Handle::register().enter());
    map.create(16..32, guard, |_| true);
    let released_at = (0..100_000).map(|_| map.tick()).max().unwrap();
    map.release(16, guard);
    for _ in 0..200_000 {
        let now = map.tick();
        let date = map.dropped_at(&map.get(16, guard).unwrap()).unwrap();
        assert!((released_at..=now).contains(&date));
        assert!(date == released_at || now - released_at >= 1 << 16);
    }
}
