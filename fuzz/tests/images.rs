//! The reader of CUDA images, on seeded random damage.

#[test]
fn damaged_images_cause_no_panic() {
    for seed in 0..20_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut input = vec![0; random.usize(..100)];
        random.fill(&mut input);
        ulms_fuzz::images::check(&input);
    }
}
