// The demo's kernels. The simulated driver has a native twin of each. A driver compiles PTX only for
// its own architecture or a later one, so this is built for the oldest that CUDA 12 supports:
// c-tests/clients/regenerate-ptx.py src/demo/kernels.cu 50

typedef unsigned u32;
typedef unsigned long long u64;

__device__ u64 position() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void ulms_demo_fill(u32 *target, u64 count, u32 seed) {
    u64 i = position();
    if (i < count) target[i] = (u32)i * 2654435761u + seed;
}

extern "C" __global__ void ulms_demo_mix(u32 *target, const u32 *a, const u32 *b, u64 count) {
    u64 i = position();
    if (i < count) target[i] = (a[i] << 5 | a[i] >> 27) * 3 + b[i];
}
