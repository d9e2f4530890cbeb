//! One category's subtimers: a linked list that C may read.

use std::ffi::{CStr, c_char};
use std::iter;
use std::ptr::NonNull;

use bumpalo::Bump;

use super::layout::Timer;

/// Null, or a subtimer in the arena of its list.
type Link = Option<NonNull<SubTimer>>;

#[repr(C)]
pub(super) struct SubTimer {
    /// A C string in the same arena.
    pub(super) label: *const c_char,
    pub(super) timer: Timer,
    next: Link,
}

/// C knows the first two fields, and never allocates a list itself.
#[repr(C)]
#[derive(Default)]
pub(super) struct SubTimerList {
    /// The subtimer that is being charged.
    current: Link,
    first: Link,
    last: Link,
    arena: Bump,
}

impl SubTimer {
    pub(super) fn label(&self) -> &CStr {
        // SAFETY: the label is a C string that lives as long as the subtimer.
        unsafe { CStr::from_ptr(self.label) }
    }
}

impl SubTimerList {
    pub(super) fn add(&mut self, label: &CStr) {
        let label = self.arena.alloc_slice_copy(label.to_bytes_with_nul());
        let added = Some(NonNull::from(self.arena.alloc(SubTimer {
            label: label.as_ptr().cast(),
            timer: Timer::default(),
            next: None,
        })));
        match self.follow(self.last) {
            Some(last) => last.next = added,
            None => self.first = added,
        }
        self.last = added;
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &SubTimer> {
        // SAFETY: the arena lasts as long as the list, which is borrowed.
        let follow = |link: Link| link.map(|subtimer| unsafe { subtimer.as_ref() });
        iter::successors(follow(self.first), move |subtimer| follow(subtimer.next))
    }

    /// Makes current the first subtimer called `label`, or none.
    pub(super) fn select(&mut self, label: &CStr) -> Option<&mut SubTimer> {
        let mut link = self.first;
        while let Some(subtimer) = self.follow(link)
            // SAFETY: both are C strings.
            && unsafe { libc::strcmp(subtimer.label, label.as_ptr()) } != 0
        {
            link = subtimer.next;
        }
        self.current = link;
        self.follow(link)
    }

    pub(super) fn take_current(&mut self) -> Option<&mut SubTimer> {
        let current = self.current.take();
        self.follow(current)
    }

    fn follow(&mut self, link: Link) -> Option<&mut SubTimer> {
        // SAFETY: the arena lasts as long as the list, which is borrowed exclusively.
        link.map(|mut subtimer| unsafe { subtimer.as_mut() })
    }
}
