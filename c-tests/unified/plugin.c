/* An extension module with a cuDNN of its own. */
#include "blas.h"

int version_reached(void) {
    /* Not a tail call, so the call comes from here. */
    volatile int version = cudnnCreate(0);
    return version;
}
