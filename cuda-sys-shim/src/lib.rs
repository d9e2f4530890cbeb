//! Generated CUDA and OpenCL declarations, loaded at run time.
