// One variable of each kind. Those whose names begin with `kept` could hold a pointer.
struct Pair { int count; float *values; };

__device__ float *kept_pointer;
__device__ Pair kept_initialised = {3, nullptr};
__managed__ float *kept_managed;
static __device__ float *kept_static;
namespace outer { __device__ char kept_bytes[8]; }

__device__ int too_small = 1;
__device__ char odd_size[7];
__constant__ float *in_constant_memory;

extern "C" __global__ void swap(float **slot, const char **text) {
    static float *kept_local;
    __shared__ float *in_shared_memory[2];
    in_shared_memory[*slot != nullptr] = kept_local;
    __syncthreads();
    kept_local = kept_static;
    kept_static = *slot;
    *slot = in_shared_memory[0];
    text[0] = "a string constant";
    text[1] = __PRETTY_FUNCTION__;
}
