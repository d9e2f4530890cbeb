//! Two costs of paging that a run cannot time without adding to them, as measured on an H100.
//! A simulation charges them, and a run's summary counts them.

/// Bytes that the GPU packs or unpacks in a nanosecond while the link is busy, using all of the GPU.
pub const PACKING_SPEED: f64 = 600.0;
/// Nanoseconds that an operation and its tensors add to the host's work while paging, with cold caches.
pub const TRACKING: f64 = 5_500.0;
