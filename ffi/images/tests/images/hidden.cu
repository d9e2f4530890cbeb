// Two places besides variables where a kernel can keep a pointer. The macros choose between them.
extern "C" __global__ void keep(int **out) {
#ifdef HEAP
    *out = new int[threadIdx.x];
#else
    **out = ((int *)0x670312345600)[threadIdx.x];
#endif
}
