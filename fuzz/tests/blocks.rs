//! The block map's and the tracker's models, on seeded random input.

fn run(check: fn(&[u8]), cases: u64) {
    for seed in 0..cases {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut input = vec![0; random.usize(..3000)];
        random.fill(&mut input);
        check(&input);
    }
}

#[test]
fn the_map_agrees_with_a_sorted_list() {
    run(ulms_fuzz::block_map::check, 1000);
}

#[test]
fn the_tracker_agrees_with_a_model_of_every_byte() {
    run(ulms_fuzz::tracker::check, 100);
}
