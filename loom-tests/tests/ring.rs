//! The ring: several producers and consumers, wrap-around, full and empty, close and drop.

#![cfg(loom)]

use loom::sync::Arc;
use loom::thread;
use ulms_core::ring::{PopError, PushError, Ring};
use ulms_loom_tests::{explore, spawn_with};

fn drain<T>(ring: &Ring<T>) -> Vec<T> {
    std::iter::from_fn(|| ring.pop().ok()).collect()
}

#[test]
fn one_slot_is_reused_lap_after_lap() {
    explore(3, || {
        let ring = Arc::new(Ring::new(1));
        let producer = spawn_with(&ring, |ring| {
            for item in 0..3 {
                while ring.push(item).is_err() {
                    thread::yield_now();
                }
            }
        });
        for item in 0..3 {
            let popped = loop {
                match ring.pop() {
                    Ok(popped) => break popped,
                    Err(_) => thread::yield_now(),
                }
            };
            assert_eq!(popped, item);
        }
        producer.join().unwrap();
    });
}

#[test]
fn two_producers_and_two_consumers_conserve_items() {
    explore(2, || {
        let ring = Arc::new(Ring::new(2));
        ring.push(0).unwrap();
        let producers =
            [1, 2].map(|item| spawn_with(&ring, move |ring| ring.push(item).map(|()| item)));
        let consumer = spawn_with(&ring, |ring| ring.pop());
        let mut popped = Vec::from_iter(ring.pop());
        popped.extend(consumer.join().unwrap());
        let mut pushed = vec![0];
        pushed.extend(
            producers
                .into_iter()
                .flat_map(|producer| producer.join().unwrap()),
        );
        popped.extend(drain(&ring));
        popped.sort_unstable();
        assert_eq!(popped, pushed);
    });
}

#[test]
fn a_finished_push_is_never_hidden_by_an_unfinished_one() {
    explore(3, || {
        let ring = Arc::new(Ring::new(2));
        let rival = spawn_with(&ring, |ring| ring.push(1).unwrap());
        ring.push(2).unwrap();
        assert_ne!(ring.pop(), Err(PopError::Empty));
        rival.join().unwrap();
    });
}

#[test]
fn a_finished_pop_is_never_hidden_by_an_unfinished_one() {
    explore(3, || {
        let ring = Arc::new(Ring::new(2));
        ring.push(1).unwrap();
        ring.push(2).unwrap();
        let rival = spawn_with(&ring, |ring| ring.pop().unwrap());
        ring.pop().unwrap();
        assert_ne!(ring.push(3), Err(PushError::Full(3)));
        rival.join().unwrap();
    });
}

#[test]
fn two_rings_agree_on_the_order_of_events() {
    explore(3, || {
        let rings = Arc::new([Ring::new(1), Ring::new(1)]);
        let other = spawn_with(&rings, |[first, second]| {
            first.push(()).unwrap();
            second.pop()
        });
        rings[1].push(()).unwrap();
        let answers = [rings[0].pop(), other.join().unwrap()];
        assert_ne!(answers, [Err(PopError::Empty); 2]);
    });
}

#[test]
fn a_push_that_races_close_is_delivered_or_returned() {
    explore(3, || {
        let ring = Arc::new(Ring::new(1));
        let producer = spawn_with(&ring, |ring| ring.push(7));
        ring.close();
        let first = ring.pop();
        match (producer.join().unwrap(), first) {
            (Ok(()), Ok(7)) | (Err(PushError::Closed(7)), Err(PopError::Closed)) => {}
            (Ok(()), Err(PopError::Busy)) => assert_eq!(ring.pop(), Ok(7)),
            outcome => panic!("{outcome:?}"),
        }
        assert_eq!(ring.pop(), Err(PopError::Closed));
    });
}

#[test]
fn whoever_sees_the_ring_closed_sees_what_came_before() {
    explore(3, || {
        let shared = Arc::new((Ring::new(1), loom::cell::Cell::new(0)));
        let closer = spawn_with(&shared, |(ring, reason)| {
            reason.set(1);
            ring.close();
        });
        let (ring, reason) = &*shared;
        if ring.pop() == Err(PopError::Closed) || ring.push(()) == Err(PushError::Closed(())) {
            assert_eq!(reason.get(), 1);
        }
        closer.join().unwrap();
    });
}

#[test]
fn the_last_owner_drops_the_items_left() {
    explore(3, || {
        // Loom fails the model if one of its `Arc`s leaks or is dropped twice.
        let ring = Arc::new(Ring::new(2));
        ring.push(Arc::new(0)).unwrap();
        spawn_with(&ring, |ring| ring.push(Arc::new(1)).unwrap());
        assert_eq!(*ring.pop().unwrap(), 0);
    });
}
