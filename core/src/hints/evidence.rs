//! How far a program's word can be trusted, and the share of the device that follows from it.

use crate::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// The best source of knowledge that the program has shown, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Evidence {
    /// Only kernel arguments.
    Nothing,
    /// It calls cuDNN.
    Cudnn,
    /// Its framework reports allocations.
    Malloc,
    /// Its framework activates tensors.
    Activation,
}

impl Evidence {
    /// The percentage of the device that kernels in flight may use, unless the user fixed one.
    pub fn factor(self) -> u32 {
        match self {
            Self::Nothing => 60,
            Self::Malloc => 80,
            Self::Cudnn | Self::Activation => 100,
        }
    }

    #[inline]
    fn from_rank(rank: u8) -> Self {
        [Self::Nothing, Self::Cudnn, Self::Malloc, Self::Activation][usize::from(rank % 4)]
    }
}

/// The best [`Evidence`] so far. Relaxed throughout: it guides guesses, and publishes nothing.
#[derive(Default)]
pub struct BestEvidence(AtomicU8);

impl BestEvidence {
    /// [`Evidence::Nothing`].
    #[cfg(not(loom))]
    pub const fn new() -> Self {
        Self(AtomicU8::new(0))
    }

    /// The best so far.
    #[inline]
    pub fn get(&self) -> Evidence {
        Evidence::from_rank(self.0.load(Relaxed))
    }

    /// Notes some evidence. Returns the new factor to the one caller that changed it.
    #[inline]
    pub fn note(&self, evidence: Evidence) -> Option<u32> {
        if evidence <= self.get() {
            return None;
        }
        let before = Evidence::from_rank(self.0.fetch_max(evidence as u8, Relaxed));
        (before < evidence && before.factor() != evidence.factor()).then(|| evidence.factor())
    }
}
