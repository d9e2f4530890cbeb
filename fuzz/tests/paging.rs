//! The pager's model and the trace parser, on seeded random input.

#[test]
fn the_pager_keeps_its_promises() {
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut input = vec![0; random.usize(..1500)];
        random.fill(&mut input);
        println!("seed {seed}");
        ulms_fuzz::pager::check(&input);
    }
}

#[test]
fn damaged_traces_cause_no_panic() {
    let trace = include_bytes!("../inputs/trace/every-record");
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let mut input = trace.to_vec();
        for _ in 0..8 {
            input[random.usize(..trace.len())] =
                trace[random.usize(..trace.len())] ^ u8::from(random.u8(..) < 32) << 7;
        }
        ulms_fuzz::trace::check(&input);
    }
}
