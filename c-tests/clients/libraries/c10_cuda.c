/* Stands in for PyTorch's libc10_cuda.so, whose allocator reports to libc10.so through the PLT. */
#include <stddef.h>
#include <stdint.h>

#define report _ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE
void report(void *block, int64_t change, size_t allocated, size_t reserved, uint16_t device);

/* A `c10::Device`: the type in the low byte, the index in the next. */
enum { CUDA_0 = 0x0001, CPU = 0xff00 };

static struct { void *block; int64_t bytes; } blocks[256];
static unsigned count;

static int64_t size_of(void *block) {
    for (unsigned i = count; i-- > 0;)
        if (blocks[i].block == block) return blocks[i].bytes;
    return 512;
}

void report_device_block(void *block, size_t bytes) {
    count %= 256;
    blocks[count].block = block;
    blocks[count++].bytes = bytes;
    report(block, bytes, 111, 222, CUDA_0);
}

void report_device_free(void *block) { report(block, -size_of(block), 111, 222, CUDA_0); }

void report_host_free(void *block) { report(block, -size_of(block), 111, 222, CPU); }
