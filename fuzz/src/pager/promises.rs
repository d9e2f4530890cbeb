//! What the program may count on, byte by byte, written without the pager's ranges and sectors.

use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Live,
    /// Since these counts of operations and block events.
    InGrace(u64, u64),
    Dead,
}

pub struct Promises {
    lives: Vec<Life>,
    /// What each byte must read as.
    pub values: Vec<Option<u32>>,
    operations: u64,
    block_events: u64,
}

impl Promises {
    pub fn new(bytes: u64) -> Self {
        let bytes = bytes as usize;
        Self {
            lives: vec![Life::Live; bytes],
            values: vec![None; bytes],
            operations: 0,
            block_events: 0,
        }
    }

    pub fn is_dead(&self, address: u64) -> bool {
        self.lives[address as usize] == Life::Dead
    }

    pub fn reset(&mut self, range: Range<u64>) {
        self.free(range.clone());
        self.lives[indices(range)].fill(Life::Live);
    }

    pub fn create(&mut self, range: Range<u64>) {
        self.block_events += 1;
        self.lives[indices(range)].fill(Life::Live);
    }

    pub fn drop(&mut self, range: Range<u64>) {
        self.block_events += 1;
        self.lives[indices(range)].fill(Life::InGrace(self.operations, self.block_events));
    }

    pub fn free(&mut self, range: Range<u64>) {
        self.lives[indices(range.clone())].fill(Life::Dead);
        self.values[indices(range)].fill(None);
    }

    /// Ends the grace periods that are over, and counts an operation.
    pub fn begin_operation(&mut self) {
        for (life, value) in self.lives.iter_mut().zip(&mut self.values) {
            if let Life::InGrace(operations, events) = *life {
                let passed = self.operations - operations;
                if passed >= 64 || (passed >= 4 && self.block_events > events) {
                    (*life, *value) = (Life::Dead, None);
                }
            }
        }
        self.operations += 1;
    }

    pub fn touch(&mut self, range: Range<u64>, dropped: bool) {
        for life in self.lives[indices(range)]
            .iter_mut()
            .filter(|life| **life != Life::Live)
        {
            *life = if dropped {
                Life::InGrace(self.operations, self.block_events)
            } else {
                Life::Live
            };
        }
    }
}

fn indices(range: Range<u64>) -> Range<usize> {
    range.start as usize..range.end as usize
}
