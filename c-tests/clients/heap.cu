// Kernels that use the device's heap. They have a module of their own, since loading one changes how
// every other kernel is paged.

struct Operands {
    unsigned *target;
    const unsigned *first, *second;
    unsigned long long count;
};

extern "C" __global__ void make_object(Operands **link, Operands it) {
    if (blockIdx.x + threadIdx.x == 0) *link = new Operands(it);
}

extern "C" __global__ void delete_object(Operands **link) {
    if (blockIdx.x + threadIdx.x == 0) delete *link;
}
