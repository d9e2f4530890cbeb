/* Its constructor calls back into the program, which then runs with the loader's lock held. */
#include <stdlib.h>

__attribute__((constructor)) static void call_back(void) {
    ((void (*)(void))strtoull(getenv("CONSTRUCTOR_CALLS"), NULL, 16))();
}
