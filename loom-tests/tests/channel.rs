//! The blocking layer. A lost wake-up leaves a thread asleep, which loom reports as a deadlock.

#![cfg(loom)]

use std::time::Duration;

use loom::sync::Arc;
use ulms_core::ring::{RecvTimeoutError, TryRecvError, TrySendError};
use ulms_loom_tests::{Channel, explore, spawn_with};

#[test]
fn both_sides_of_one_slot_sleep_and_wake() {
    explore(3, || {
        let channel = Arc::new(Channel::new(1));
        let sender = spawn_with(&channel, |channel| {
            channel.send(1).unwrap();
            channel.send(2).unwrap();
        });
        assert_eq!([channel.recv(), channel.recv()], [Some(1), Some(2)]);
        sender.join().unwrap();
    });
}

#[test]
fn two_sleeping_receivers_each_get_an_item() {
    explore(1, || {
        let channel = Arc::new(Channel::new(2));
        let receivers = [(); 2].map(|()| spawn_with(&channel, Channel::recv));
        channel.send(1).unwrap();
        channel.send(2).unwrap();
        let mut received = receivers.map(|receiver| receiver.join().unwrap());
        received.sort_unstable();
        assert_eq!(received, [Some(1), Some(2)]);
    });
}

#[test]
fn two_sleeping_senders_each_get_a_slot() {
    explore(1, || {
        let channel = Arc::new(Channel::new(2));
        channel.send(1).unwrap();
        channel.send(2).unwrap();
        let senders = [3, 4].map(|item| spawn_with(&channel, move |channel| channel.send(item)));
        assert_eq!([channel.recv(), channel.recv()], [Some(1), Some(2)]);
        assert_eq!(senders.map(|sender| sender.join().unwrap()), [Ok(()); 2]);
        assert_eq!(channel.recv().unwrap() + channel.recv().unwrap(), 7);
    });
}

#[test]
fn close_wakes_a_receiver_after_the_last_item() {
    explore(3, || {
        let channel = Arc::new(Channel::new(1));
        let receiver = spawn_with(&channel, |channel| [channel.recv(), channel.recv()]);
        channel.send(1).unwrap();
        channel.close();
        assert_eq!(receiver.join().unwrap(), [Some(1), None]);
    });
}

#[test]
fn close_wakes_a_sender_and_returns_its_item() {
    explore(3, || {
        let channel = Arc::new(Channel::new(1));
        channel.send(1).unwrap();
        let sender = spawn_with(&channel, |channel| channel.send(2));
        channel.close();
        assert_eq!(sender.join().unwrap(), Err(2));
    });
}

#[test]
fn a_receiver_that_timed_out_loses_nothing() {
    explore(3, || {
        let channel = Arc::new(Channel::new(1));
        let sender = spawn_with(&channel, |channel| channel.send(1));
        match channel.recv_timeout(Duration::from_secs(1)) {
            Err(RecvTimeoutError::Timeout) => assert_eq!(channel.recv(), Some(1)),
            received => assert_eq!(received, Ok(1)),
        }
        sender.join().unwrap().unwrap();
    });
}

#[test]
fn the_calls_that_do_not_sleep_still_wake_sleepers() {
    explore(3, || {
        let channel = Arc::new(Channel::new(1));
        let receiver = spawn_with(&channel, Channel::recv);
        assert_eq!(channel.try_send(1), Ok(()));
        assert_eq!(receiver.join().unwrap(), Some(1));
        assert_eq!(channel.try_recv(), Err(TryRecvError::Empty));

        channel.send(2).unwrap();
        assert_eq!(channel.try_send(3), Err(TrySendError::Full(3)));
        let sender = spawn_with(&channel, |channel| channel.send(3));
        assert_eq!(channel.try_recv(), Ok(2));
        sender.join().unwrap().unwrap();
    });
}
