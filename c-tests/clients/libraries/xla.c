/* Reads its flags as XLA does. With KNOWS_THE_FLAG it has the name of the one that ulms adds. */
#include <stdio.h>
#include <stdlib.h>

#ifdef KNOWS_THE_FLAG
const char *const known_flag = "xla_multiheap_size_constraint_per_heap";
#endif

__attribute__((constructor)) static void print_flags(void) {
    const char *flags = getenv("XLA_FLAGS");
    printf("flags: %s.\n", flags ? flags : "none");
}
