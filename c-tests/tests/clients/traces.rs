//! What a recorded trace says.

use ulms_core::trace::Record;

use crate::harness::paged;

#[test]
fn the_hosts_own_time_leaves_out_its_waits() {
    let run = paged("stream/working_and_waiting").env("ULMS_TRACE", "trace.%p");
    let trace = run.succeed().files("trace").concat();
    let milliseconds = |line| match Record::parse(line, &mut Vec::new()).unwrap() {
        Some(Record::Host { nanos }) => Some(nanos / 1_000_000),
        _ => None,
    };
    let longest = trace.lines().skip(1).filter_map(milliseconds).max();
    assert!(matches!(longest, Some(100..950)), "{longest:?} in {trace}");
}
