//! The ring and its blocking layer on real threads.

#![cfg(feature = "std")]

mod support;

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use support::history::{Event, Model, is_linearizable, overlaps, record};
use support::suspend::while_suspended;
use ulms_core::ring::{
    Channel, PopError, PushError, RecvTimeoutError, Ring, TryRecvError, TrySendError,
};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Queue {
    items: VecDeque<u32>,
    capacity: usize,
    closed: bool,
}

enum Call {
    Push(u32),
    Pop,
    Close,
}

#[derive(PartialEq)]
enum Answer {
    Pushed(Result<(), TrySendError<u32>>),
    Popped(Result<u32, TryRecvError>),
    Closed,
}

impl Queue {
    fn new(capacity: usize) -> Self {
        Self {
            items: VecDeque::new(),
            capacity,
            closed: false,
        }
    }
}

impl Model for Queue {
    type Call = Call;
    type Answer = Answer;

    fn apply(&mut self, call: &Call) -> Answer {
        match *call {
            Call::Push(item) if self.closed => Answer::Pushed(Err(TrySendError::Closed(item))),
            Call::Push(item) if self.items.len() == self.capacity => {
                Answer::Pushed(Err(TrySendError::Full(item)))
            }
            Call::Push(item) => {
                self.items.push_back(item);
                Answer::Pushed(Ok(()))
            }
            Call::Pop => {
                let error = if self.closed {
                    TryRecvError::Closed
                } else {
                    TryRecvError::Empty
                };
                Answer::Popped(self.items.pop_front().ok_or(error))
            }
            Call::Close => {
                self.closed = true;
                Answer::Closed
            }
        }
    }
}

#[test]
fn histories_are_linearizable() {
    const CALLS: u32 = 2_000;
    let mut random = fastrand::Rng::with_seed(1);
    let (mut rounds, mut overlapping) = (0, 0);
    while rounds < 40 || overlapping < 200 {
        let capacity = 1 + rounds % 4;
        let mut call = |item| {
            if random.bool() {
                Call::Push(item)
            } else {
                Call::Pop
            }
        };
        let mut scripts: Vec<Vec<_>> = (0..4)
            .map(|thread| {
                (thread * CALLS..(thread + 1) * CALLS)
                    .map(&mut call)
                    .collect()
            })
            .collect();
        if rounds % 3 == 0 {
            scripts[0][CALLS as usize * 3 / 4] = Call::Close;
        }
        let channel = Channel::new(capacity);
        let history = record::<Queue>(scripts, |call| match *call {
            Call::Push(item) => Answer::Pushed(channel.try_send(item)),
            Call::Pop => Answer::Popped(channel.try_recv()),
            Call::Close => {
                channel.close();
                Answer::Closed
            }
        });
        assert!(
            is_linearizable(Queue::new(capacity), &history),
            "round {rounds}"
        );
        overlapping += overlaps(&history);
        rounds += 1;
    }
}

#[test]
fn the_checker_allows_empty_during_a_push_but_not_after_it() {
    let accepts_empty_from = |began| {
        let push = Event {
            call: Call::Push(1),
            answer: Answer::Pushed(Ok(())),
            began: 0,
            ended: 2,
        };
        let answer = Answer::Popped(Err(TryRecvError::Empty));
        let pop = Event {
            call: Call::Pop,
            answer,
            began,
            ended: 4,
        };
        is_linearizable(Queue::new(1), &vec![vec![push], vec![pop]])
    };
    assert!(accepts_empty_from(1));
    assert!(!accepts_empty_from(3));
}

#[test]
fn a_suspended_thread_keeps_one_slot_and_blocks_no_call() {
    const CAPACITY: usize = 4;
    // Large, so that the victim is often stopped inside a slot.
    const ITEM: [u8; 4096] = [7; 4096];
    let ring = Arc::new(Ring::new(CAPACITY));
    let victim = thread::spawn({
        let ring = Arc::clone(&ring);
        move || {
            while !matches!(ring.push(ITEM), Err(PushError::Closed(_))) {
                assert!(ring.pop().ok().is_none_or(|item| item == ITEM));
            }
        }
    });
    let (mut inside_push, mut inside_pop, mut outside) = (0, 0, 0);
    while inside_push.min(inside_pop).min(outside) < 5 {
        while_suspended(&victim, || {
            while ring.pop().is_ok() {}
            let mut pushed = 0;
            let push_error = loop {
                match ring.push(ITEM) {
                    Ok(()) => pushed += 1,
                    Err(error) => break error,
                }
            };
            let popped = std::iter::from_fn(|| ring.pop().ok()).count();
            match (push_error, ring.pop().unwrap_err()) {
                (PushError::Full(_), PopError::Empty) => {
                    assert_eq!((pushed, popped), (CAPACITY, CAPACITY));
                    outside += 1;
                }
                (PushError::Busy(_), PopError::Empty) => {
                    assert!(pushed < CAPACITY && popped == pushed);
                    inside_pop += usize::from(pushed == CAPACITY - 1);
                }
                (PushError::Full(_), PopError::Busy) => {
                    assert!(pushed < CAPACITY && popped == 0);
                    inside_push += usize::from(pushed == CAPACITY - 1);
                }
                (_, error) => panic!("more than one slot is held: {error:?}"),
            }
        });
    }
    ring.close();
    victim.join().unwrap();
}

#[test]
fn every_item_arrives_once_and_in_its_senders_order() {
    const SENDERS: usize = 3;
    const ITEMS: usize = 10_000;
    for capacity in [1, 3, 256] {
        let channel = &Channel::<Box<(usize, usize)>>::new(capacity);
        let receive = || {
            let items: Vec<_> = std::iter::from_fn(|| channel.recv())
                .map(|item| *item)
                .collect();
            for sender in 0..SENDERS {
                assert!(items.iter().filter(|item| item.0 == sender).is_sorted());
            }
            items
        };
        let mut received = thread::scope(|scope| {
            let receivers = [(); 3].map(|()| scope.spawn(receive));
            thread::scope(|scope| {
                for sender in 0..SENDERS {
                    let send = move |item| channel.send(Box::new((sender, item))).unwrap();
                    scope.spawn(move || (0..ITEMS).for_each(send));
                }
            });
            channel.close();
            receivers.map(|receiver| receiver.join().unwrap()).concat()
        });
        received.sort_unstable();
        let sent = (0..SENDERS).flat_map(|sender| (0..ITEMS).map(move |item| (sender, item)));
        assert!(received.into_iter().eq(sent));
    }
}

#[test]
fn an_idle_receiver_goes_to_sleep_and_is_woken() {
    let channel = Channel::new(1);
    let thread_ids = Channel::new(1);
    thread::scope(|scope| {
        let receiver = scope.spawn(|| {
            // SAFETY: the call takes nothing and cannot fail.
            thread_ids.send(unsafe { libc::gettid() }).unwrap();
            channel.recv()
        });
        let status = format!("/proc/self/task/{}/status", thread_ids.recv().unwrap());
        let asleep = (0..10_000).any(|_| {
            thread::sleep(Duration::from_millis(1));
            std::fs::read_to_string(&status)
                .unwrap()
                .contains("S (sleeping)")
        });
        channel.send(5).unwrap();
        assert_eq!((asleep, receiver.join().unwrap()), (true, Some(5)));
    });
}

#[test]
fn a_timed_receive_ends_by_time_item_or_close() {
    let channel = Channel::new(1);
    let (start, timeout) = (Instant::now(), Duration::from_millis(5));
    assert_eq!(
        channel.recv_timeout(timeout),
        Err(RecvTimeoutError::Timeout)
    );
    assert!(start.elapsed() >= timeout);
    assert_eq!(
        channel.recv_timeout(Duration::ZERO),
        Err(RecvTimeoutError::Timeout)
    );
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(timeout);
            channel.send(1).unwrap();
            thread::sleep(timeout);
            channel.close();
        });
        assert_eq!(
            channel.recv_timeout(Duration::from_secs(u64::MAX / 2)),
            Ok(1)
        );
        assert_eq!(
            channel.recv_timeout(Duration::MAX),
            Err(RecvTimeoutError::Closed)
        );
    });
}
