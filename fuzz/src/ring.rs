//! The ring against a `VecDeque`.

use std::collections::VecDeque;
use std::rc::Rc;

use ulms_core::ring::{PopError, PushError, Ring};

/// The first byte is the capacity. Each later one is a run of pushes or pops, or a close.
pub fn check(input: &[u8]) {
    let Some((&size, steps)) = input.split_first() else {
        return;
    };
    let capacity = usize::from(size) + 1;
    let ring = Ring::new(capacity);
    assert_eq!(ring.capacity(), capacity);
    // Every item holds a reference, so the count shows a leak or a second drop.
    let witness = Rc::new(());
    let mut items = (0..).map(|number: u32| (number, Rc::clone(&witness)));
    let mut model = VecDeque::new();
    let mut closed = false;
    for &step in steps {
        if step == u8::MAX {
            ring.close();
            closed = true;
        } else if step % 2 == 0 {
            for item in items.by_ref().take(usize::from(step / 2)) {
                let expected = if closed {
                    Err(PushError::Closed(item.clone()))
                } else if model.len() == capacity {
                    Err(PushError::Full(item.clone()))
                } else {
                    model.push_back(item.0);
                    Ok(())
                };
                assert_eq!(ring.push(item), expected);
            }
        } else {
            let error = if closed {
                PopError::Closed
            } else {
                PopError::Empty
            };
            for _ in 0..step / 2 {
                assert_eq!(
                    ring.pop().map(|item| item.0),
                    model.pop_front().ok_or(error)
                );
            }
        }
        assert_eq!(Rc::strong_count(&witness), 1 + model.len());
    }
    drop(ring);
    assert_eq!(Rc::strong_count(&witness), 1);
}
