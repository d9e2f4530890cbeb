/* Calls each function named on the command line with ones, and prints what it returned. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

/* Enough for the longest signature; the x86-64 ABI lets a callee ignore the rest. */
typedef int (*any_function)(long, long, long, long, long, long, long, long, long, long, long, long);

int main(int count, char **names) {
  if (!dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL)) return 1;
  for (int i = 1; i < count; i++) {
    any_function function = (any_function)dlsym(RTLD_DEFAULT, names[i]);
    if (function) printf("%s %d\n", names[i], function(1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1));
  }
  return 0;
}
