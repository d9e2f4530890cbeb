//! The ring allocates only when it is made.

#![cfg(feature = "std")]

use std::time::Duration;

use ulms_core::ring::Channel;

#[test]
fn no_call_allocates() {
    let channel = Channel::new(3);
    let allocations = allocation_counter::measure(|| {
        for lap in 0..10 {
            while channel.try_send(lap).is_ok() {}
            while channel.recv_timeout(Duration::from_micros(200)).is_ok() {}
        }
        channel.close();
        assert_eq!(channel.recv(), None);
    });
    assert_eq!(allocations.count_total, 0);
}
