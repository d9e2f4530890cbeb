/* Calls every hook, well and badly, from two threads in a process with no CUDA. Then loads each
 * plugin that is named, in a scope of its own, and prints which cuDNN it reaches. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <ulms.h>

static void *call_hooks(void *seed) {
    const uint64_t values[] = {0, 1, 512, 4096, 1ull << 47, UINT64_MAX - 1, UINT64_MAX};
    uint64_t random = (uint64_t)seed;
    for (int i = 0; i < 100000; i++) {
        random = random * 6364136223846793005ull + 1442695040888963407ull;
        uint64_t start = values[(random >> 20) % 7], bytes = values[(random >> 30) % 7];
        fromFrameworkEnterFunction();
        switch ((random >> 40) % 5) {
        case 0: fromFrameworkMalloc((void *)start, bytes); break;
        case 1: fromFrameworkFree((void *)start); break;
        case 2: fromFrameworkActivateTensor(start, bytes); break;
        case 3: fromFrameworkDeactivateTensor(start, bytes); break;
        default: fromFrameworkTouchTensor(start, bytes);
        }
        fromFrameworkExitFunction();
    }
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t other;
    if (pthread_create(&other, NULL, call_hooks, (void *)1)) return 1;
    call_hooks((void *)2);
    pthread_join(other, NULL);
    if (dlsym(RTLD_DEFAULT, "cudnnCreate")) return 2;
    for (int i = 1; i < count; i++) {
        void *plugin = dlopen(arguments[i], RTLD_NOW | RTLD_LOCAL);
        if (!plugin) return 3;
        printf("%d\n", ((int (*)(void))dlsym(plugin, "version_reached"))());
    }
    return 0;
}
