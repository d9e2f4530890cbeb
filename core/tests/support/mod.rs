//! What the tests on real threads share.

pub mod history;
pub mod suspend;
