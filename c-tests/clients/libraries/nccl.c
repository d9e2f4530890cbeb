/* Stands in for NCCL, which gives its buffers to a network card by ways that nobody can see. */
#include "../driver_api.h"

CUdeviceptr allocate_for_the_network(size_t bytes) {
    CUdeviceptr address;
    return cuMemAlloc_v2(&address, bytes) == CUDA_SUCCESS ? address : 0;
}
