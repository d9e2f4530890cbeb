/* Preloaded after ulms, it says that the card's memory moves 100 MB/s, so that even the simulated
 * driver's kernels end sooner than they could have read a large block. */
#define _GNU_SOURCE
#include <dlfcn.h>

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { MEMORY_CLOCK_RATE = 36, GLOBAL_MEMORY_BUS_WIDTH = 37 };
    if (attribute == MEMORY_CLOCK_RATE) return *value = 50000, 0;
    if (attribute == GLOBAL_MEMORY_BUS_WIDTH) return *value = 8, 0;
    return ((__typeof__(cuDeviceGetAttribute) *)dlsym(RTLD_NEXT, "cuDeviceGetAttribute"))(value, attribute, device);
}
