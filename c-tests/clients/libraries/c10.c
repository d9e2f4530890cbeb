/* Stands in for PyTorch's libc10.so: the profiler's end of the allocator's reports. */
#include <stddef.h>
#include <stdint.h>

/* How many reports arrived, and the sum of their sizes. */
int64_t profiler_totals[2];

void _ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE(void *block, int64_t change, size_t allocated, size_t reserved, uint16_t device) {
    if (block && allocated == 111 && reserved == 222 && device == 1) {
        profiler_totals[0]++;
        profiler_totals[1] += change;
    }
}
