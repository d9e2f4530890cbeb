//! Where a page's contents are.

/// One kind of physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// The device's own. An extent of it is a *frame*.
    Card,
    /// Pinned host memory. An extent of it is a *slot*.
    Host,
}

/// A piece of a tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    /// What it is made of.
    pub tier: Tier,
    /// Its own address, which the program does not know. No two extents of a device share one.
    pub start: u64,
    /// Its size.
    pub bytes: u64,
}

/// The extent that holds a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    /// A frame or a slot.
    pub extent: Extent,
    /// Whether the page's address leads to it. That of a page in a frame always does.
    pub is_mapped: bool,
}

impl Location {
    /// Where kernels can use it.
    pub fn mapped(extent: Extent) -> Self {
        let is_mapped = true;
        Self { extent, is_mapped }
    }

    /// Where they fault.
    pub fn unmapped(extent: Extent) -> Self {
        let is_mapped = false;
        Self { extent, is_mapped }
    }
}
