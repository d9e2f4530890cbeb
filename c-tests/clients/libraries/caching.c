/* Stands in for PyTorch's caching allocator: a freed block serves only a request of its own size. */
#include <stdbool.h>

#include "../driver_api.h"

#define report _ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE
void report(void *block, int64_t change, size_t allocated, size_t reserved, uint16_t device);

#define next_pool _ZN3c104cuda7MemPool4uid_E
uint64_t next_pool = 1, _ZN3c104cuda7MemPool5uuid_E = 1;

static struct Block { CUdeviceptr address; size_t bytes; bool is_free; } blocks[256];
#define EACH_BLOCK for (struct Block *it = blocks; it < blocks + 256; it++)

int emptyings;

static CUdeviceptr hand_out(struct Block *block) {
    block->is_free = false;
    report((void *)block->address, block->bytes, 0, 0, 1);
    return block->address;
}

__attribute__((noinline)) static CUdeviceptr from_driver(size_t bytes) {
    EACH_BLOCK if (!it->address) return cuMemAlloc_v2(&it->address, it->bytes = bytes) ? 0 : hand_out(it);
    return 0;
}

CUdeviceptr allocate(size_t bytes) {
    EACH_BLOCK if (it->address && it->is_free && it->bytes == bytes) return hand_out(it);
    CUdeviceptr address = from_driver(bytes);
    if (address || next_pool > 1) return address;
    emptyings++;
    EACH_BLOCK if (it->address && it->is_free && !cuMemFree_v2(it->address)) it->address = 0;
    return from_driver(bytes);
}

void release(CUdeviceptr address) {
    EACH_BLOCK if (it->address == address) it->is_free = true, report((void *)address, -it->bytes, 0, 0, 1);
}

/* From then on it does not try again. */
void use_private_pool(void) { next_pool++; }

CUdeviceptr allocate_uncached(size_t bytes) {
    CUdeviceptr address;
    return cuMemAlloc_v2(&address, bytes) ? 0 : address;
}
