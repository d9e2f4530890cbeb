//! How queued work reaches memory, and the checks on the way.
//!
//! Races are found from the order that streams, events and the host establish, not from timing:
//! one is reported even if the two operations happened to run far apart.

use std::ops::Range;
use std::ptr;

use super::{Kind, Memory, Owner, Region};
use crate::clock::Clock;

pub struct Fault {
    pub address: u64,
    /// Completes "touched ADDRESS, which ...".
    pub reason: &'static str,
}

/// The operation that is running.
pub struct Actor<'a> {
    pub owner: Owner,
    pub queue: usize,
    pub after: &'a Clock,
    /// What all queued and future work is ordered after, and so cannot race with.
    pub settled: Clock,
    pub queued_at: u64,
    pub is_copy: bool,
    pub purpose: Purpose,
    pub author: Author,
}

/// Who queued an operation, and in which thread.
#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    Program(libc::pid_t),
    Search(libc::pid_t),
    Pager,
}

impl Author {
    /// A search waits for the work before it. It cannot for what other threads queue meanwhile, and
    /// need not, since their calls put their own writes on record.
    fn may_race_with(self, other: Self) -> bool {
        matches!(
            (self, other),
            (Self::Search(one), Self::Program(two)) | (Self::Program(one), Self::Search(two)) if one != two
        )
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A kernel or a fill of the program's.
    Program,
    /// A kernel that no pager can order its moves around. Only what hardware notices stops it.
    Unseen,
    /// Taking a page to or from the host, which the program must not be able to watch.
    Move,
    Other,
}

pub struct Access {
    range: Range<u64>,
    queue: usize,
    /// How many operations came before it in its queue.
    position: u64,
    writes: bool,
    is_copy: bool,
    author: Author,
}

impl Access {
    fn is_before(&self, clock: &Clock) -> bool {
        clock.get(self.queue) > self.position
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.queue, self.writes, self.is_copy) == (other.queue, other.writes, other.is_copy)
    }

    /// Two kernels may share memory on purpose, so only a race with a copy counts.
    fn conflicts_with(&self, other: &Self) -> bool {
        self.queue != other.queue
            && !self.author.may_race_with(other.author)
            && (self.writes || other.writes)
            && (self.is_copy || other.is_copy)
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }
}

impl Actor<'_> {
    fn record(
        &self,
        history: &mut Vec<Access>,
        range: Range<u64>,
        writes: bool,
    ) -> Result<(), &'static str> {
        let (queue, position) = (self.queue, self.after.get(self.queue));
        let mut new = Access {
            range,
            queue,
            position,
            writes,
            is_copy: self.is_copy,
            author: self.author,
        };
        if let Some(old) = history
            .iter()
            .find(|old| old.conflicts_with(&new) && !old.is_before(self.after))
        {
            return Err(match (old.is_copy, old.writes) {
                (true, true) => "is moving: a copy on an unordered stream writes it",
                (true, false) => "is moving: a copy on an unordered stream reads it",
                (false, true) => "is moving: a kernel on an unordered stream writes it",
                (false, false) => "is moving: a kernel on an unordered stream reads it",
            });
        }
        let continued = |old: &&Access| {
            old.is_like(&new) && (old.position, old.range.end) == (position, new.range.start)
        };
        if let Some(old) = history.iter().find(continued) {
            new.range.start = old.range.start;
        }
        history.retain(|old| {
            let within = new.range.start <= old.range.start && old.range.end <= new.range.end;
            !(old.is_before(&self.settled) || within && old.is_like(&new))
        });
        history.push(new);
        Ok(())
    }
}

pub struct Bus<'a> {
    pub memory: &'a mut Memory,
    pub actor: Actor<'a>,
}

impl Bus<'_> {
    fn permit(&self, region: &Region, writes: bool) -> Result<(), &'static str> {
        let Actor { owner, is_copy, .. } = self.actor;
        let is_programs = |start| self.memory.used_by_program.contains(start);
        if self.actor.purpose == Purpose::Move && self.memory.views_of(region).any(is_programs) {
            return Err("is still mapped for the program while it moves");
        }
        let allowed = match &region.kind {
            Kind::Mapped(mapping) => return mapping.permit(&self.actor, writes),
            Kind::Pinned(_) | Kind::Registered(_) | Kind::Managed(_) => true,
            Kind::Pooled(pool) => self.memory.pools[pool].access[owner.device],
            Kind::Device(home) | Kind::Variable(home) | Kind::Opened(home) => {
                home.device == owner.device
                    || self.memory.peers.contains(&(owner.context, home.context))
            }
        };
        // The driver stages a copy between devices that are not peers.
        if allowed || is_copy {
            Ok(())
        } else {
            Err("this device has no access to")
        }
    }

    /// Checks a range, and gives `visit` the bytes of each piece and the piece's place in the range.
    fn access(
        &mut self,
        start: u64,
        size: u64,
        writes: bool,
        mut visit: impl FnMut(*mut u8, Range<usize>),
    ) -> Result<(), Fault> {
        let mut done = 0;
        while done < size {
            let address = start + done;
            let fault = |reason| Fault { address, reason };
            let (base, _) = self.memory.region(address).ok_or(fault("is not mapped"))?;
            if let Purpose::Program | Purpose::Unseen = self.actor.purpose {
                self.memory.used_by_program.insert(base);
            }
            let region = &self.memory.regions[&base];
            self.permit(region, writes).map_err(fault)?;
            let (backing, offset) = (&region.backing, address - base);
            let length = (backing.size - offset).min(size - done);
            visit(
                (backing.bytes + offset) as *mut u8,
                done as usize..(done + length) as usize,
            );
            if let Kind::Managed(_) = region.kind {
                self.memory
                    .touch_managed(address, length, &self.actor, writes);
            } else if self.actor.purpose != Purpose::Unseen {
                let history = &mut backing.history.borrow_mut();
                self.actor
                    .record(history, offset..offset + length, writes)
                    .map_err(fault)?;
            }
            done += length;
        }
        Ok(())
    }

    pub fn read(&mut self, address: u64, buffer: &mut [u8]) -> Result<(), Fault> {
        self.access(address, buffer.len() as u64, false, |bytes, piece| {
            let piece = &mut buffer[piece];
            // SAFETY: `access` found that many bytes in a live backing.
            unsafe { ptr::copy_nonoverlapping(bytes, piece.as_mut_ptr(), piece.len()) }
        })
    }

    pub fn write(&mut self, address: u64, buffer: &[u8]) -> Result<(), Fault> {
        self.access(address, buffer.len() as u64, true, |bytes, piece| {
            let piece = &buffer[piece];
            // SAFETY: `access` found that many bytes in a live backing.
            unsafe { ptr::copy_nonoverlapping(piece.as_ptr(), bytes, piece.len()) }
        })
    }

    /// A read that moves no bytes, so that huge ranges cost nothing.
    pub fn touch(&mut self, address: u64, size: u64) -> Result<(), Fault> {
        self.access(address, size, false, |_, _| {})
    }

    /// The address of a texture object's memory.
    pub fn texture(&self, texture: u64) -> Result<u64, Fault> {
        let found = self.memory.textures.find(texture as _).copied();
        found.map_err(|_| Fault {
            address: texture,
            reason: "is not a texture object",
        })
    }
}
