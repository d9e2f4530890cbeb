//! Telling beforehand that the driver will accept a launch, from the launches that it has accepted.
//!
//! A launch's *shape* is all that the driver may object to but its grid: the size of a block, the
//! shared memory, the attributes. Of the grid it asks only that it be within limits and a multiple of
//! the cluster, whose size may be compiled into the kernel.

use hashbrown::HashMap;
use num_integer::gcd;
use rustc_hash::FxBuildHasher;

/// Those of every card that CUDA 12 supports.
const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
/// A kernel that has more begins again, which bounds the memory.
const MOST_SHAPES: usize = 1024;

/// Those of one kernel, by their hashes.
#[derive(Default)]
pub struct AcceptedShapes(
    /// The greatest common divisor of the accepted grids, which the cluster divides.
    HashMap<u64, [u32; 3], FxBuildHasher>,
);

impl AcceptedShapes {
    /// The driver has accepted this launch.
    pub fn add(&mut self, shape: u64, grid: [u32; 3]) {
        if self.0.len() >= MOST_SHAPES {
            self.0.clear();
        }
        let divisors = self.0.entry(shape).or_insert(grid);
        *divisors = core::array::from_fn(|axis| gcd(divisors[axis], grid[axis]));
    }

    /// Whether it will accept this one.
    #[inline]
    pub fn include(&self, shape: u64, grid: [u32; 3]) -> bool {
        let is_sound = |divisors: &[u32; 3], axis: usize| {
            (1..=LARGEST_GRID[axis]).contains(&grid[axis])
                && grid[axis].is_multiple_of(divisors[axis])
        };
        (self.0.get(&shape)).is_some_and(|it| (0..3).all(|axis| is_sound(it, axis)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grid_must_be_a_multiple_of_any_cluster_that_the_accepted_ones_allow() {
        let mut shapes = AcceptedShapes::default();
        shapes.add(7, [12, 2, 1]);
        assert!(shapes.include(7, [24, 2, 9]) && !shapes.include(8, [12, 2, 1]));
        assert!(!shapes.include(7, [8, 2, 1]));
        shapes.add(7, [8, 2, 1]);
        assert!(shapes.include(7, [4, 4, 1]));
        for grid in [
            [6, 2, 1],
            [4, 3, 1],
            [0, 2, 1],
            [4, 65_536, 1],
            [1 << 31, 2, 1],
        ] {
            assert!(!shapes.include(7, grid), "{grid:?}");
        }
    }

    #[test]
    fn its_memory_is_bounded() {
        let mut shapes = AcceptedShapes::default();
        (0..10 * MOST_SHAPES as u64).for_each(|shape| shapes.add(shape, [1; 3]));
        assert!(shapes.0.len() <= MOST_SHAPES);
    }
}
