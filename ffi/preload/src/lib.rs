//! The preload library: the CUDA interposer and its engines.
