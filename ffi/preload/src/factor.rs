//! The share of the device that kernels in flight may use.

use ulms_core::hints::{BestEvidence, Evidence};

use crate::runtime::{factor_announcement, settings};

static EVIDENCE: BestEvidence = BestEvidence::new();

/// In percent.
pub fn get() -> u32 {
    (settings().gpu_memory_factor).unwrap_or_else(|| EVIDENCE.get().factor())
}

#[inline]
pub fn note(evidence: Evidence) {
    if let Some(factor) = EVIDENCE.note(evidence)
        && settings().gpu_memory_factor.is_none()
    {
        log!(Info, "{}", factor_announcement(factor));
    }
}

/// Whether the framework's word has replaced guesses from arguments.
pub fn framework_activates() -> bool {
    EVIDENCE.get() == Evidence::Activation
}
