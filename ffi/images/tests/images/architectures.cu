// Names its variable after the target, which shows which entry of a fatbin was read.
#define NAME(architecture) JOIN(for_, architecture)
#define JOIN(left, right) left##right

__device__ float *NAME(__CUDA_ARCH__);
